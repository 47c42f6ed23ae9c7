"""Builds gloo backends, and frees this process from their collectives when a peer will never answer.

Aborting a gloo group unblocks nothing, but shutting its sockets down does. Each backend has one listening
socket, and watches it and all of its connections through one epoll descriptor.
"""

import os
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

Backend = Any

_WATCHED = re.compile(r"^tfd:\s*(\d+)", re.MULTILINE)
_IDLE_WITHIN = timedelta(seconds=5)

_listeners: set[str] = set()


def connect(store: dist.Store, name: str, ranks: Sequence[int], rank: int, timeout: timedelta) -> Backend:
    """Blocks until every rank in `ranks` has called it."""
    with noting_backends():
        backend: Backend = dist.ProcessGroupGloo(
            dist.PrefixStore(name, store), ranks.index(rank), len(ranks), timeout
        )
    backend.options.global_ranks_in_group = list(ranks)
    return backend


@contextmanager
def unconnected() -> Iterator[None]:
    """Groups made inside get a gloo backend with no peers. DDP's constructor crashes on a fake one."""
    stock = c10d.ProcessGroupGloo

    class Unconnected(stock):  # type: ignore[misc, valid-type]
        def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta, **_: Any) -> None:
            if hasattr(dist, "_reconfigure"):  # From 2.14 a group takes its rank and size from its backend.
                super().__init__(dist.HashStore(), rank, size, timeout, enable_reconfigure=True)
            else:
                super().__init__(dist.HashStore(), 0, 1, timeout)

    c10d.ProcessGroupGloo = Unconnected  # type: ignore[misc]
    try:
        yield
    finally:
        c10d.ProcessGroupGloo = stock  # type: ignore[misc]


@contextmanager
def noting_backends() -> Iterator[None]:
    before = _listening()
    yield
    after = _listening()
    _listeners.intersection_update(after)
    _listeners.update(after - before)


def shut_down_sockets() -> None:
    targets = _descriptors()
    for number, target in targets.items():
        if target == "anon_inode:[eventpoll]":
            with suppress(OSError), open(f"/proc/self/fdinfo/{number}") as info:
                watched = [int(each) for each in _WATCHED.findall(info.read())]
                if any(targets.get(each) in _listeners for each in watched):
                    _shut_down_each(watched)


def wait_until_idle() -> None:
    """Once the sockets are shut down. An operation that nobody waits for may still write to its tensors.

    A barrier waits for the operations before it, but only until one fails. So each thread takes a barrier.
    """
    for group in list(c10d._world.pg_map):
        with suppress(RuntimeError):  # It has no backend for the CPU.
            if isinstance(backend := group._get_backend(torch.device("cpu")), dist.ProcessGroupGloo):
                _pass_barriers(backend)


def _pass_barriers(backend: Backend) -> None:
    for _ in range(backend.options._threads):
        with suppress(RuntimeError):
            backend.barrier(dist.BarrierOptions()).wait(_IDLE_WITHIN)


def _shut_down_each(descriptors: list[int]) -> None:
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
