import sys

import click

from ckptorch.api import doctor
from ckptorch.cli.arguments import json_option
from ckptorch.cli.doctor import first_working, print_findings, sample_job
from ckptorch.cli.terminal import note, say, show_json
from ckptorch.errors import EXIT_FAILURE


@click.command()
@json_option
def setup(as_json: bool) -> None:
    """Install a working engine for this user, without root, or say what to ask the site for.

    Exits with 70 if no engine works afterwards.
    """
    findings = doctor.install_engines(sample_job(()), note)
    found = list(findings) if as_json else print_findings(findings)
    engine = first_working(found, "engine")
    if as_json:
        show_json({"ok": bool(engine), "engine": engine, "findings": found})
    else:
        say(f"\nReady: jobs run under {engine}." if engine else "\nNo engine works here yet.")
    sys.exit(0 if engine else EXIT_FAILURE)
