import signal
import sys

import click

from ckptorch.base.units import format_duration, format_size, parse_duration
from ckptorch.check.procedure import check_job
from ckptorch.check.verdict import Report
from ckptorch.cli.arguments import JobCommand, JobSource, job_source, json_option
from ckptorch.cli.terminal import columns, note, say, show_json, styled
from ckptorch.errors import InputError

_EXIT_NO_ENGINE_PASSES = 1
_COLOURS = {"identical": "green", "differs": "red", "fails": "red"}


def _seconds(_context: click.Context, _parameter: click.Parameter, text: str) -> float:
    try:
        seconds = parse_duration(text)
    except InputError as error:
        raise click.BadParameter(str(error)) from error
    if seconds <= 0:
        raise click.BadParameter("It must be more than 0.")
    return seconds


@click.command(cls=JobCommand)
@job_source
@click.option(
    "--cycles",
    type=click.IntRange(min=1),
    default=5,
    show_default=True,
    metavar="N",
    help="How often to stop and restore the program under each engine.",
)
@click.option(
    "--time",
    "time_s",
    default="30s",
    show_default=True,
    metavar="TIME",
    callback=_seconds,
    help="How much of a longer program to try.",
)
@click.option(
    "--writable",
    multiple=True,
    metavar="DIR",
    help="Another directory that the program writes in. Its real files stay as they are.",
)
@click.option(
    "--no-sandbox",
    is_flag=True,
    help="Run in a copy of the working directory. What the program writes elsewhere is real.",
)
@click.option(
    "--no-network",
    is_flag=True,
    help="Cut the sandbox off. Otherwise, what the program sends to a server is really sent.",
)
@json_option
def check(
    source: JobSource,
    cycles: int,
    time_s: float,
    writable: tuple[str, ...],
    no_sandbox: bool,
    no_network: bool,
    as_json: bool,
) -> None:
    """Say whether a program survives repeated stops and restores.

    It runs in a sandbox, plainly and under each engine, and the outputs are compared.
    """
    if no_network and no_sandbox:
        raise click.UsageError("--no-network needs the sandbox, so leave out --no-sandbox.")
    if writable and no_sandbox:
        raise click.UsageError("--writable protects a directory, which needs the sandbox.")
    # An exception, unlike the default action, lets the check remove its temporary files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    report = check_job(
        source.resolve()[0],
        cycles=cycles,
        time_s=time_s,
        writable=None if no_sandbox else writable,
        network=not no_network,
        progress=lambda step: note(f"ckptorch: {step}"),
    )
    show_json(report) if as_json else _show(report)
    sys.exit(0 if report.ok else _EXIT_NO_ENGINE_PASSES)


def _show(report: Report) -> None:
    rows: list[tuple[object, ...]] = [("ENGINE", "VERDICT", "CYCLES", "IMAGE", "PAUSE", "RESTORE")]
    for each in report.engines:
        verdict = styled(each.verdict, _COLOURS.get(each.verdict, "yellow"))
        size = "-" if each.image_bytes is None else format_size(each.image_bytes)
        times = ("-" if s is None else format_duration(s) for s in (each.pause_s, each.restore_s))
        rows.append((each.engine, verdict, each.cycles, size, *times))
    say(columns(rows))
    say()
    for each in report.engines:
        say(f"{each.engine}: {each.reason}")
        for warning in each.warnings:
            say(f"{each.engine}: warning: {warning}")
    say()
    for line in report.advice:
        say(line)
