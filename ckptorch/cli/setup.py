import sys
from itertools import chain
from pathlib import Path

import click

from ckptorch.api import install
from ckptorch.api.doctor import try_host
from ckptorch.cli.arguments import json_option
from ckptorch.cli.doctor import first_working, print_findings, sample_job
from ckptorch.cli.terminal import note, say, show_json
from ckptorch.errors import EXIT_FAILURE, InputError


@click.command()
@click.option(
    "--mirror",
    metavar="URL",
    envvar="CKPTORCH_MIRROR",
    help="The Debian mirror to try first. The default is $CKPTORCH_MIRROR.",
)
@click.option(
    "--pack",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Install nothing, but write a bundle for machines without a network.",
)
@click.option(
    "--from",
    "bundle",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Install from a bundle, without using the network.",
)
@json_option
def setup(mirror: str | None, pack: Path | None, bundle: Path | None, as_json: bool) -> None:
    """Install a working engine for this user, without root, or say what to ask the site for.

    Exits with 70 if no engine works afterwards.
    """
    if pack and bundle:
        raise InputError("--pack writes a bundle and --from installs one. Give only one of them.")
    mirror = install.mirror_url(mirror) if mirror and not bundle else None
    if pack:
        _pack(pack, mirror, as_json)
        return
    job = sample_job(())
    if bundle:
        findings = install.install_bundle(job, bundle, note)
    else:
        findings = install.install_engines(job, mirror, note)
    findings = chain(findings, try_host(job))
    found = list(findings) if as_json else print_findings(findings)
    engine = first_working(found, "engine")
    if as_json:
        show_json({"ok": bool(engine), "engine": engine, "findings": found})
    else:
        say(f"\nReady: jobs run under {engine}." if engine else "\nNo engine works here yet.")
    sys.exit(0 if engine else EXIT_FAILURE)


def _pack(bundle: Path, mirror: str | None, as_json: bool) -> None:
    install.pack(bundle, mirror, note)
    if as_json:
        show_json({"ok": True, "bundle": str(bundle.absolute())})
    else:
        say(f"Wrote {bundle}. Copy it to the cluster, and give it to `ckptorch setup --from`.")
