"""The job-file keys under `htcondor:`."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import field

from ckptorch.sdk import InputError, JobSpec
from ckptorch.sdk.keys import COMMA_ADVICE, PATTERNS, Key, Options, choice, line, table


def _check_submit_command(name: str) -> None:
    if not re.fullmatch(r"\+?[A-Za-z_][A-Za-z0-9_.]*", name):
        advice = "Write it like `request_disk: 10G`"
        raise InputError(f"{name!r} is not a submit command. {advice}. {COMMA_ADVICE}")


_TRANSFER = Key(
    choice("auto", yes=True, no=False), "Whether files are transferred instead of shared."
)
_OPTIONS = Key(table(_check_submit_command, line), "More submit commands.")


class HtcondorOptions(Options, frozen=True):
    section = "htcondor"

    transfer: Annotated[bool | Literal["auto"], _TRANSFER] = "auto"
    inputs: Annotated[tuple[str, ...], Key(PATTERNS, "Files to send to the execute node.")] = ()
    outputs: Annotated[tuple[str, ...], Key(PATTERNS, "Files to bring back at the end.")] = ()
    options: Annotated[dict[str, str], _OPTIONS] = field(default_factory=dict)

    def problems(self, spec: JobSpec) -> Iterator[tuple[str, str]]:
        sweep = spec.sweep
        if sweep and sweep.policy.name == "pbt" and self.of(sweep.job).transfer is True:
            yield (
                "policy.name",
                "pbt needs a shared file system. Set job.htcondor.transfer to false",
            )
