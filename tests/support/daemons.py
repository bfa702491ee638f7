"""What the test clusters share: a directory, ports, and daemons that end with their owner."""

import os
import random
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from support.needs import find_program

_PATIENCE_S = 120


class Cluster:
    """A context manager. `env` holds the variables that point a scheduler's tools at it."""

    def __init__(self):
        self.env = {}
        self._daemons = {}
        self._commands = {}
        self._cleanup = ExitStack()

    def __enter__(self):
        with self._cleanup:
            # Not under TMPDIR: the path of a Unix socket must be short.
            self.dir = Path(tempfile.mkdtemp(prefix="cluster-", dir="/tmp"))
            self._cleanup.callback(shutil.rmtree, self.dir, ignore_errors=True)
            self._cleanup.callback(self._stop_daemons)
            self.dir.chmod(0o755)
            (self.dir / "log").mkdir()
            self._start()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def run(self, *argv, check=True, timeout=_PATIENCE_S, **options):
        """Run a command against this cluster; returns a `CompletedProcess` with text output."""
        result = subprocess.run(
            [str(word) for word in argv],
            env={**os.environ, **self.env},
            capture_output=True,
            text=True,
            timeout=timeout,
            **options,
        )
        assert not (check and result.returncode), f"{argv}: {result.returncode}: {result.stderr}"
        return result

    def wait_until(self, condition, what, timeout=_PATIENCE_S):
        """Poll until `condition()` is true. Fails with the daemons' logs, at once if one dies."""
        deadline = time.monotonic() + timeout
        while not condition():
            dead = [name for name, daemon in self._daemons.items() if daemon.poll() is not None]
            assert not dead, f"{', '.join(dead)} died before {what}\n{self.logs()}"
            assert time.monotonic() < deadline, f"timed out before {what}\n{self.logs()}"
            time.sleep(0.25)

    def logs(self):
        """The end of every daemon's log."""
        return "\n".join(
            f"{path.name}: {line}"
            for path in sorted((self.dir / "log").iterdir())
            if path.is_file()
            for line in path.read_text(errors="replace").splitlines()[-15:]
        )

    def stop_daemon(self, name):
        daemon = self._daemons.pop(name)
        daemon.terminate()
        try:
            daemon.wait(30)
        except subprocess.TimeoutExpired:
            daemon.kill()
            daemon.wait()

    def start_daemon(self, name):
        """Start again what `stop_daemon` stopped."""
        with open(self.dir / "log" / f"{name}.out", "ab") as log:
            self._daemons[name] = subprocess.Popen(
                self._commands[name],
                cwd=self.dir,
                env={**os.environ, **self.env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _start(self):
        raise NotImplementedError

    def _add_daemon(self, name, program, *arguments, prefix=()):
        ends_with_us = ("setpriv", "--pdeathsig=TERM")
        self._commands[name] = [*prefix, *ends_with_us, find_program(program), *arguments]
        self.start_daemon(name)

    def _stop_daemons(self):
        for name in reversed(self._commands):
            if name in self._daemons:
                self.stop_daemon(name)

    def _poll(self, *argv):
        """The output of a query, or None while the daemons do not answer."""
        with suppress(subprocess.TimeoutExpired):
            result = self.run(*argv, check=False, timeout=5)
            if result.returncode == 0:
                return result.stdout.strip()
        return None

    def _reserve_port(self):
        """A free port, below those that the kernel hands out, that no other cluster will pick."""
        while True:
            port = random.SystemRandom().randrange(15000, 32000)
            claim = self._cleanup.enter_context(socket.socket(socket.AF_UNIX))
            with suppress(OSError), socket.socket() as probe:
                claim.bind(f"\0ckptorch-test-port-{port}")
                probe.bind(("127.0.0.1", port))
                return port
