import click

from ckptorch.api.verify import verify_checkpoints
from ckptorch.cli.arguments import json_option, name_argument, select_job
from ckptorch.cli.terminal import count, join, note, say, show_json, styled
from ckptorch.control.status import open_job
from ckptorch.errors import DamagedError


@click.command()
@name_argument
@json_option
def verify(name: str, as_json: bool) -> None:
    """Read every byte of a job's checkpoints, and exit with 70 if any is damaged."""
    job = open_job(select_job(name))
    results = []
    for number, error in verify_checkpoints(job):
        results.append({"number": number, "ok": error is None, "error": error})
        if not as_json:
            verdict = join(styled("damaged", "red"), f": {error}") if error else "intact"
            say(join(f"checkpoint {number}: ", verdict))
    if as_json:
        show_json(results)
    elif not results:
        note(f"{job.name} has no checkpoints.")
    if damaged := sum(not result["ok"] for result in results):
        way_out = (
            "A restore passes over those, to the newest that is intact."
            if damaged < len(results)
            else "If the job is still running, `ckptorch checkpoint` saves it afresh."
        )
        raise DamagedError(f"Damage in {damaged} of {count(len(results), 'checkpoint')}. {way_out}")
