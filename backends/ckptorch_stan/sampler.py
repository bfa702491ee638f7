"""Runs one chain's segments, and passes their rows on to its state and its files."""

import time
from pathlib import Path

from ckptorch.sdk import InputError
from ckptorch_stan.arguments import Command
from ckptorch_stan.chain import Chain, Progress
from ckptorch_stan.output import Output
from ckptorch_stan.segment import Segment
from ckptorch_stan.stan_csv import unconstrained_part


class Sampler:
    def __init__(self, command: Command, chain: Chain) -> None:
        self.chain = chain
        self.progress = Progress(command, chain)
        self.segment: Segment | None = None
        self._command = command
        self._output = Output(command, chain)
        self._rows_due = 0
        self._clock = 0.0

    def begin_segment(self, threads: int, workspace: Path) -> None:
        settings = self.progress.begin_segment()
        self.segment = Segment(self._command, self.chain, settings, threads, workspace)
        kept = range(0, int(settings["num_samples"]), self._command.integer("thin"))
        self._rows_due = int(settings["num_warmup"]) if self.segment.is_warmup else len(kept)
        self._clock = time.monotonic()

    def advance(self) -> int | None:
        """Take in what CmdStan has written. Returns its status once it has ended."""
        segment = self.segment
        assert segment
        status = segment.read()
        self._count_time(segment)
        for rows in segment.iterations():
            self._introduce(segment)
            self._rows_due -= 1
            if segment.is_warmup:
                self._add_warmup(segment, rows)
            else:
                self._output.add_rows(rows)
                self.progress.add_draw(rows["file"])
        if status == 0:
            self._conclude(segment)
        self._output.flush()
        if status is not None:
            self.end_segment()
        return status

    def end_segment(self) -> None:
        if self.segment:
            self.segment.close()
            self.segment = None

    def _introduce(self, segment: Segment) -> None:
        """What comes before a row is written with it, and so only once."""
        if not self.chain.columns:
            self.chain.columns = segment.readers["file"].columns
            self._output.add_headers(segment)
        if not segment.is_warmup and not self.chain.draws:
            self._output.add_adaptation(segment)

    def _add_warmup(self, segment: Segment, rows: dict[str, list[float]]) -> None:
        command = self._command
        if command.flag("save_warmup") and self.chain.warmed % command.integer("thin") == 0:
            self._output.add_rows(rows)
        part = unconstrained_part(segment.readers["diagnostic_file"].columns)
        self.progress.add_warmup(rows["file"], rows["diagnostic_file"][part])

    def _conclude(self, segment: Segment) -> None:
        # CmdStan exits with 0 if it finds no first step size, as for an improper posterior.
        if self._rows_due or not segment.readers["file"].columns:
            raise InputError(
                f"CmdStan ended without the draws of chain {self.chain.id}. "
                "`ckptorch logs --stderr` shows what it said."
            )
        if not segment.is_warmup:
            self._introduce(segment)
            self._output.add_timing()
            self.chain.finished = True
        elif not self.progress.in_warmup:
            self.progress.end_warmup(segment.readers["file"].stepsize)

    def _count_time(self, segment: Segment) -> None:
        elapsed = time.monotonic() - self._clock
        self._clock += elapsed
        if segment.is_warmup:
            self.chain.warmup_s += elapsed
        else:
            self.chain.sampling_s += elapsed
