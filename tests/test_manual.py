"""The manual's examples run, its links lead somewhere, and it leaves nothing out."""

import re
import shlex
import subprocess
import sys

import click
import pytest

import ckptorch
from ckptorch.cli import COMMANDS, cli
from ckptorch.jobfile.load import load_job
from ckptorch.jobfile.sweep_file import SWEEP_KEYS, load_sweep
from support.needs import CHECKOUT

PAGES = {path.name: path for path in (CHECKOUT / "README.md", *CHECKOUT.glob("docs/**/*.md"))}


def blocks(language, *pages):
    texts = (PAGES[name].read_text() for name in pages or sorted(PAGES))
    return [b for text in texts for b in re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)]


def command(name):
    return cli.get_command(click.Context(cli), name)


def test_every_job_and_sweep_file_loads(tmp_path):
    examples = [path.read_text() for path in CHECKOUT.glob("examples/*/*.yaml")]
    for text in (*blocks("yaml"), *examples):
        (tmp_path / "file.yaml").write_text(text)
        assert (load_sweep if "\nspace:" in text else load_job)(tmp_path / "file.yaml").command


def test_every_command_line_parses():
    lines = re.findall(r"^ckptorch [^|\n]*", "".join(blocks("sh")), re.MULTILINE)
    assert len(lines) > 10
    for line in lines:
        name, *arguments = shlex.split(line, comments=True)[1:]
        command(name).make_context(name, arguments)


@pytest.mark.slow
@pytest.mark.needs("criu")
def test_the_readmes_demo_is_requeued_and_ends_as_a_plain_run(user):
    (user.dir / "examples").symlink_to(CHECKOUT / "examples")
    env = user.env | {"CKPTORCH_HOME": str(user.dir / ".ckptorch")}
    (demo,) = (block for block in blocks("sh", "README.md") if "examples/demo" in block)
    script = f"ckptorch setup >&2\n{demo}"
    plain = [sys.executable, "examples/demo/primes.py", "24"]
    with subprocess.Popen(plain, cwd=user.dir, stdout=subprocess.PIPE) as expected:
        printed = subprocess.check_output(["sh", "-ec", script], cwd=user.dir, env=env)
        assert printed == expected.stdout.read()
    assert user.status("demo")["restores"] >= 2


@pytest.mark.needs("criu")
def test_the_python_example_runs(user):
    (code,) = blocks("python", "python-api.md")
    assert subprocess.call([sys.executable, "-c", code], cwd=user.dir, env=user.env) == 0


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [title.lower().replace(" ", "-") for title in titles]
    link = f"({PAGES[page].relative_to(CHECKOUT)})"
    assert page == "README.md" or link in PAGES["README.md"].read_text()


def test_nothing_public_is_left_out():
    flags = {max(p.opts, key=len) for name in COMMANDS for p in command(name).params}
    records = (
        ckptorch.Status,
        ckptorch.CheckpointInfo,
        ckptorch.TrialStatus,
        ckptorch.WorkerStatus,
        ckptorch.NodeStatus,
        ckptorch.CutStatus,
        ckptorch.RecoveryStatus,
    )
    fields = {field for record in records for field in record.__struct_fields__}
    wanted = {
        "commands.md": {*COMMANDS, *fields, *(flag for flag in flags if flag.startswith("--"))},
        "python-api.md": {*ckptorch.__all__, *(n for n in vars(ckptorch.Job) if n[0] != "_")},
        "sweeps.md": set(SWEEP_KEYS),
    }
    for page, names in wanted.items():
        assert not names - set(re.findall(r"`([\w.-]+)", PAGES[page].read_text())), page
