"""Jobs keep to themselves, keep their secrets, and clean up."""

import os
import signal
import stat
import subprocess
import sys
import textwrap
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from ckptorch.sandbox.container import Container
from support.jobs import wait_for


def test_two_jobs_on_one_node_never_see_each_other(user, counter, engine):
    for name in ("job", "other"):
        counter.submit(engine, name)
    user.cycle()
    counter.finish()
    other = counter.finish("other")
    assert (other["checkpoints"], other["restores"]) == (0, 0)


def test_nothing_is_left_behind(user, engine):
    mounts = Path("/proc/self/mounts").read_text()
    user.submit(
        "setsid sleep 600 & echo ready; until [ -e go ]; do sleep 0.05; done", engine=engine
    )
    user.wait_for_output("ready")
    user.cycle()
    seen = user.processes()
    (user.dir / "go").touch()
    assert user.wait()["state"] == "completed"
    wait_for(lambda: not any(map(is_alive, seen)), "every process to end")
    assert not user.scratch().exists()
    assert str(user.root) not in Path("/proc/self/mounts").read_text().replace(mounts, "")


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_secrets_stay_in_private_images(user, counter, engine):
    user.env["TOKEN"] = "hunter2-inherited"
    counter.submit(engine, env={"KEY": "hunter2-listed"}, setup="export LATE=$TOKEN")
    user.cycle()
    counter.finish()
    user("report", "job")
    assert stat.S_IMODE(user.job_dir().stat().st_mode) == 0o700
    for path in filter(Path.is_file, user.job_dir().rglob("*")):
        if path.parent.name == "checkpoints":
            assert stat.S_IMODE(path.stat().st_mode) == 0o600
        elif path.name != "job.json":
            assert b"hunter2" not in path.read_bytes(), path
    for page in user.dir.glob("*.html"):
        assert "hunter2" not in page.read_text()
    assert "hunter2" not in user("status", "job", "--json").stdout


@pytest.mark.needs("dmtcp")
def test_coordinator_listens_on_loopback_only(user, counter):
    counter.submit("dmtcp")
    coordinator = next(p for p in user.processes() if p.name().startswith("dmtcp_co"))
    listeners = [c for c in coordinator.net_connections() if c.status == psutil.CONN_LISTEN]
    assert [each.laddr.ip for each in listeners] == ["127.0.0.1"]


@pytest.mark.needs("dmtcp")
def test_dead_coordinator_costs_only_a_restore(user, counter):
    counter.submit("dmtcp")
    counter.save_at(2)
    next(p for p in user.processes() if p.name().startswith("dmtcp_co")).kill()
    user.wait_for_events("restored")
    counter.finish()


def test_names_paths_and_arguments_stay_text(user, engine):
    nasty = "a b'c\"$(touch pwned);é"
    user.dir = user.dir.rename(user.root / nasty)
    wait = 'echo "$0"; until [ -e go ]; do sleep 0.05; done'
    user.submit(["sh", "-c", wait, nasty], nasty, engine=engine)
    user.wait_for_output(nasty, nasty)
    user.cycle(nasty)
    (user.dir / "go").touch()
    assert user.wait(nasty)["state"] == "completed"
    assert not list(user.root.rglob("pwned"))


def test_ctrl_c_saves_and_run_goes_on_from_there(user, counter, engine):
    file = user.write_job(counter.COMMAND, engine=engine)
    run = user.start("run", file, start_new_session=True, stdout=subprocess.PIPE, text=True)
    first = run.stdout.readline()
    os.killpg(run.pid, signal.SIGINT)
    assert run.wait() == 75
    run.stdout.close()
    counter.allow(4)
    assert first + user("run", file).stdout == counter.OUTPUT
    assert user("run", file).stdout == ""
    assert user.status()["restores"] == 1


@pytest.mark.needs("criu")
def test_setup_and_redirected_input_reach_the_command(user):
    (user.dir / "input").write_text("one\ntwo\n")
    command = "read a; echo $a $FROM_SETUP; until [ -e go ]; do sleep 0.05; done; cat"
    file = user.write_job(command, setup="export FROM_SETUP=yes", walltime="2s")
    with open(user.dir / "input") as stdin:
        while "one" not in user.stdout():
            user("run", file, stdin=stdin, status=75)
    (user.dir / "go").touch()
    user("run", file, "--walltime", "1h")
    assert user.stdout() == "one yes\ntwo\n"


@pytest.mark.needs("criu")
def test_hooks_run_and_a_failing_one_harms_nothing(user, counter):
    note = 'echo "$CKPTORCH_EVENT $CKPTORCH_JOB" >> seen; exit 1'
    counter.submit(walltime="2s", hooks=dict.fromkeys(("checkpoint", "requeue", "completed"), note))
    user.wait_for_events("restored")
    counter.finish()
    user("submit", user.write_job("exit 3", "bad", hooks={"failed": note}), "--wait", status=3)
    user.wait_for_exit_of_processes()
    seen = set((user.dir / "seen").read_text().splitlines())
    assert seen == {"checkpoint job", "requeue job", "completed job", "failed bad"}


@pytest.mark.needs("criu")
def test_file_system_that_is_mounted_during_a_trial_cannot_be_changed(tmp_path):
    (tmp_path / "data").mkdir()
    code = """
        import os, pathlib
        from ckptorch.sandbox import isolation, linux
        shared, here = 1 << 20, pathlib.Path.cwd()
        linux.mount("none", "/", flags=linux.MS_REC | shared)
        (isolated, say_isolated), (mounted, say_mounted) = os.pipe(), os.pipe()
        if not os.fork():
            isolation.isolate([], here / "private")
            os.write(say_isolated, b".")
            os.read(mounted, 1)
            os.system(f"touch {here}/data/file")
            os._exit(0)
        os.read(isolated, 1)
        linux.mount("tmpfs", "data", "tmpfs")
        os.write(say_mounted, b".")
        os.wait()
        assert not os.listdir("data")
    """
    argv = ["unshare", "-Ucm", "--keep-caps", sys.executable, "-c", textwrap.dedent(code)]
    subprocess.run(argv, cwd=tmp_path, check=True, timeout=60)


@pytest.mark.needs("criu")
def test_jobs_in_one_moved_folder_do_not_take_each_others_mount_away(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    (new / "input").mkdir(parents=True)
    plan = {"namespaces": True, "binds": {str(old): str(new)}}
    with closing(Container(**plan)) as first, closing(Container(**plan)) as second:
        first.close()
        assert os.listdir(f"{second.root}{old}") == ["input"]
