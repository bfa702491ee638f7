"""Namespaces, mounts, and the other system calls that Python 3.10 lacks."""

import ctypes
import fcntl
import os
import signal
import socket
import struct

CLONE_NEWTIME = 0x80
CLONE_NEWNS = 0x20000
CLONE_NEWUTS = 0x4000000
CLONE_NEWIPC = 0x8000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

MS_RDONLY = 0x1
MS_NOSUID = 0x2
MS_NODEV = 0x4
MS_NOEXEC = 0x8
MS_REMOUNT = 0x20
MS_BIND = 0x1000
MS_REC = 0x4000
MS_PRIVATE = 0x40000
MS_SLAVE = 0x80000

_libc = ctypes.CDLL(None, use_errno=True)


def _call(function: str, *arguments: int | bytes | None, about: str | None = None) -> int:
    widened = (ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)
    result: int = getattr(_libc, function)(*widened)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{function}: {os.strerror(code)}", about)
    return result


def write_setting(path: str, value: str) -> None:
    with open(path, "w") as file:
        file.write(value)


def unshare(flags: int) -> None:
    _call("unshare", flags)


def enter_namespaces(flags: int, within: int | None = None) -> None:
    """Enter a new mount namespace and those in `flags`, as the same user.

    They are made inside the user and mount namespaces of the process `within`, if there is one.
    """
    uid, gid = os.geteuid(), os.getegid()
    if within:
        ctypes.CDLL("librt.so.1")  # For `make_message_queue`, while the host's is in sight.
        with open(f"/proc/{within}/ns/user") as user, open(f"/proc/{within}/ns/mnt") as mounts:
            _call("setns", user.fileno(), CLONE_NEWUSER)
            _call("setns", mounts.fileno(), CLONE_NEWNS)
    needs_user = uid and not within
    unshare(flags | CLONE_NEWNS | (CLONE_NEWUSER if needs_user else 0))
    if needs_user:
        write_setting("/proc/self/setgroups", "deny")
        write_setting("/proc/self/uid_map", f"{uid} {uid} 1")
        write_setting("/proc/self/gid_map", f"{gid} {gid} 1")
    # Our mounts stay in this namespace, but those of the host's automounter still appear in it.
    mount("none", "/", flags=MS_REC | MS_SLAVE)


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    paths = os.fsencode(source), os.fsencode(target)
    _call("mount", *paths, kind.encode(), flags, os.fsencode(options), about=target)


def set_read_only(path: str, read_only: bool) -> None:
    """Change the mount at `path` and all below it. Needs Linux 5.12."""
    sys_mount_setattr, at_fdcwd, at_recursive = 442, -100, 0x8000
    change = struct.pack("4Q", read_only, not read_only, 0, 0)
    arguments = at_fdcwd, os.fsencode(path), at_recursive, change, len(change)
    _call("syscall", sys_mount_setattr, *arguments, about=path)


def remount_read_only(path: str) -> None:
    """Change only the mount at `path`. A user has to repeat the restrictions that it has."""
    kept = os.statvfs(path).f_flag & (MS_NOSUID | MS_NODEV | MS_NOEXEC)
    mount("none", path, flags=MS_REMOUNT | MS_BIND | MS_RDONLY | kept)


def bring_up_loopback() -> None:
    siocsifflags, iff_up = 0x8914, 0x1
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, siocsifflags, struct.pack("16sH22x", b"lo", iff_up))


def reset_connection(connection: socket.socket) -> None:
    """Reset it, and wake whoever waits on it. That is to connect to the family AF_UNSPEC."""
    _libc.connect(connection.fileno(), bytes(16), 16)


def die_with_parent() -> None:
    pr_set_pdeathsig = 1
    _call("prctl", pr_set_pdeathsig, signal.SIGKILL.value)


def adopt_orphans() -> None:
    pr_set_child_subreaper = 36
    _call("prctl", pr_set_child_subreaper, 1)


def disable_address_randomisation() -> None:
    query, addr_no_randomize = 0xFFFFFFFF, 0x40000
    _call("personality", _call("personality", query) | addr_no_randomize)


def pass_on_capabilities() -> None:
    """Let the next program keep this process's capabilities, except CAP_SETUID.

    Given that one, CRIU tries to set supplementary groups, which a user namespace forbids.
    """
    version_3, cap_setuid, pr_cap_ambient, raise_ambient = 0x20080522, 7, 47, 2
    with open("/proc/sys/kernel/cap_last_cap") as file:
        count = int(file.read()) + 1
    high, low = divmod((1 << count) - 1, 1 << 32)
    sets = struct.pack("6I", low, low, low & ~(1 << cap_setuid), high, high, high)
    _call("capset", struct.pack("2I", version_3, 0), sets)
    for capability in set(range(count)) - {cap_setuid}:
        _call("prctl", pr_cap_ambient, raise_ambient, capability, 0, 0)


def watch_for_new_entries(directory: str) -> int:
    """An inotify descriptor that becomes readable when this host adds to `directory`."""
    in_create = 0x100
    descriptor = _call("inotify_init1", os.O_CLOEXEC)
    try:
        _call("inotify_add_watch", descriptor, os.fsencode(directory), in_create)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def fd_path(path: str) -> str:
    """A name for `path` that still leads there after something is mounted over it."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def bind(source: str, target: str) -> None:
    mount(source, target, flags=MS_BIND | MS_REC)


def mount_private_proc_and_shm() -> None:
    mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC)
    mount("tmpfs", "/dev/shm", "tmpfs", MS_NOSUID | MS_NODEV)


def open_message_queues() -> int:
    """A directory of this IPC namespace's POSIX message queues, which is mounted nowhere."""
    mnt_detach = 2
    mount("mqueue", "/dev/shm", "mqueue")
    descriptor = os.open("/dev/shm", os.O_RDONLY)
    _call("umount2", b"/dev/shm", mnt_detach)
    return descriptor


def make_message_queue(name: str, capacity: int, message_size: int) -> None:
    attributes = struct.pack("8l", 0, capacity, message_size, 0, 0, 0, 0, 0)
    flags, library = os.O_RDWR | os.O_CREAT | os.O_EXCL, ctypes.CDLL("librt.so.1", use_errno=True)
    if (descriptor := library.mq_open(os.fsencode(f"/{name}"), flags, 0o600, attributes)) < 0:
        raise OSError(ctypes.get_errno(), f"mq_open: {os.strerror(ctypes.get_errno())}", name)
    os.close(descriptor)


def make_mount_point(path: str) -> None:
    """Make the directory `path` appear, even where this user may not create it."""
    try:
        os.makedirs(path, exist_ok=True)
    except OSError:
        parent = os.path.dirname(path)
        while not os.path.isdir(parent):
            parent = os.path.dirname(parent)
        if parent == "/":
            raise
        _replace_with_copy_in_memory(parent)
        os.makedirs(path)
        # Read-only, or a file that the job put here would vanish unnoticed.
        mount("none", parent, flags=MS_REMOUNT | MS_BIND | MS_RDONLY)


def show_files(files: "dict[str, str]") -> None:
    """Bind each file at the path that is its key, without a change to the real folders."""
    replaced: list[str] = []
    for target, source in sorted(files.items()):
        if not os.path.isfile(target) or os.path.islink(target):
            folder = os.path.dirname(target)
            while not os.path.isdir(folder):
                folder = os.path.dirname(folder)
            if os.stat(folder).st_dev not in [os.stat(each).st_dev for each in replaced]:
                _replace_with_copy_in_memory(folder)
                replaced.append(folder)
            os.makedirs(os.path.dirname(target), exist_ok=True)
            if os.path.islink(target):
                os.unlink(target)
            os.mknod(target)
        bind(source, target)
    for folder in replaced:
        mount("none", folder, flags=MS_REMOUNT | MS_BIND | MS_RDONLY)


def _replace_with_copy_in_memory(directory: str) -> None:
    entries = list(os.scandir(fd_path(directory)))
    mount("tmpfs", directory, "tmpfs", options="mode=755")
    for entry in entries:
        target = os.path.join(directory, entry.name)
        if entry.is_symlink():
            os.symlink(os.readlink(entry.path), target)
            continue
        if entry.is_dir():
            os.mkdir(target)
        else:
            os.mknod(target)
        bind(entry.path, target)
