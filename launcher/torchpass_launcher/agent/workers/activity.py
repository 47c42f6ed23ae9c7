"""Tells from outside whether a process and its descendants are doing anything."""

import os
import re
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

_BUSY_SHARE = 0.05
"""Of one core. Threads that wait for the GIL wake 200 times a second, and stay well below this."""

# From <linux/sock_diag.h> and <linux/inet_diag.h>.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP = 4, 20, 0x301
_INET_DIAG_INFO, _ESTABLISHED = 2, 1
_REQUEST = struct.Struct("=IHHII BBBxI48x")
_SOCKET = struct.Struct("=16x 4x2s2s44x16xI")
"""The two ports and the inode."""
_TCP_INFO = struct.Struct("=44xI4xI64xQQ")
"""Milliseconds since data was sent and received, and the bytes acknowledged and received."""

_WAKEUPS = re.compile(rb"^voluntary_ctxt_switches:\s*(\d+)", re.MULTILINE)

_SLEEP = {"x86_64": 230, "aarch64": 115, "ppc64le": 248}.get(os.uname().machine)
"""The number of clock_nanosleep, which `time.sleep` calls with a monotonic deadline since Python 3.11."""
_MONOTONIC_DEADLINE = ["0x1", "0x1"]
_TIMESPEC = struct.Struct("=qq")


@dataclass
class Activity:
    """The counters of a tree of processes at one moment."""

    cpu_seconds: float = 0.0
    moved: dict[object, tuple[int, int]] = field(default_factory=dict)
    """The bytes that each process and each connection has written and read."""
    is_in_kernel: bool = False
    """Whether a thread waits for a disk, as in a long fsync."""
    awaits_reply: bool = False
    """Whether it has had the last word on an open connection."""
    wakes_at: set[float] = field(default_factory=set)
    """The monotonic times until which threads sleep."""
    wakeups: dict[int, int] = field(default_factory=dict)
    """How often each thread has gone back to waiting."""
    awaiting_child: set[int] = field(default_factory=set)
    """The threads that wait for a child process to end."""

    def woken_since(self, earlier: "Activity") -> set[int]:
        return {thread for thread, count in self.wakeups.items() if count != earlier.wakeups.get(thread)}

    def shows_work_since(self, earlier: "Activity", seconds: float) -> bool:
        is_computing = self.cpu_seconds - earlier.cpu_seconds > _BUSY_SHARE * seconds
        return is_computing or self.is_in_kernel or self.moved != earlier.moved


def measure(pid: int, store_port: int) -> Activity | None:
    """None if it cannot be seen. torch polls the store by itself, so that connection is left out."""
    activity, sockets = Activity(), set()
    try:
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            if process.status() == psutil.STATUS_ZOMBIE:
                continue
            counters, folder = process.io_counters(), Path(f"/proc/{process.pid}")
            activity.cpu_seconds += sum(process.cpu_times()[:4])
            activity.moved[process.pid] = (counters.write_chars, counters.read_bytes)
            stats = (each.read_bytes() for each in folder.glob("task/*/stat"))
            activity.is_in_kernel |= any(stat.rpartition(b") ")[2].startswith(b"D") for stat in stats)
            activity.wakes_at.update(_sleeps(folder))
            _note_threads(activity, folder)
            for link in (folder / "fd").iterdir():
                with suppress(FileNotFoundError):
                    sockets.add(os.readlink(link))
        for name, ports, (since_sent, since_received, sent, received) in _connections():
            if name in sockets and store_port not in ports:
                activity.moved[name] = (sent, received)
                activity.awaits_reply |= since_sent < since_received
    except (OSError, psutil.Error, struct.error):
        return None
    return activity


def _note_threads(activity: Activity, process: Path) -> None:
    for task in (process / "task").iterdir():
        with suppress(OSError):  # It may have ended.
            if found := _WAKEUPS.search((task / "status").read_bytes()):
                activity.wakeups[int(task.name)] = int(found[1])
            if (task / "wchan").read_bytes().startswith(b"do_wait"):
                activity.awaiting_child.add(int(task.name))


def _sleeps(process: Path) -> Iterator[float]:
    for file in process.glob("task/*/syscall"):
        with suppress(OSError):  # A site may forbid this look.
            call = file.read_text().split()
            if call[:3] == [str(_SLEEP), *_MONOTONIC_DEADLINE]:
                with open(process / "mem", "rb", buffering=0) as memory:
                    deadline = os.pread(memory.fileno(), _TIMESPEC.size, int(call[3], 16))
                seconds, nanoseconds = _TIMESPEC.unpack(deadline)
                yield seconds + nanoseconds / 1e9


def _connections() -> Iterator[tuple[str, list[int], tuple[int, ...]]]:
    """Asks the kernel, as `ss` does. A process's own counters leave out what it passes to `send`."""
    for family in (socket.AF_INET, socket.AF_INET6):
        for message in _dump(family):
            *ports, inode = _SOCKET.unpack_from(message)
            offset = _SOCKET.size
            while offset < len(message):
                length, kind = struct.unpack_from("=HH", message, offset)
                if kind == _INET_DIAG_INFO:
                    numbers = [int.from_bytes(port, "big") for port in ports]
                    yield f"socket:[{inode}]", numbers, _TCP_INFO.unpack_from(message, offset + 4)
                offset += _aligned(length)


def _dump(family: int) -> Iterator[bytes]:
    header = (_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _DUMP, 0, 0)
    wanted = (family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), 1 << _ESTABLISHED)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(_REQUEST.pack(*header, *wanted))
        while data := kernel.recv(1 << 16):
            while data:
                length, kind = struct.unpack_from("=IH", data)
                if kind != _SOCK_DIAG_BY_FAMILY:
                    # The end carries an error number. Without IPv6 there are no such connections to miss.
                    if (error := -struct.unpack_from("=i", data, 16)[0]) and family == socket.AF_INET:
                        raise OSError(error, os.strerror(error))
                    return
                yield data[:length]
                data = data[_aligned(length) :]


def _aligned(length: int) -> int:
    return (length + 3) & ~3
