"""The arguments and options that commands share: which jobs to act on, or which job to start."""

import functools
import os
import re
import shlex
import shutil
import stat
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec

from ckptorch.cli.terminal import note, show_json
from ckptorch.errors import CkptorchError, InputError
from ckptorch.record import index
from ckptorch.record.index import nearby
from ckptorch.spec.model import JobSpec

T = TypeVar("T")

FILE_METAVAR = "[JOB.yaml | SCRIPT [ARGS]...]"

_COMMAND_KEY = "ckptorch.command"
_SCRIPT_SUFFIXES = (".py", ".r", ".jl", ".sh")


def _complete_name(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    return sorted({path.name for path in index.all_jobs() if path.name.startswith(typed)})


name_argument = click.argument("name", shell_complete=_complete_name)
optional_name_argument = click.argument("name", required=False, shell_complete=_complete_name)
names_argument = click.argument(
    "names", metavar="NAME...", nargs=-1, required=True, shell_complete=_complete_name
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
wait_option = click.option(
    "--wait", is_flag=True, help="Follow the job to its end, and exit with its status."
)
set_option = click.option(
    "--set",
    "overrides",
    metavar="KEY=VALUE",
    multiple=True,
    help="Set a key of the job file, such as checkpoint.every=5m. May be repeated.",
)
name_option = click.option("--name", metavar="NAME", help="What the job is known by.")
walltime_option = click.option(
    "--walltime", metavar="TIME", help="The length of one allocation, such as 4h."
)
dry_run_option = click.option(
    "--dry-run", is_flag=True, help="Only print what would be done; with --json, the resolved job."
)
unchecked_option = click.option(
    "--unchecked",
    is_flag=True,
    help="Do not test an engine on this host first. For login nodes unlike the compute nodes.",
)


def select_jobs(names: Iterable[str]) -> list[Path]:
    """Find the jobs' directories. A user gives a job's or array's name, directory or job file."""
    return list(dict.fromkeys(path for name in names for path in _select(name)))


def select_job(name: str) -> Path:
    first, *others = _select(name)
    if others:
        raise InputError(f"{name!r} is an array. Name one of its tasks, such as {first.name!r}.")
    return first


def is_one_job(names: Iterable[str], paths: list[Path]) -> bool:
    """Whether JSON gets an object rather than a list. An array of one task is still a list."""
    first, *others = names
    return (
        not others
        and len(paths) == 1
        and not paths[0].name.startswith(f"{_job_directory(first).name}.")
    )


def for_each(jobs: Iterable[T], action: Callable[[T], None]) -> None:
    """Act on every job, even after an error. Then exit with the highest status of any error."""
    worst = 0
    for job in jobs:
        try:
            action(job)
        except CkptorchError as error:
            note(f"ckptorch: {error}")
            worst = max(worst, error.exit_status)
    if worst:
        sys.exit(worst)


def _select(name: str) -> list[Path]:
    return index.select(str(_job_directory(name) if _is_job_file(name) else nearby(name) or name))


def _job_directory(name: str) -> Path:
    if not _is_job_file(name):
        return Path(os.path.abspath(name))
    from ckptorch.jobfile.load import name_in_file

    return index.home(Path(name).parent) / name_in_file(Path(name))


def _is_job_file(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml")) and os.path.isfile(name)


class JobCommand(click.Command):
    """Takes the user's command after `--`, which click would mix with the arguments before it.

    After a batch script, it takes that script's arguments in the same way.
    """

    allow_extra_args = True

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        own, words = args[:split], args[split + 1 :]
        if not ctx.resilient_parsing:
            own, scripts_words = self._split_at_script(ctx, own)
            words = [*scripts_words, *words]
        ctx.meta[_COMMAND_KEY] = tuple(words)
        try:
            extra = super().parse_args(ctx, own)
        except click.NoSuchOption as error:
            if any(map(is_batch_script, own)):
                ctx.fail(
                    f"{error.format_message()} If it is the scheduler's, put it in the script, or "
                    "set its key, such as: --set array=1-9 --set slurm.options=--constraint=avx2"
                )
            if split == len(args) and not error.possibilities:
                ctx.fail(f"{error.message} If it is your program's, put `--` before the program.")
            raise
        if extra and not ctx.resilient_parsing:
            ctx.fail(
                f"Unexpected {shlex.join(extra)}. Give one job file, or put `--` before a command: "
                f"{ctx.command_path} -- python train.py"
            )
        return extra

    def _split_at_script(self, ctx: click.Context, args: list[str]) -> tuple[list[str], list[str]]:
        """Tells this command's own arguments from those of a batch script among them."""
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        takes_value = {name: not each.is_flag for each in options for name in each.opts}
        own, others, script, late = list[str](), list[str](), "", ""
        remaining = iter(args)
        for word in remaining:
            if (name := word.partition("=")[0]) in takes_value:
                own += [word, *islice(remaining, int(takes_value[name] and name == word))]
                late = late or (script and name)
            elif script:
                others.append(word)
            elif is_batch_script(word):
                own.append(script := word)
            else:
                return args, []
        # Either could be meant in `train.sbatch --rate 0.1 --name first`.
        if late and any(re.match(r"--?[A-Za-z]", word) for word in others):
            ctx.fail(
                f"{late} may be ckptorch's option or the script's. Put ckptorch's options before "
                f"the script, and the script's after `--`: {ctx.command_path} [OPTIONS] "
                f"{script} -- ARGS..."
            )
        return own, others

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


def is_batch_script(file: str) -> bool:
    from ckptorch.jobfile.batch_script import scheduler_of

    return scheduler_of(Path(file)) is not None


def command_words() -> tuple[str, ...]:
    """The command after `--`, or a batch script's arguments."""
    words: tuple[str, ...] = click.get_current_context().meta[_COMMAND_KEY]
    return words


@dataclass(frozen=True)
class JobSource:
    """A job file or a command, and the keys that flags override, as `ckptorch.submit` takes."""

    job: str | dict[str, object]
    overrides: tuple[str, ...]
    arguments: tuple[str, ...] = ()
    """If `job` is a batch script."""

    def resolve(self) -> tuple[JobSpec, Path]:
        from ckptorch.api.submit import resolve

        try:
            return resolve(self.job, self.overrides, self.arguments)
        except InputError as error:
            if (
                isinstance(self.job, str)
                and _is_program(self.job)
                and not is_batch_script(self.job)
            ):
                raise InputError(
                    f"{self.job} is no job file, and no batch script with #SBATCH lines. To run a "
                    "program, put `--` before its command, such as: "
                    f"{click.get_current_context().command_path} -- python train.py"
                ) from error
            raise

    def show_resolved(self) -> None:
        spec, _ = self.resolve()
        shown = spec.to_fields() | msgspec.structs.asdict(spec.resources)
        # No job-file key sets these, and printing them would make them a public interface.
        del shown["sweep"], shown["clonable"]
        if spec.workers:
            del shown["workers"]["member"], shown["workers"]["first_nodes"]
        if spec.array:
            del shown["array"]["whole"]
        show_json(shown)


def _is_program(file: str) -> bool:
    suffix = Path(file).suffix.lower()
    return suffix in _SCRIPT_SUFFIXES or (not suffix and bool(shutil.which(file)))


def job_source(function: Callable[..., None]) -> Callable[..., None]:
    """Add the options that describe a job to a `JobCommand`, and pass them on as `source`."""

    @click.argument("file", metavar=FILE_METAVAR, required=False, type=click.Path(readable=False))
    @set_option
    @name_option
    @walltime_option
    @click.option("--engine", metavar="ENGINE", help="What saves and restores the job.")
    @functools.wraps(function)
    def with_source(file: str | None, overrides: tuple[str, ...], **options: Any) -> None:
        flags = {key: options.pop(key) for key in ("name", "walltime", "engine")}
        overrides += tuple(f"{key}={value}" for key, value in flags.items() if value is not None)
        if file is not None and is_batch_script(file):
            source = JobSource(file, overrides, command_words())
        else:
            source = JobSource(_file_or_command(file), overrides)
        function(source=source, **options)

    return with_source


def _file_or_command(file: str | None) -> str | dict[str, object]:
    context, words = click.get_current_context(), command_words()
    if file is not None and words:
        context.fail("Give a job file or a command after `--`, not both.")
    if words:
        return {"command": words}
    if file is None:
        example = "job.yaml" if os.path.isfile("job.yaml") else "-- python train.py"
        context.fail(f"Give a job file or a command, such as: {context.command_path} {example}")
    return file


def warn_of_unread_stdin(*file_types: int) -> None:
    with suppress(OSError):
        if stat.S_IFMT(os.fstat(0).st_mode) in file_types:
            note(
                "ckptorch: warning: the job does not get this standard input. If it needs one, "
                "redirect a file within its command: sh -c 'COMMAND < FILE'"
            )
