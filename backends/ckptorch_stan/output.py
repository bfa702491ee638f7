"""Joins a chain's segments into the files that the command itself would write."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from ckptorch.sdk import InputError
from ckptorch_stan import stan_csv
from ckptorch_stan.arguments import Command
from ckptorch_stan.chain import Chain
from ckptorch_stan.segment import Segment


class Output:
    """Counts in `Chain.written` what it is given, and writes it, in whole lines, at `flush`."""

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
            header = stan_csv.restated_header(reader.header, command, segment.settings)
            self._add(name, [*header, ",".join(reader.columns)])
        if command.flag("save_cmdstan_config"):
            config = json.loads(segment.config.read_bytes())
            restated = stan_csv.restated_config(config, command, segment.settings)
            _write_json(command.config_path(), restated)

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
        """Drops the rows of a window that is to be run again."""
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
