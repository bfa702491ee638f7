"""What no engine can save is named early and in plain words, and the job runs on."""

import sys
import time
from dataclasses import replace

import pytest

from ckptorch.errors import EngineError
from ckptorch.record.jobdir import JobDirectory
from ckptorch.runtime import environment, processes, selection
from ckptorch.runtime.checkpoint import set_up
from ckptorch.sdk import Installation
from ckptorch.spec.model import CheckpointPolicy, JobSpec
from support.nodes import UNSAVABLE

pytestmark = pytest.mark.needs("criu")

WAIT = "\nprint('ready', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.05)"
# As liburing does, past the `syscall` that ckptorch preloads.
IO_URING = "ring = ctypes.CDLL('libc.so.6').syscall(425, 4, ctypes.create_string_buffer(120))"


def python(code):
    return [sys.executable, "-c", f"import ctypes, os, time; {code}{WAIT}"]


def assert_runs_to_its_end(user, engine):
    (user.dir / "go").touch()
    status = user.wait()
    assert (status["state"], status["engine"], user.stdout()) == ("completed", engine, "ready\n")
    assert len(user.events("started")) == 1


@pytest.mark.parametrize("name", ["auto", pytest.param("dmtcp", marks=pytest.mark.needs("dmtcp"))])
def test_io_uring_is_named_before_any_save_and_the_job_is_not_moved(user, name):
    user.submit(
        python(f"{IO_URING}; ring > 0 or exit(77)"), engine=name, checkpoint={"every": "1h"}
    )
    user.until(lambda: user.events("notice") or user.events("ended"), "a warning")
    status = user.status()
    if status["exit_code"] == 77:
        pytest.skip("this kernel has no io_uring")
    for message in (*status["warnings"], user("checkpoint", "job", status=70).stderr):
        message = " ".join(message.split())
        assert "`python" in message and "has io_uring open as descriptor 3" in message
        assert "Switch io_uring off" in message
    assert_runs_to_its_end(user, "criu" if name == "auto" else name)


def test_libuv_is_told_that_there_is_no_io_uring(user, engine):
    code = "import ctypes; print(ctypes.CDLL(None).syscall(425, 4, bytes(120)))"
    user("run", user.write_job([sys.executable, "-c", code], engine=engine))
    assert user.stdout() == "-1\n"


def test_a_container_of_the_jobs_own_is_named(user):
    user.submit(["unshare", "-Ucm", *python("pass")])
    user.wait_for_output("ready")
    assert "in a container" in " ".join(user("checkpoint", "job", status=70).stderr.split())
    assert_runs_to_its_end(user, "criu")


@pytest.mark.needs("dmtcp")
def test_dmtcp_refuses_a_system_v_queue(user):
    user.submit(python("ctypes.CDLL(None).msgget(0, 0o600)"), engine="dmtcp")
    user.wait_for_output("ready")
    message = " ".join(user("checkpoint", "job", status=70).stderr.split())
    assert "System V message queue, which dmtcp cannot save. Use criu" in message
    assert_runs_to_its_end(user, "dmtcp")


@pytest.mark.needs("dmtcp", "mpi")
def test_auto_does_not_move_an_mpi_program_to_dmtcp(user):
    user.submit(python(f"ctypes.CDLL('libmpich.so.12'); {UNSAVABLE}"))
    user.wait_for_output("ready")
    assert "deleted" in user("checkpoint", "job", status=70).stderr
    assert_runs_to_its_end(user, "criu")


def test_a_save_that_hangs_ends_with_the_allocation(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(processes, "_GRACE_S", 1.0)
    policy = CheckpointPolicy(scratch=str(tmp_path))
    spec = JobSpec("job", ("sleep", "600"), str(tmp_path), engine="criu", checkpoint=policy)
    engine = selection.choose(spec, environment.prepare(spec)).engine
    hanging = tmp_path / "criu"
    hanging.write_text("#!/bin/sh\nexec sleep 600\n")
    hanging.chmod(0o700)
    engine = replace(engine, installation=Installation(str(hanging), "4.2"))
    with set_up(JobDirectory.create(tmp_path / "job", spec), engine) as (job, checkpointer):
        checkpointer.start()
        job.deadline = time.monotonic() + 1
        with pytest.raises(EngineError, match=r"hung for [012] s|time ran out"):
            checkpointer.save(1)
        assert job.poll() is None
