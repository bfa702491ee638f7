"""Runs one chain's segments in turn, and joins their rows into the chain's output files."""

import json
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from ckptorch.sdk import InputError
from ckptorch_stan import stan_csv
from ckptorch_stan.arguments import Command
from ckptorch_stan.chain import Chain, Progress
from ckptorch_stan.segment import Segment
from ckptorch_stan.stan_csv import unconstrained_part


class Output:
    """A chain's output files. `flush` writes whole lines, which `Chain.written` has counted."""

    def __init__(self, command: Command, chain: Chain) -> None:
        self._command = command
        self._chain = chain
        self._sig_figs = command.integer("sig_figs")
        names = [name for name in ("file", "diagnostic_file") if command[name]]
        self._files = {name: self._open(name) for name in names}
        self._pending = {name: bytearray() for name in names}

    def add_headers(self, segment: Segment) -> None:
        command = self._command
        for name in self._files:
            reader = segment.readers[name]
            header = stan_csv.header_as_given(reader.header, command, segment.settings)
            self._add(name, [*header, ",".join(reader.columns)])
        if command.flag("save_cmdstan_config"):
            config = json.loads(segment.config.read_bytes())
            as_given = stan_csv.config_as_given(config, command, segment.settings)
            _write_json(command.config_path(), as_given)

    def add_rows(self, rows: Mapping[str, list[float]]) -> None:
        for name in self._files:
            self._add(name, [stan_csv.format_row(rows[name], self._sig_figs)])

    def add_adaptation(self, segment: Segment) -> None:
        command, chain, reader = self._command, self._chain, segment.readers["file"]
        self._add("file", reader.adaptation)
        if command.flag("save_metric") and command.uses_hmc:
            kind = command["metric"]
            metric = chain.inverse_metric or reader.inverse_metric(dense=kind == "dense_e")
            contents = {
                "stepsize": chain.stepsize,
                "metric_type": kind,
                "inv_metric": metric or [1] * chain.dimension,
            }
            _write_json(command.metric_path(chain.id), contents)

    def add_timing(self) -> None:
        for name in self._files:
            self._add(name, stan_csv.timing(self._chain.warmup_s, self._chain.sampling_s))

    def flush(self) -> None:
        for name, pending in self._pending.items():
            while pending:
                del pending[: os.write(self._files[name], pending)]

    def _add(self, name: str, lines: Iterable[str]) -> None:
        data = "".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")
        self._pending[name] += data
        self._chain.written[name] += len(data)

    def _open(self, name: str) -> int:
        """Open an output file, and cut off the rows of a warm-up window that will be run again."""
        path = self._command.output_path(name, self._chain.id)
        length = self._chain.written.setdefault(name, 0)
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            raise InputError(
                f"Cannot write the draws to {path}: {error.strerror}. Check its directory, and "
                f"`output {name}=` in the command."
            ) from error
        size = os.fstat(descriptor).st_size
        if size < length:
            raise InputError(
                f"{path} has lost draws, and was not saved. Put it back, and keep it out of "
                "checkpoint.ignore."
            )
        if size > length:
            os.ftruncate(descriptor, length)
        return descriptor


def _write_json(path: str, contents: object) -> None:
    Path(path).write_text(json.dumps(contents, indent=2) + "\n")


class Sampler:
    def __init__(self, command: Command, chain: Chain) -> None:
        self.chain = chain
        self.progress = Progress(command, chain)
        self.segment: Segment | None = None
        self._command = command
        self._output = Output(command, chain)
        self._rows_expected = 0
        self._clock = 0.0

    def begin_segment(self, threads: int, workspace: Path) -> None:
        settings = self.progress.begin_segment()
        self.segment = Segment(self._command, self.chain, settings, threads, workspace)
        kept = range(0, int(settings["num_samples"]), self._command.integer("thin"))
        self._rows_expected = int(settings["num_warmup"]) if self.segment.is_warmup else len(kept)
        self._clock = time.monotonic()

    def advance(self) -> int | None:
        """Process what CmdStan has written. Returns its exit status once it has ended."""
        segment = self.segment
        assert segment
        status = segment.read()
        self._count_time(segment)
        for rows in segment.iterations():
            self._write_preamble(segment)
            self._rows_expected -= 1
            if segment.is_warmup:
                self._add_warmup(segment, rows)
            else:
                self._output.add_rows(rows)
                self.progress.add_draw(rows["file"])
        if status == 0:
            self._finish_segment(segment)
        self._output.flush()
        if status is not None:
            self.end_segment()
        return status

    def end_segment(self) -> None:
        if self.segment:
            self.segment.close()
            self.segment = None

    def _write_preamble(self, segment: Segment) -> None:
        """Write the header and the adaptation comments with the first row that follows them."""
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

    def _finish_segment(self, segment: Segment) -> None:
        # CmdStan exits with 0 if it finds no first step size, as for an improper posterior.
        if self._rows_expected or not segment.readers["file"].columns:
            raise InputError(
                f"CmdStan ended without the draws of chain {self.chain.id}. "
                "`ckptorch logs --stderr` shows what it said."
            )
        if not segment.is_warmup:
            self._write_preamble(segment)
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
