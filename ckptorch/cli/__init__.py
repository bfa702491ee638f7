"""The command line: parses, calls the API, and prints."""

import json
import logging
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
import msgspec

from ckptorch.errors import EXIT_FAILURE, CkptorchError


def show_json(value: object) -> None:
    click.echo(json.dumps(msgspec.to_builtins(value), indent=2))


class JobCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["command"] = None
        if "--" in args:
            args, ctx.meta["command"] = args[: args.index("--")], args[args.index("--") + 1 :]
        return super().parse_args(ctx, args)


def job_options(function: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.argument("file", required=False),
        click.option("--set", "overrides", multiple=True),
        click.option("--name"),
        click.option("--walltime"),
        click.option("--engine"),
    ):
        function = option(function)
    return function


def load(file: str | None, overrides: tuple[str, ...], **flags: str | None) -> Any:
    from ckptorch.spec.load import job_from_command, load_job

    settings = [*overrides, *(f"{key}={value}" for key, value in flags.items() if value)]
    if file:
        return load_job(Path(file), settings), Path(file).parent
    command = click.get_current_context().meta["command"]
    return job_from_command(command, Path.cwd(), settings), Path.cwd()


@click.group()
def cli() -> None:
    """Carry a program across walltime limits."""


@cli.command(cls=JobCommand)
@job_options
@click.option("--wait", is_flag=True)
def submit(wait: bool, **source: Any) -> None:
    from ckptorch.api.launch import submit_job

    job = submit_job(*load(**source))
    if wait:
        sys.exit(job.wait().exit_status)


@cli.command(cls=JobCommand)
@job_options
def run(**source: Any) -> None:
    from ckptorch.api.launch import run_job
    from ckptorch.api.output import Follower

    logging.basicConfig(level=logging.INFO, format="ckptorch: %(message)s")
    with ExitStack() as stack:

        def echo(job: Any) -> None:
            followers = [
                Follower(job.stdout, sys.stdout.buffer, from_end=True),
                Follower(job.stderr, sys.stderr.buffer, from_end=True),
            ]
            done = threading.Event()

            def follow() -> None:
                last = False
                while not last:
                    last = done.wait(0.1)
                    for follower in followers:
                        follower.copy_new()

            thread = threading.Thread(target=follow)
            thread.start()
            stack.callback(thread.join)
            stack.callback(done.set)

        spec, base = load(**source)
        status = run_job(spec, base, echo)
    sys.exit(status.exit_status)


@cli.command()
@click.argument("name")
@click.option("--json", "as_json", is_flag=True)
def status(name: str, as_json: bool) -> None:
    from ckptorch.api.job import Job

    show_json(Job(name).status())


@cli.command()
@click.argument("name")
@click.option("--json", "as_json", is_flag=True)
def checkpoints(name: str, as_json: bool) -> None:
    from ckptorch.api.job import Job

    show_json(Job(name).checkpoints())


@cli.command()
@click.argument("name")
@click.option("--stderr", is_flag=True)
def logs(name: str, stderr: bool) -> None:
    from ckptorch.api.job import Job
    from ckptorch.api.output import Follower

    Follower(Job(name).directory / ("stderr" if stderr else "stdout"), sys.stdout.buffer).copy_new()


@cli.command()
@click.argument("name")
def checkpoint(name: str) -> None:
    from ckptorch.api.job import Job

    click.echo(Job(name).checkpoint())


@cli.command()
@click.argument("name")
def pause(name: str) -> None:
    from ckptorch.api.job import Job

    Job(name).pause()


@cli.command()
@click.argument("name")
def cancel(name: str) -> None:
    from ckptorch.api.job import Job

    Job(name).cancel()


@cli.command()
@click.argument("name")
@click.option("--from", "number", type=int)
@click.option("--wait", is_flag=True)
def resume(name: str, number: int | None, wait: bool) -> None:
    from ckptorch.api.job import Job

    job = Job(name)
    job.resume(number)
    if wait:
        sys.exit(job.wait().exit_status)


def main() -> None:
    try:
        cli()
    except CkptorchError as error:
        click.echo(f"ckptorch: {error}", err=True)
        sys.exit(error.exit_status)
    except OSError as error:
        click.echo(f"ckptorch: {error}", err=True)
        sys.exit(EXIT_FAILURE)
