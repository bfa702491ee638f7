"""Programs give the same result however often they are saved and restored."""

import subprocess
import sys
import textwrap

import pytest

from support.jobs import program


@pytest.mark.parametrize("cycles", [3, pytest.param(50, marks=pytest.mark.slow)])
def test_growing_heap_survives_and_its_status_comes_through(user, engine, cycles):
    command = program("grower", cycles + 1)
    user.allow(cycles + 1)
    expected = subprocess.run(command, cwd=user.dir, capture_output=True, text=True)
    user.allow(0)
    user.submit(command, engine=engine)
    for step in range(cycles):
        user.allow(step + 1)
        user.wait_for_output(expected.stdout.splitlines()[step])
        user.cycle()
    user.allow(cycles + 1)
    status = user.wait()
    assert (status["exit_code"], status["restores"]) == (7, cycles)
    assert user("logs", "job").stdout == expected.stdout
    assert not user.events("setback")


def python(code):
    return [sys.executable, "-c", textwrap.dedent(code)]


PAUSE = "print('ready', flush=True)\nwhile not os.path.exists('{go}'): time.sleep(0.02)\n"


def across_restores(user, engine, before, after):
    """The output of `after`, which runs in the same process as `before`, two restores later."""
    script = user.dir / "script.py"
    pause = PAUSE.format(go=user.dir / "go")
    body = textwrap.dedent(before) + "\n" + pause + textwrap.dedent(after)
    script.write_text(
        "import os, time\nif __name__ == '__main__':\n" + textwrap.indent(body, "    ")
    )
    user.submit([sys.executable, script], engine=engine, limits={"retries": 0})
    user.wait_for_output("ready")
    user.cycle()
    user.cycle()
    (user.dir / "go").touch()
    assert user.wait()["state"] == "completed", user.log()
    return user.stdout().removeprefix("ready\n").strip()


def test_child_that_ended_before_the_checkpoint_keeps_its_status(user, engine):
    before = """
        children = [os.posix_spawn("/bin/sh", ["sh", "-c", f"exit {n}"], os.environ) for n in "34"]
        for child in children:
            os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    """
    after = """
        print(os.waitid(os.P_PID, children[0], os.WEXITED).si_status, os.wait()[1] >> 8)
    """
    assert across_restores(user, engine, before, after) == "3 4"


def test_directory_umask_and_limits_are_kept(user, engine):
    before = """
        import resource
        os.mkdir("inner"); os.chdir("inner"); os.umask(0o27)
        resource.setrlimit(resource.RLIMIT_NOFILE, (1000, 1000))
    """
    after = "print(os.getcwd(), oct(os.umask(0)), resource.getrlimit(resource.RLIMIT_NOFILE))"
    assert across_restores(user, engine, before, after) == f"{user.dir}/inner 0o27 (1000, 1000)"


def test_duplicated_descriptors_and_nameless_files_are_kept(user, engine):
    before = """
        import tempfile
        copy = os.dup(1)
        nameless = tempfile.TemporaryFile(buffering=0)
        nameless.write(b"kept")
    """
    after = "nameless.seek(0); os.write(copy, nameless.read())"
    assert across_restores(user, engine, before, after) == "kept"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_process_pools_work(user, engine, method):
    before = f"""
        import multiprocessing
        pool = multiprocessing.get_context("{method}").Pool(2)
        first = pool.map(abs, range(-50, 0))
    """
    after = "print(sum(first + pool.map(abs, range(-50, 0)))); pool.close(); pool.join()"
    assert across_restores(user, engine, before, after) == "2550"


@pytest.mark.needs("xgboost")  # For numpy.
def test_fork_after_threaded_blas(user, engine):
    fork = "\n        os.waitpid(os.fork() or os._exit(0), 0)\n"
    before = "\n        import numpy; a = numpy.ones((400, 400)); a = a @ a" + fork
    after = fork + "        print((a @ a)[0, 0])"
    assert across_restores(user, engine, before, after) == "64000000.0"


@pytest.mark.needs("criu")
def test_a_threads_poll_is_not_interrupted(user):
    before = """
        import ctypes, struct, threading
        reader, writer = os.pipe()
        poll, watched = ctypes.CDLL(None).poll, struct.pack("ihh", reader, 1, 0)
        thread = threading.Thread(target=lambda: print(poll(watched, 1, 600000)))
        thread.start()
    """
    assert across_restores(user, "criu", before, "os.write(writer, b'x'); thread.join()") == "1"


def test_monotonic_clock_never_goes_back(user, engine):
    after = "print(time.monotonic() > before)"
    assert across_restores(user, engine, "before = time.monotonic()", after) == "True"


def test_shell_pipeline_with_short_lived_children(user, engine):
    loop = "i=0; while [ ! -e go ]; do i=$(expr $i + 1); echo $i; sleep 0.01; done"
    user.submit(f"({loop}) | while read n; do echo $n; done", engine=engine)
    user.wait_for_output("3\n")
    for _ in range(4):
        user.cycle()
    (user.dir / "go").touch()
    assert user.wait()["state"] == "completed"
    numbers = [int(line) for line in user.stdout().split()]
    assert numbers == list(range(1, len(numbers) + 1))


@pytest.mark.needs("dmtcp")
def test_checkpoints_keep_clear_of_forks_and_exits(user):
    loop = "until [ -e go ]; do /bin/true || echo harmed; done"
    user.submit(loop, engine="dmtcp", checkpoint={"every": "0.01s"})
    user.until(lambda: len(user.events("saved")) >= 25 or user.events("setback"), "25 saves")
    (user.dir / "go").touch()
    assert (user.wait()["state"], user.stdout(), user.events("setback")) == ("completed", "", [])


@pytest.mark.parametrize(("command", "status"), [("exit 75", 75), ("kill -TERM $$", 143)])
def test_the_commands_own_failure_is_final(user, engine, command, status):
    file = user.write_job(f"echo once; {command}", engine=engine)
    user("submit", file, "--wait", status=status)
    found = user.status()
    assert (found["state"], found["exit_code"], found["allocations"]) == ("failed", status, 1)
    assert user.stdout() == "once\n"
