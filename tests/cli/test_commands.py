"""The command line as a user meets it: in pipes, on a terminal, and with mistakes."""

import json
import os
import pty
import subprocess
from contextlib import suppress

import pytest
from click.testing import CliRunner

from ckptorch.cli import COMMANDS, cli
from ckptorch.record import events as e
from ckptorch.record.lease import Lease
from ckptorch.spec.model import Array
from support.jobs import CKPTORCH
from support.journals import make_job

WAITS = "echo one; until [ -e go ]; do sleep 0.05; done; printf 'two\\377'; echo err >&2"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "job.yaml"),
        ("command: [a, b\n", "job.yaml:"),
        ("command: 'true'\nwaltime: 1h\n", "job.yaml:2"),
        ("command: no-such-program x\n", "Command not found"),
        ("command: 'true'\nengine: crui\n", "criu"),
        ("command: 'true'\nscheduler: slurm\n", "cannot be used here"),
        ("command: 'true'\ncheckpoint: {dir: /scrach/me}\n", "checkpoint.dir: / is no"),
        ("command: 'true'\ncheckpoint: {scratch: gone}\n", "checkpoint.scratch: "),
        ("command: 'true'\nspace: {}\n", "ckptorch sweep"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(user, text, words):
    if text:
        (user.dir / "job.yaml").write_text(text)
    done = user("submit", "job.yaml", status=2)
    assert words in done.stderr and done.stderr.count("\n") == 1 and not done.stdout
    assert not list(user.dir.glob(".ckptorch/*"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["stauts"], "ckptorch status"),
        (["submit", "python", "train.py"], "put `--` before"),
        (["submit", "train.py"], "put `--` before"),
        (["init", "--", "python train.py > log"], "sh -c"),
        (["status", "nothing"], "There is no job"),
        (["run", "--walltime", "soon", "--", "true"], "walltime"),
    ],
)
def test_mistyped_commands_get_a_way_out(user, arguments, words):
    assert words in user(*arguments, status=2).stderr


def test_every_command_has_help_and_help_loads_little(user):
    listing = user("--help").stdout
    for name in COMMANDS:
        assert name in listing and "Usage" in CliRunner().invoke(cli, [name, "--help"]).output
    imports = user("--help", env=user.env | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr.split()
    assert not {"rich", "yaml", "psutil", "msgspec"} & set(imports)
    assert user("--version").stdout.startswith("ckptorch 0.")


def test_init_writes_a_file_that_means_the_command(user):
    words = ["echo", "no", "010", "a: #b", "it's"]
    user("init", "--", *words)
    found = json.loads(
        user("submit", "job.yaml", "--dry-run", "--json", "--set=walltime=4:00:00").stdout
    )
    assert (found["command"], found["walltime_s"], found["memory_bytes"]) == (words, 14400, None)
    assert not {"sweep", "clonable"} & set(found)
    assert "Name another file" in user("init", "--", "true", status=2).stderr
    assert not (user.dir / ".ckptorch").exists()


def test_completion_offers_commands_and_job_names(user):
    make_job(user.job_dir("fit"), [])
    assert "_ckptorch_completion" in user("completion", "bash").stdout
    for line, offered in (("ckptorch res", "resume"), ("ckptorch status f", "fit")):
        asked = {"_CKPTORCH_COMPLETE": "bash_complete", "COMP_WORDS": line}
        asked["COMP_CWORD"] = str(line.count(" "))
        assert user(env=user.env | asked).stdout == f"plain,{offered}\n"


@pytest.mark.needs("criu")
def test_a_job_from_submission_to_removal(user):
    user("submit", "--name=job", "--walltime=1h", "--set=scheduler=local", "--", "sh", "-c", WAITS)
    following = user.start("logs", "job", "-f", stdout=subprocess.PIPE)
    user.wait_for_output("one")
    assert user("checkpoint", "job").stdout == "1\n"
    user.until(lambda: user.status()["memory_bytes"], "a pulse")
    shown = user("status", "job", cwd="/").stdout
    for words in ("running", "checkpoint 1", "at risk", "left", "% CPU", "before the limit"):
        assert words in shown
    assert "\x1b" not in shown
    assert "already running" in user("rm", "job", status=2).stderr
    (user.dir / "go").touch()
    assert following.communicate()[0] == b"one\ntwo\xff"
    assert user("logs", "job", "--stderr").stdout == "err\n"
    assert (
        "already completed"
        in user("submit", "--name=job", "--", "sh", "-c", WAITS, status=2).stderr
    )
    user.wait_for_exit_of_processes()
    user("rm", "job")
    assert user("status", "--json").stdout == "[]\n"


def on_a_terminal(user, *arguments, **variables):
    ours, theirs = pty.openpty()
    env = {**user.env, "TERM": "xterm", "NO_COLOR": "", **variables}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([CKPTORCH, *arguments], cwd=user.dir, env=env, **streams):
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as screen, suppress(OSError):
            while block := screen.read(4096):
                shown += block
    return shown.decode()


@pytest.mark.needs("criu")
def test_waiting_is_live_on_a_terminal_and_plain_under_no_color(user):
    file = user.write_job("sleep 1; printf '\\033]0;title\\007[bold]oops\\n' >&2; exit 3")
    live = on_a_terminal(user, "submit", file, "--wait")
    assert "\x1b[?25l" in live and "at risk" in live
    assert "[bold]oops" in live and "\x1b]0;" not in live
    assert "ckptorch logs job --stderr" in live
    plain = on_a_terminal(user, "submit", file, "--name=again", "--wait", NO_COLOR="1")
    assert "\x1b" not in plain and "allocation began" in plain


def test_an_array_in_the_current_folder_wins_over_a_job_elsewhere(user):
    (user.dir / "far").mkdir()
    user("run", "--name=job", "--engine=signal", "--", "true", cwd=user.dir / "far")
    make_job(user.job_dir("job.1"), [], array=Array((1,)))
    assert user("rm", "job").stderr == "Removed job.1.\n"


def test_a_job_and_an_array_cannot_share_a_name(user):
    make_job(user.job_dir(), [])
    make_job(user.job_dir("many.1"), [], array=Array((1,)))
    for name, array, words in (("job", "1-2", "A job named"), ("many", None, "An array named")):
        file = user.write_job("true", name, array=array, engine="signal")
        assert words in user("submit", file, status=2).stderr


def test_resume_treats_each_name_as_if_it_stood_alone(user):
    failed = [e.Ended("failed", "Oops.", 1)]
    keys = {"command": ("true",), "engine": "signal", "scheduler": "local"}
    for name in ("a", "b"):
        make_job(user.job_dir(name), failed, **keys)
    make_job(user.job_dir("many.1"), failed, array=Array((1,)), **keys)
    assert "2 completed" in user("resume", "a", "b", "--wait").stderr
    assert "name it" in user("resume", "many", status=2).stderr


def test_input_that_the_job_will_not_get_is_pointed_out(user):
    piped = {"stdin": None, "input": "data"}
    assert "standard input" in user("run", "--engine=signal", "--", "cat", **piped).stderr
    assert "standard input" not in user("run", "--engine=signal", "--", "cat").stderr


def test_a_job_file_from_a_pipe_belongs_to_the_current_folder(user):
    text = "{command: touch made, engine: signal}"
    user("run", "/dev/stdin", stdin=None, input=text)
    assert (user.dir / "made").exists() and user.job_dir("touch").exists()


def test_a_job_file_names_its_job_even_with_a_mistake_in_it(user):
    make_job(user.job_dir("fit"), [])
    (user.dir / "job.yaml").write_text("name: fit\ncommand: x\nwaltime: 1h")
    assert user.status("job.yaml")["name"] == "fit"
    (user.dir / "other.yaml").write_text("name: fit")
    assert "no job file" in user("rm", "other.yaml", status=2).stderr


def test_closed_streams_and_a_removed_folder(user):
    user.prefix = ["sh", "-c", '"$@" >&- 2>&-', "sh"]
    user("status")
    user.prefix = ["sh", "-c", 'mkdir gone; cd gone; rmdir ../gone; "$@"', "sh"]
    assert "`cd` to another" in user("status", status=2).stderr


def test_a_backend_that_cannot_be_imported_troubles_only_its_own_jobs(user):
    (user.root / "broken.py").write_text("raise RuntimeError('no licence')")
    (about := user.root / "broken-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[ckptorch.schedulers]\npbs = broken:Pbs\n")
    user.env["PYTHONPATH"] = str(user.root)
    user("submit", "--dry-run", "--", "true")
    done = user("submit", "--dry-run", "--set=scheduler=pbs", "--", "true", status=2)
    assert "no licence" in done.stderr


def test_a_job_that_has_just_ended_can_be_removed(user):
    job = make_job(user.job_dir(), [e.Ended("completed", exit_code=0)])
    with Lease(job.path, "allocation"):  # As its supervisor holds it, for a moment longer.
        leases = job.path / "lease"
        os.utime(leases, (0, 0))
        removing = user.start("rm", "job")
        user.until(lambda: leases.stat().st_mtime, "a claim")
        user("status")
    assert removing.wait() == 0
