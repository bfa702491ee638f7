"""Saves and rebuilds POSIX message queues, whether they are open or only have a name."""

import ctypes
import os
import stat
from collections.abc import Mapping
from contextlib import ExitStack

from msgspec import Struct

from ckptorch.sdk import EngineError, Stage

_Attributes = ctypes.c_long * 8


class Queue(Struct):
    name: str | None
    """None once it is unlinked."""
    mode: int
    capacity: int
    message_size: int
    messages: list[tuple[int, bytes]]
    """Each with its priority."""
    opened_as: list[int]
    """The keys of the open files that lead to it."""


def is_queue(stage: Stage, descriptor: int) -> bool:
    directory = stage.container.message_queues
    return directory is not None and os.fstat(descriptor).st_dev == directory.stat().st_dev


def save(stage: Stage, opened: Mapping[int, int]) -> list[Queue]:
    directory, found = stage.container.message_queues, dict[int, Queue]()
    for path in directory.iterdir() if directory else ():
        found[path.stat().st_ino] = _read(str(path), path.name)
    for key, descriptor in opened.items():
        if (inode := os.fstat(descriptor).st_ino) not in found:
            found[inode] = _read(f"/proc/self/fd/{descriptor}", None)
        found[inode].opened_as.append(key)
    return list(found.values())


def restore(
    stage: Stage, saved: list[Queue], flags: Mapping[int, int], resources: ExitStack
) -> dict[int, int]:
    made = {}
    for queue in saved:
        if not (directory := stage.container.message_queues):
            raise EngineError("the job has message queues, and this node allows no IPC namespace")
        path = directory / (queue.name or ".ckptorch-unlinked")
        stage.container.make_message_queue(path.name, queue.capacity, queue.message_size)
        with path.open("r+b", buffering=0) as file:
            _send_all(file.fileno(), queue.messages)
        for key in queue.opened_as:
            made[key] = os.open(path, flags[key] & os.O_ACCMODE)
            resources.callback(os.close, made[key])
        path.chmod(queue.mode) if queue.name else path.unlink()
    return made


def _read(path: str, name: str | None) -> Queue:
    """There is no way to look at a message but to take it, so they are all put back."""
    library, attributes, priority = ctypes.CDLL("librt.so.1"), _Attributes(), ctypes.c_uint()
    with open(path, "r+b", buffering=0) as file:
        if int(file.read().rpartition(b"NOTIFY_PID:")[2]):
            raise EngineError(
                f"the job waits with mq_notify for the queue /{name or ''}, which cannot be saved. "
                "Wait with mq_receive or poll instead"
            )
        queue, messages = file.fileno(), []
        library.mq_getattr(queue, attributes)
        _, capacity, size, count = attributes[:4]
        buffer = ctypes.create_string_buffer(size)
        for _ in range(count):
            length = library.mq_receive(
                queue, buffer, ctypes.c_size_t(size), ctypes.byref(priority)
            )
            messages.append((priority.value, buffer.raw[:length]))
        _send_all(queue, messages)
        return Queue(name, stat.S_IMODE(os.fstat(queue).st_mode), capacity, size, messages, [])


def _send_all(queue: int, messages: list[tuple[int, bytes]]) -> None:
    library = ctypes.CDLL("librt.so.1", use_errno=True)
    for priority, text in messages:
        if library.mq_send(queue, text, ctypes.c_size_t(len(text)), priority):
            raise OSError(ctypes.get_errno(), f"mq_send: {os.strerror(ctypes.get_errno())}")
