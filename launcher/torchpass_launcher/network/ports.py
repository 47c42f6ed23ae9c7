"""Listening within the site's range of ports."""

import errno
import os
import socket
from collections.abc import Callable


class RangeFull(OSError):
    pass


def listen_within(ports: tuple[int, int] | None, listen: Callable[[int], socket.socket]) -> socket.socket:
    """On any free port if there is no range."""
    if ports is None:
        return listen(0)
    first, last = ports
    size = last - first + 1
    # A port that has only just been closed may still be dialled by the peers of its last owner.
    start = int.from_bytes(os.urandom(4), "big")
    for offset in range(size):
        try:
            return listen(first + (start + offset) % size)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise RangeFull(f"every port of network.port_range, {first}-{last}, is taken on {socket.gethostname()}")
