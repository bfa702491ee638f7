"""Drives `criu dump` and `criu restore` inside a job's container."""

import os
import shlex
import shutil
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from ckptorch.sdk import (
    EngineError,
    ImageReader,
    ImageWriter,
    Stage,
    describe_status,
    log_tail,
    wait_until,
)
from ckptorch.sdk.engine_tools import SEMAPHORES_LIBRARY, FifoDrain, unix_server
from ckptorch_criu import shm, streamer
from ckptorch_criu.install import installed_criu
from ckptorch_criu.log import errors_in

_OPTIONS = (
    "--no-default-config",
    "--manage-cgroups=ignore",  # Or a restore moves the job into its previous allocation's cgroup.
    "--file-locks",
    "--ghost-limit=1G",
    "--skip-file-rwx-check",  # Or a chmod of an open file fails the restore.
)

# CRIU runs this at each step. At these two the job is complete but not running, and stays so until
# the supervisor writes to `go`.
_ACTION_SCRIPT = """#!/bin/sh
case $CRTOOLS_SCRIPT_ACTION in post-dump | pre-resume)
    exec 3<> {go}
    : > {frozen}
    read -r _ <&3
esac
"""

# A group's connections all lie in its own network. A lone worker's are dropped, and it reconnects.
_CONNECTIONS = {"group": ["--tcp-established"], "worker": ["--tcp-close"]}
_LIBRARIES = (SEMAPHORES_LIBRARY, shm.LIBRARY, Path(__file__).with_name("libpolls.so"))
_LAST_PID = "last-pid"
_COLLECT_EVERY_S = 0.25


class CriuSession:
    def __init__(self, stage: Stage) -> None:
        if not stage.container.has_namespaces:
            raise EngineError("user namespaces are switched off here")
        self._stage = stage
        self._container = stage.container
        self._log = stage.workspace / "criu.log"
        self._script = stage.workspace / "action"
        self._frozen = stage.workspace / "frozen"
        self._go = stage.workspace / "go"
        self._root = self._criu = 0
        self._collected = 0.0
        self._broken: str | None = None
        os.mkfifo(self._go, 0o600)
        paths = {"go": shlex.quote(str(self._go)), "frozen": shlex.quote(str(self._frozen))}
        self._script.write_text(_ACTION_SCRIPT.format(**paths))
        self._script.chmod(0o700)

    def start(self) -> None:
        libraries = [self._stage.provide(each) for each in _LIBRARIES]
        self._root = self._stage.launch(preload=libraries)

    def restore(self, image: ImageReader, timeout: float) -> None:
        pid_file = self._stage.workspace / "root.pid"
        last_pid = int(b"".join(image.stream(_LAST_PID)))
        with unix_server(self._stage.image / streamer.SOCKET, partial(streamer.serve, image)):
            # Detached, because in the foreground CRIU swallows the job's exit status.
            self._run("restore", "--stream", "--restore-detached", f"--pidfile={pid_file}")

            def is_complete() -> bool:
                frozen = self._is_frozen()
                image.check()  # CRIU takes the early end of some files for their real one.
                return frozen

            if not wait_until(is_complete, timeout):
                locks = self._locks_in_the_way()
                raise EngineError(f"criu restore hung for {timeout:.0f} s. {locks}")
        # Go on counting where the job was, clear of the low pids that the next restore needs.
        self._container.set_last_pid(last_pid)
        self.thaw()
        self._root = int(pid_file.read_text())

    def freeze(self, image: ImageWriter, timeout: float) -> None:
        directory = self._stage.image
        drain = FifoDrain(image)
        # Memory goes to pages-1.img, pages-2.img...: one per process, then one per shared area.
        # Any beyond these FIFOs are written as files.
        for number in range(1, min(len(self._container.processes()) + 8, 256)):
            fifo = directory / f"pages-{number}.img"
            os.mkfifo(fifo, 0o600)
            drain.watch(fifo, fifo.name)
        end = time.monotonic() + timeout
        try:
            self._run("dump", f"--tree={self._root}", "--leave-running", *self._network_lock())
            while not self._is_frozen():
                if time.monotonic() > end:
                    raise EngineError(f"criu dump hung for {timeout:.0f} s")
                drain.pump(0.002)
        except BaseException:
            self._container.kill_helper(self._criu)
            raise
        finally:
            # The pipes hold the job's own pages, not copies: read them all before it runs on.
            drain.finish()
        try:
            (directory / _LAST_PID).write_text(str(self._container.last_pid()))
            image.add_directory(directory)
        except BaseException:
            self.thaw()
            raise

    def thaw(self) -> None:
        self._frozen.unlink()
        (self._stage.workspace / "thawed").touch()  # For polls.c.
        with suppress(OSError):  # CRIU is dead, and its status says why.
            descriptor = os.open(self._go, os.O_WRONLY | os.O_NONBLOCK)
            os.write(descriptor, b"\n")
            os.close(descriptor)
        if not wait_until(lambda: self._container.poll(self._criu) is not None, 60):
            self._container.kill_helper(self._criu)
        if self._container.poll(self._criu) != 0:
            raise self._failure()

    def poll(self) -> int | None:
        if self._broken:
            raise EngineError(self._broken)
        if time.monotonic() - self._collected > _COLLECT_EVERY_S:
            shm.collect_hidden_files(self._container.root / "dev/shm")
            self._collected = time.monotonic()
        return self._stage.exit_status()

    def _network_lock(self) -> list[str]:
        """How CRIU holds a group's packets back during a dump.

        Its default runs iptables, which is rarely on a user's PATH. But a site's build may lack
        nftables, and `criu check` cannot tell without root.
        """
        stage = self._stage
        if not stage.spec.workers or stage.spec.workers.recovery != "group":
            return []
        is_sites = stage.installation.path != str(installed_criu())
        if is_sites and shutil.which("iptables", path=stage.env.get("PATH", "")):
            return []
        return ["--network-lock=nftables"]

    def _run(self, action: str, *options: str) -> None:
        self._action, workers = action, self._stage.spec.workers
        self._frozen.unlink(missing_ok=True)
        argv = [
            self._stage.installation.path,
            action,
            *options,
            *_OPTIONS,
            *(_CONNECTIONS[workers.recovery] if workers else []),
            *(["--unprivileged"] if os.geteuid() else []),
            "--images-dir=.",  # Short enough for the address of a socket in it.
            f"--work-dir={self._stage.workspace}",
            f"--action-script={self._script}",
        ]
        self._criu = self._container.spawn(
            argv,
            env=self._stage.env,
            log=self._log,
            cwd=str(self._stage.image),
            helper=True,
            privileged=True,
        )

    def _is_frozen(self) -> bool:
        if self._frozen.exists():
            return True
        if self._container.poll(self._criu) is not None:
            raise self._failure()
        return False

    def _failure(self) -> EngineError:
        details = errors_in(self._log.read_text(errors="replace")) or log_tail(self._log)
        status = self._container.poll(self._criu)
        outcome = "hung" if status is None else describe_status(status)
        if self._action == "dump" and status is not None and status < 0:
            # It runs its own code inside the job's processes, and had no chance to undo that.
            self._broken = f"criu dump {outcome}, which may have damaged the job"
        return EngineError(f"criu {self._action} {outcome}: {details}")

    def _locks_in_the_way(self) -> str:
        """A restore waits for ever on a file that somebody else has locked."""
        locks = Path(self._container.root, "proc/locks").read_text().splitlines()
        awaited = {line.split()[6].rpartition(":")[2] for line in locks if "->" in line}
        files = set()
        for process in self._container.processes(helpers=True):
            with suppress(OSError):
                for link in Path(f"/proc/{process.pid}/fd").iterdir():
                    if str(link.stat().st_ino) in awaited:
                        files.add(os.readlink(link))
        return f"Another process holds a lock on {', '.join(sorted(files))}." if files else ""
