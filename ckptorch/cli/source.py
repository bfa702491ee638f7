"""How a job is given on the command line: as a file, or as the words after `--`."""

import functools
import os
import shlex
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import msgspec

from ckptorch.cli.options import set_option
from ckptorch.cli.terminal import show_json
from ckptorch.errors import InputError
from ckptorch.spec.model import JobSpec

_WORDS = "ckptorch.command"
_SCRIPTS = (".py", ".r", ".jl", ".sh", ".sbatch", ".slurm")


class JobCommand(click.Command):
    """Keeps what follows `--` apart, which click would mix with the arguments before it."""

    allow_extra_args = True

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ctx.meta[_WORDS] = tuple(args[split + 1 :])
        try:
            extra = super().parse_args(ctx, args[:split])
        except click.NoSuchOption as error:
            if split == len(args) and not error.possibilities:
                ctx.fail(f"{error.message} If it is your program's, put `--` before the program.")
            raise
        if extra and not ctx.resilient_parsing:
            ctx.fail(
                f"Unexpected {shlex.join(extra)}. Give one job file, or put `--` before a command: "
                f"{ctx.command_path} -- python train.py"
            )
        return extra

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


def command_words() -> tuple[str, ...]:
    words: tuple[str, ...] = click.get_current_context().meta[_WORDS]
    return words


@dataclass(frozen=True)
class Source:
    """The arguments of `ckptorch.submit`."""

    job: str | dict[str, object]
    overrides: tuple[str, ...]

    def resolve(self) -> tuple[JobSpec, Path]:
        from ckptorch.api.submit import resolve

        try:
            return resolve(self.job, self.overrides)
        except InputError as error:
            if isinstance(self.job, str) and _is_program(self.job):
                raise InputError(
                    f"{self.job} is no job file. To run a program, put `--` before its command, "
                    f"such as: {click.get_current_context().command_path} -- python train.py"
                ) from error
            raise

    def show_resolved(self) -> None:
        spec, _ = self.resolve()
        shown = msgspec.to_builtins(spec) | msgspec.structs.asdict(spec.resources)
        # No key of a job file sets these, and what is printed here has to stay for good.
        del shown["sweep"], shown["clonable"]
        if spec.workers:
            del shown["workers"]["member"]
        show_json(shown)


def _is_program(file: str) -> bool:
    suffix = Path(file).suffix.lower()
    return suffix in _SCRIPTS or (not suffix and bool(shutil.which(file)))


name_option = click.option("--name", metavar="NAME", help="What the job is known by.")
walltime_option = click.option(
    "--walltime", metavar="TIME", help="The length of one allocation, such as 4h."
)


def job_source(function: Callable[..., None]) -> Callable[..., None]:
    """For a `JobCommand`: gives `function` the argument `source`."""

    @click.argument("file", metavar="[JOB.yaml]", required=False, type=click.Path(readable=False))
    @set_option
    @name_option
    @walltime_option
    @click.option("--engine", metavar="ENGINE", help="What saves and restores the job.")
    @functools.wraps(function)
    def with_source(file: str | None, overrides: tuple[str, ...], **options: Any) -> None:
        flags = {key: options.pop(key) for key in ("name", "walltime", "engine")}
        overrides += tuple(f"{key}={value}" for key, value in flags.items() if value is not None)
        function(source=Source(_job(file), overrides), **options)

    return with_source


def _job(file: str | None) -> str | dict[str, object]:
    context, words = click.get_current_context(), command_words()
    if file is not None and words:
        context.fail("Give a job file or a command after `--`, not both.")
    if words:
        return {"command": words}
    if file is None:
        example = "job.yaml" if os.path.isfile("job.yaml") else "-- python train.py"
        context.fail(f"Give a job file or a command, such as: {context.command_path} {example}")
    return file
