"""Frees this process from gloo collectives whose peer will never answer.

Aborting a gloo group unblocks nothing, but shutting its sockets down does. Each backend has one listening
socket, and watches it and all of its connections through one epoll descriptor.
"""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_WATCHED = re.compile(r"^tfd:\s*(\d+)", re.MULTILINE)

_listeners: set[str] = set()


@contextmanager
def noting_backends() -> Iterator[None]:
    before = _listening()
    yield
    after = _listening()
    _listeners.intersection_update(after)
    _listeners.update(after - before)


def sever() -> None:
    targets = _descriptors()
    for number, target in targets.items():
        if target == "anon_inode:[eventpoll]":
            with suppress(OSError), open(f"/proc/self/fdinfo/{number}") as info:
                watched = [int(each) for each in _WATCHED.findall(info.read())]
                if any(targets.get(each) in _listeners for each in watched):
                    _shut_down(watched)


def _shut_down(descriptors: list[int]) -> None:
    for number in descriptors:
        with suppress(OSError), _borrowed(number) as sock:
            if not _is_listening(sock):
                sock.shutdown(socket.SHUT_RDWR)


def _listening() -> set[str]:
    found = set()
    for number, target in _descriptors().items():
        if target.startswith("socket:"):
            with suppress(OSError), _borrowed(number) as sock:
                if sock.family != socket.AF_UNIX and _is_listening(sock):
                    found.add(target)
    return found


def _is_listening(sock: socket.socket) -> bool:
    return bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))


@contextmanager
def _borrowed(number: int) -> Iterator[socket.socket]:
    was_blocking = os.get_blocking(number)
    sock = socket.socket(fileno=number)
    try:
        if os.get_blocking(number) != was_blocking:  # Python applies the script's default timeout.
            os.set_blocking(number, was_blocking)
        yield sock
    finally:
        sock.detach()


def _descriptors() -> dict[int, str]:
    targets = {}
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            targets[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return targets
