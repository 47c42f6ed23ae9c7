"""torchrun's two services, each in a child of the server: the store and the file timer."""

import os
import socket
import tempfile
import uuid
from contextlib import suppress

import torch.distributed as dist
from torch.distributed.elastic.timer.file_based_local_timer import FileTimerServer

from torchpass_launcher.forkserver.children import start_helper, wait_until_killed
from torchpass_launcher.network.addresses import listen_on, listen_within

BACKLOG = 65535  # every rank connects at once; the kernel lowers this to its own limit
ENABLING_VARIABLE = "TORCHELASTIC_ENABLE_FILE_TIMER"
PATH_VARIABLE = "TORCHELASTIC_TIMER_FILE"


def start_store(
    loopback: bool, preferred_port: int, port_range: tuple[int, int] | None = None
) -> tuple[int, int]:
    """In a process of its own, which one signal closes along with all its connections.

    Returns the pid and the port. Clients may connect at once: they wait in the backlog until it serves.
    """
    listener = None
    if not port_range or port_range[0] <= preferred_port <= port_range[1]:
        with suppress(OSError, OverflowError):
            listener = listen_on(preferred_port, loopback, BACKLOG)
    listener = listener or listen_within(port_range, lambda port: listen_on(port, loopback, BACKLOG))
    with listener:
        return start_helper(lambda: _serve(listener)), listener.getsockname()[1]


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


class FileTimer:
    """torchrun's watchdog, which kills a worker whose `torch.distributed.elastic.timer.expires` runs out."""

    def __init__(self, env: dict[str, str], run_id: str) -> None:
        self.path = env.get(PATH_VARIABLE) or f"{tempfile.gettempdir()}/watchdog_timer_{uuid.uuid4()}"
        watchdog = FileTimerServer(self.path, run_id, max_interval=0.1)

        def watch() -> None:
            watchdog.start()
            wait_until_killed()

        # A client fails on a pipe with no reader, so the child has one from its first moment.
        reader = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            self.pid = start_helper(watch)
        finally:
            os.close(reader)

    def remove_pipe(self) -> None:
        with suppress(OSError):
            os.remove(self.path)
