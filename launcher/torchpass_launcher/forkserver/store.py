"""A TCPStore server in a process of its own, which one signal closes along with all its connections."""

import os
import socket
from contextlib import suppress

import torch.distributed as dist

from torchpass_launcher.forkserver.children import start_helper, wait_until_killed
from torchpass_launcher.network.ports import listen_within

BACKLOG = 65535  # every rank connects at once; the kernel lowers this to its own limit


def start_store(
    loopback: bool, preferred_port: int, port_range: tuple[int, int] | None = None
) -> tuple[int, int]:
    """The pid and the port. Clients may connect at once: they wait in the backlog until it serves."""
    listener = None
    if not port_range or port_range[0] <= preferred_port <= port_range[1]:
        with suppress(OSError, OverflowError):
            listener = _listen(loopback, preferred_port)
    listener = listener or listen_within(port_range, lambda port: _listen(loopback, port))
    with listener:
        return start_helper(lambda: _serve(listener)), listener.getsockname()[1]


def _listen(loopback: bool, port: int) -> socket.socket:
    if not loopback and socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=BACKLOG)
    return socket.create_server(("127.0.0.1" if loopback else "", port), backlog=BACKLOG)


def _serve(listener: socket.socket) -> None:
    # torch warns of each address family that it tries in vain, and of each client that is killed.
    stderr = os.dup(2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    try:
        _store = dist.TCPStore(
            _own_address(),
            listener.getsockname()[1],
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.fileno(),
        )
        wait_until_killed()
    finally:
        os.dup2(stderr, 2)


def _own_address() -> str:
    """A store's server is also its first client."""
    try:
        socket.create_server(("127.0.0.1", 0)).close()
    except OSError:
        return "::1"
    return "127.0.0.1"
