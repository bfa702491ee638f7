"""What a checkpoint holds besides the output files."""

import os
import secrets
import shutil
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from ckptorch.sdk import InputError
from ckptorch.sdk.engine_tools import Fingerprint, decode_record, encode_record
from ckptorch_stan import arguments
from ckptorch_stan.chain import Chain

FORMAT = 1


class Fit(Struct):
    command: arguments.Command
    inputs: dict[str, Fingerprint]
    chains: list[Chain]
    idle_s: float = 0.0
    """How long the job has run, over all its allocations, since it last got further."""

    @classmethod
    def begin(cls, words: Sequence[str]) -> "Fit":
        command = arguments.parse(words)
        if command.integer("seed") < 0:
            command.given["seed"] = str(secrets.randbelow(2**32))
        model = shutil.which(command.program[-1]) or command.program[-1]
        metrics = (command.input_path("metric_file", each) for each in command.chain_ids)
        # CmdStan itself says which of them is missing.
        paths = filter(os.path.isfile, (model, command["data_file"], *metrics))
        inputs = {path: Fingerprint.of(path) for path in paths}
        return cls(command, inputs, [Chain(each) for each in command.chain_ids])

    @classmethod
    def load(cls, path: Path) -> "Fit":
        return decode_record(path.read_bytes(), cls, FORMAT, "The stan engine's state")

    def encode(self) -> bytes:
        return encode_record(self, FORMAT)

    def check_inputs(self) -> None:
        """Each segment reads them anew."""
        for path, saved in self.inputs.items():
            now = Fingerprint.of(path, saved) if os.path.isfile(path) else None
            if not now or now.digest != saved.digest:
                raise InputError(
                    f"{path} is missing or has changed since the fit began, and draws of two "
                    "posteriors must not be mixed. Put the old version back and resume the job, "
                    "or remove the job and start it again."
                )
            self.inputs[path] = now
