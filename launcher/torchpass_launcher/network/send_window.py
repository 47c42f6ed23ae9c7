"""Keeps a large transfer from filling a queue on its way, in which heartbeats would wait behind it.

TCP sends until a packet is lost, which a deep queue on a slow link puts off for many seconds.
"""

import fcntl
import select
import socket
import sys
import termios
import time
from collections import deque

from torchpass_launcher.background import is_ready

_HORIZON = 0.25
_LEAST_SEGMENTS = 4
"""With fewer than two on their way, the receiver would delay its acknowledgement."""
_LEAST_PART = 4
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.00005, 0.02


class SendWindow:
    """Allows as many bytes on their way as have lately been acknowledged in a quarter of a second.

    So no more than that time's worth is queued. On a fast link the window doubles with each round trip, until
    it is larger than the socket's buffer. One thread at a time uses it, for one connection.
    """

    def __init__(self) -> None:
        self._sent = 0
        self._sent_at = time.monotonic()
        self._acknowledged: deque[tuple[float, int]] = deque()

    def room(self, sock: socket.socket, wanted: int) -> int:
        """How many of so many bytes may be sent now. If none, ask again after `pause`."""
        now, history = time.monotonic(), self._acknowledged
        on_way = int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
        history.append((now, self._sent - on_way))
        while history[0][0] < now - _HORIZON:
            history.popleft()
        least = _LEAST_SEGMENTS * sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG)
        size = least + max(0, history[-1][1] - history[0][1])
        if size - on_way >= min(wanted, size // _LEAST_PART):
            return min(wanted, size - on_way)
        # On a broken connection nothing is acknowledged any more, and sending is what reports it.
        return wanted if is_ready(sock.fileno(), 0, select.POLLHUP) else 0

    def note_sent(self, count: int) -> None:
        self._sent, self._sent_at = self._sent + count, time.monotonic()

    @property
    def pause(self) -> float:
        return min(max((time.monotonic() - self._sent_at) / 2, _SHORTEST_PAUSE), _LONGEST_PAUSE)
