"""Fixtures that drive the real `ckptorch` command, as a user would."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

PROGRAMS = Path(__file__).parents[1] / "programs"
EXAMPLES = Path(__file__).parents[2] / "examples"
CKPTORCH = str(Path(sys.executable).with_name("ckptorch"))
PATIENCE_S = float(os.environ.get("CKPTORCH_TEST_PATIENCE_S", 240))

IMAGE_ENGINES = [pytest.param(name, marks=pytest.mark.needs(name)) for name in ("criu", "dmtcp")]


def program(name, *arguments):
    return [sys.executable, "-S", str(PROGRAMS / f"{name}.py"), *map(str, arguments)]


def wait_for(condition, what="a condition", timeout=PATIENCE_S):
    end = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > end:
            raise AssertionError(f"gave up waiting for {what}")
        time.sleep(0.03)
    return result


class User:
    """Somebody with a folder, and jobs of their own. Methods act on the job named `job`."""

    def __init__(self, root):
        self.root = root
        self.dir = root / "work"
        self.dir.mkdir()
        self.env = {
            **os.environ,
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "XDG_STATE_HOME": str(root / "state"),
            "XDG_CONFIG_HOME": str(root / "config"),
            "CKPTORCH_TEST_USER": str(root),
        }
        self.env.pop("CKPTORCH_HOME", None)
        self.prefix = []

    def __call__(self, *arguments, status=0, **options):
        """Run `ckptorch`, and check its exit status unless `status` is None."""
        options = {"cwd": self.dir, "env": self.env, "stdin": subprocess.DEVNULL, **options}
        argv = [*self.prefix, CKPTORCH, *map(str, arguments)]
        done = subprocess.run(argv, capture_output=True, text=True, timeout=560, **options)
        assert "Traceback" not in done.stderr, done.stderr
        assert status is None or done.returncode == status, f"{done.stderr}\n{self.log()}"
        return done

    def start(self, *arguments, **options):
        argv = [*self.prefix, CKPTORCH, *map(str, arguments)]
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **options}
        return subprocess.Popen(
            argv, cwd=self.dir, env=self.env, stdin=subprocess.DEVNULL, **options
        )

    def write_job(self, command, name="job", **keys):
        keys = {"command": command, "scheduler": "local", **keys}
        keys["checkpoint"] = {"rehearse": "never", **keys.get("checkpoint", {})}
        (self.dir / f"{name}.yaml").write_text(json.dumps(keys, default=str, ensure_ascii=False))
        return f"{name}.yaml"

    def submit(self, command, name="job", **keys):
        self("submit", self.write_job(command, name, **keys))

    def allow(self, steps):
        """Let programs that use tests/programs/gate.py take this many steps."""
        (self.root / "gate").write_text(str(steps))
        (self.root / "gate").replace(self.dir / "gate")

    def lose_namespaces(self):
        """From now on, commands run as at a site that has switched user namespaces off."""
        drop = "exec setpriv --inh-caps=-all --ambient-caps=-all"
        script = f'echo 0 > /proc/sys/user/max_user_namespaces && {drop} "$@"'
        self.prefix = ["unshare", "-Uc", "--keep-caps", "sh", "-c", script, "sh"]

    def copy_example(self, name):
        shutil.copytree(EXAMPLES / name, self.dir, dirs_exist_ok=True)

    def job_dir(self, name="job"):
        return self.dir / ".ckptorch" / name

    def status(self, name="job"):
        return json.loads(self("status", name, "--json").stdout)

    def checkpoints(self, name="job"):
        return json.loads(self("checkpoints", name, "--json").stdout)

    def stdout(self, name="job"):
        path = self.job_dir(name) / "stdout"
        return path.read_text() if path.exists() else ""

    def log(self):
        names = ("ckptorch.log", "stderr", "workers/part-*/ckptorch.log")
        logs = [path for name in names for path in self.dir.glob(f".ckptorch/*/{name}")]
        return "\n".join(path.read_text(errors="replace")[-3000:] for path in logs)

    def events(self, kind, name="job"):
        """The journal's events of one kind. Far cheaper to poll than `status`."""
        found = []
        with suppress(FileNotFoundError):
            for line in (self.job_dir(name) / "journal.log").read_bytes().splitlines():
                with suppress(ValueError):
                    found.append(json.loads(line[9:]))
        return [event for event in found if event["event"] == kind]

    def until(self, condition, what):
        try:
            return wait_for(condition, what)
        except AssertionError as error:
            pytest.fail(f"{error}\n{self.log()}")

    def wait_for_events(self, kind, count=1, name="job"):
        self.until(lambda: len(self.events(kind, name)) >= count, f"{count} x {kind}")

    def wait_for_output(self, text, name="job"):
        self.until(lambda: text in self.stdout(name), f"{text!r} in the output")

    def wait(self, name="job"):
        """The job's status, once it is neither queued nor running."""
        patience_ends = time.monotonic() + 2 * PATIENCE_S
        while (status := self.status(name))["state"] in ("queued", "running"):
            assert time.monotonic() < patience_ends, f"gave up waiting for the end\n{self.log()}"
            seen, end = len(self.events("ended", name)), time.monotonic() + 3
            while len(self.events("ended", name)) == seen and time.monotonic() < end:
                time.sleep(0.05)
        return status

    def wait_for_exit_of_processes(self):
        wait_for(lambda: not self.processes(), "the job's processes to end")

    def cycle(self, name="job"):
        """Save and stop the job, then restore it."""
        restores = len(self.events("restored", name))
        self("pause", name)
        self("resume", name)
        self.wait_for_events("restored", restores + 1, name)

    def processes(self):
        """Every process that this user's commands started, known by a variable they inherit."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("CKPTORCH_TEST_USER") == str(self.root):
                    found += [process, *process.children(recursive=True)]
        return list(dict.fromkeys(found))

    def lose_node(self):
        """Stop everything at one instant, then kill it."""
        while victims := self.processes():
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for process in victims:
                    with suppress(psutil.Error):
                        process.send_signal(number)
            time.sleep(0.02)

    def scratch(self, name="job"):
        job = json.loads((self.job_dir(name) / "job.json").read_text())
        return Path(job["spec"]["checkpoint"]["scratch"], f"ckptorch-{job['id']}")


@pytest.fixture
def user(tmp_path):
    user = User(tmp_path)
    yield user
    user.lose_node()
    for job in user.dir.glob(".ckptorch/*/job.json"):
        with suppress(ValueError, KeyError):
            shutil.rmtree(user.scratch(job.parent.name), ignore_errors=True)


@pytest.fixture(params=IMAGE_ENGINES)
def engine(request):
    return request.param
