"""Keeps the job's directory on the submit host in step with its copy on the node."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path, PurePath
from typing import BinaryIO

from blake3 import blake3

from ckptorch.base.durable import open_private
from ckptorch.record import events as e
from ckptorch.record.jobdir import LOG
from ckptorch.record.journal import Journal
from ckptorch_htcondor.chirp import BLOCK, Chirp
from ckptorch_htcondor.transfer.order import Order

_JOURNAL, _LEDGER, _ORIGINALS = "journal.log", "files.log", "originals.bin"
_OUTPUT = ("stdout", "stderr")
_STORED = (".pack", ".suspect", ".manifest")  # In the order in which they may appear.


def blocks_of(file: BinaryIO, end: int) -> Iterator[bytes]:
    while block := file.read(min(BLOCK, max(end - file.tell(), 0))):
        yield block


class _GrowingFile:
    """Only its new end is sent, for as long as the rest is known to be there."""

    def __init__(self, chirp: Chirp, local: Path, remote: PurePath) -> None:
        self._chirp, self._local, self._remote = chirp, local, remote
        self._sent: int | None = None
        self._digest = blake3()

    def size(self) -> int:
        return self._local.stat().st_size if self._local.exists() else 0

    def pull(self) -> None:
        self._digest = blake3()
        with open(self._local, "wb", opener=open_private) as file:
            file.writelines(self._noting(self._chirp.read(self._remote)))
            self._sent = file.tell()

    def push(self, end: int | None = None, *, distrust: bool = False, sync: bool = True) -> None:
        """`distrust` says that what was sent may have been rewritten since."""
        if not self._local.exists():
            return
        end = self.size() if end is None else end
        with self._local.open("rb") as file:
            sent, self._sent = self._sent, None  # Unknown, if the line drops.
            if sent is None or sent > end or (distrust and self._has_changed(file, sent)):
                file.seek(0)
                self._digest = blake3()
                self._chirp.replace(self._remote, self._noting(blocks_of(file, end)))
            elif file.seek(sent) < end:
                self._chirp.write(self._remote, self._noting(blocks_of(file, end)), "wa", sync=sync)
            self._sent = file.tell()

    def _has_changed(self, file: BinaryIO, end: int) -> bool:
        digest = blake3()
        for block in blocks_of(file, end):
            digest.update(block)
        return digest.digest() != self._digest.digest()

    def _noting(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        for block in blocks:
            self._digest.update(block)
            yield block


class Mirror:
    """The journal is sent last, so it never tells of a checkpoint that has not arrived."""

    def __init__(self, chirp: Chirp, order: Order, directory: Path) -> None:
        self.journal = Journal(directory)
        self._chirp = chirp
        self._local, self._remote = directory, PurePath(order.directory)
        self._store, self._remote_store = directory / "checkpoints", PurePath(order.checkpoints)
        self._stored: set[str] = set()
        self._files = {
            name: _GrowingFile(chirp, directory / name, self._remote / name)
            for name in (_JOURNAL, _LEDGER, _ORIGINALS, LOG, "view.json", *_OUTPUT)
        }
        self._requests: set[str] = set()
        self._pulse: bytes | None = None
        self._has_run = self._rolled_back = False

    def pull_journal(self) -> Journal:
        self._files[_JOURNAL].pull()
        self.journal = Journal(self._local)
        self.journal.catch_up()
        return self.journal

    def pull(self) -> None:
        """All but the journal, and the job's output, which its checkpoints hold."""
        for name in {_LEDGER, _ORIGINALS, LOG, "view.json"} & {*self._chirp.names(self._remote)}:
            self._files[name].pull()
        self._download(self._remote / "job.json", self._local)
        for directory in (self._store, self._local / "requests"):
            directory.mkdir(mode=0o700)
        self._stored = _stored_among(self._chirp.names(self._remote_store))
        for name in self._stored:
            self._download(self._remote_store / name, self._store)

    def pull_requests(self) -> None:
        for name in set(self._chirp.names(self._remote / "requests")) - self._requests:
            (self._local / "requests" / name).touch()
            self._requests.add(name)

    def push(self, *, last: bool = False) -> None:
        """Until the `last`, the end of the job is not told: its outputs have to arrive first."""
        told = self._files[_JOURNAL].size()
        if any(isinstance(event, e.Started | e.Restored) for event in self.journal.catch_up()):
            self._has_run = self._rolled_back = True
        if self.journal.state.phase != "running" and not last:
            return
        stored = self._list_store()
        with ExitStack() as stack:
            # Opened at once, because the job prunes its store while a long upload lasts.
            new = {
                name: stack.enter_context((self._store / name).open("rb"))
                for name in sorted(stored - self._stored, key=_rank)
            }
            if new or last:
                self._push_ledger()
            for name, file in new.items():
                size = os.fstat(file.fileno()).st_size
                self._chirp.replace(self._remote_store / name, blocks_of(file, size))
                self._stored.add(name)
        for name in _OUTPUT if self._has_run else ():
            self._files[name].push(distrust=last or self._rolled_back, sync=last)
        self._rolled_back = False
        self._files[LOG].push(sync=False)
        self._push_pulse()
        self._files[_JOURNAL].push(told)
        for name in sorted(self._stored - stored, key=_rank, reverse=True):
            with suppress(FileNotFoundError):
                self._chirp.call("unlink", self._remote_store / name)
            self._stored.remove(name)

    def _push_ledger(self) -> None:
        listed = self._files[_LEDGER].size()
        self._files["view.json"].push()
        self._files[_ORIGINALS].push()
        self._files[_LEDGER].push(listed)

    def _push_pulse(self) -> None:
        with suppress(FileNotFoundError):
            pulse = (self._local / "pulse.json").read_bytes()
            if pulse != self._pulse:
                self._chirp.replace(self._remote / "pulse.json", [pulse], sync=False)
                self._pulse = pulse

    def _list_store(self) -> set[str]:
        """One listing could miss both a pack that is being retired and its successor."""
        before = None
        while (names := _stored_among(os.listdir(self._store))) != before:
            before = names
        return names

    def _download(self, remote: PurePath, directory: Path) -> None:
        with open(directory / remote.name, "wb", opener=open_private) as file:
            file.writelines(self._chirp.read(remote))


def _stored_among(names: list[str]) -> set[str]:
    return {name for name in names if name.endswith(_STORED)}


def _rank(name: str) -> tuple[int, str]:
    return _STORED.index(PurePath(name).suffix), name
