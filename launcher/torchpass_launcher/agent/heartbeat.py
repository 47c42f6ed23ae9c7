"""An agent's line to the coordinator, and the lease without which its workers may not run."""

import asyncio
import time
from collections.abc import Callable
from contextlib import closing, suppress

from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire.framing import WireError
from torchpass_hpc.wire.packets import Message
from torchpass_launcher import background
from torchpass_launcher.coordinator.membership import BEATS_PER_TIMEOUT, LEASE
from torchpass_launcher.network.connection import Connection, dial
from torchpass_launcher.protocol import messages as p

_OVERDUE_BEATS = 2


class HeartbeatProbe(Message, frozen=True):
    """A beat on a new connection. After an outage TCP may sit out the old one for as long again.

    A coordinator that is merely busy gets none: a handshake with every node would keep it so.
    """

    node: str
    heartbeat: p.Heartbeat


class Term(Message, frozen=True):
    """For choosing a successor without the state directory. Only deputies get the whole claim."""

    claim: p.Claim
    deputies: dict[str, tuple[m.Address, ...]]


_FROM_COORDINATOR = p.ToAgent | Term


class CoordinatorClient:
    """The connection to the coordinator, with its heartbeats and the lease that they renew.

    Called on the agent's event loop.
    """

    def __init__(
        self,
        node: str,
        secret: bytes,
        timeout: float,
        on_lease: Callable[[bool], None],
        on_term: Callable[[Term], None] = lambda _: None,
    ) -> None:
        self.interval = timeout / BEATS_PER_TIMEOUT
        self.heard_at = time.monotonic()
        self.own_host = ""
        """The address from which this node last reached a coordinator."""
        self._node = node
        self._secret = secret
        self._timeout = timeout
        self._on_lease = on_lease
        self._on_term = on_term
        self._connection: Connection | None = None
        self._address: m.Address | None = None
        self._unsent: list[p.FromAgent] = []
        self._lease_ends: float | None = None
        self._unanswered = 0
        self._echoed_at = 0.0
        self._has_stalled = False
        self._has_complained = False
        self._probes: set[asyncio.Task[None]] = set()

    @property
    def is_connected(self) -> bool:
        return self._connection is not None

    def report(self, message: p.FromAgent) -> None:
        # One failure breaks the collectives of all ranks, and a node's first word of that is enough.
        if isinstance(message, m.Fault) and message.kind == "communication":
            if self._has_complained:
                return
            self._has_complained = True
        if self._connection:
            self._connection.send(message)
        elif not isinstance(message, (p.AgentStatus, p.Health)):  # The next hello holds these.
            self._unsent.append(message)

    async def follow(
        self, connection: Connection, hello: p.Hello, on_order: Callable[[p.ToNode], None]
    ) -> p.HandOver | p.End | p.Fence | None:
        """None if the coordinator is lost."""
        self._lease_ends = self._lease_ends or time.monotonic() + LEASE * self._timeout
        try:
            self._address = m.Address(connection.remote_host, connection.socket.getpeername()[1])
            self._connection, self._unanswered, self._echoed_at = connection, 0, 0.0
            self.own_host = connection.local_host
            for message in (hello, *self._unsent, self._new_heartbeat()):
                connection.send(message)
            self._unsent = []
            while True:
                order: p.ToAgent | Term = await connection.receive(_FROM_COORDINATOR)
                self._has_stalled = self._has_complained = False
                if isinstance(order, (p.HandOver, p.End, p.Fence)):
                    return order
                if isinstance(order, Term):
                    self._on_term(order)
                else:
                    self._take_echo(order) if isinstance(order, p.Heartbeat) else on_order(order)
        except OSError:
            return None
        finally:
            self._connection = None
            for probe in self._probes:  # An agent that has left must neither get a lease nor earn one.
                probe.cancel()

    def heartbeat(self) -> None:
        """Silence is counted in beats, so that time in which this process did not run is nobody's."""
        self._watch_lease()
        if not (self._connection and self._address):
            return
        if self._unanswered and not self._connection.is_acknowledged:
            self._has_stalled = True
        self._unanswered += 1
        if self._unanswered >= BEATS_PER_TIMEOUT:
            self._connection.hang_up()
            return
        self._connection.send(self._new_heartbeat())
        if self._unanswered > _OVERDUE_BEATS and self._has_stalled:
            background.spawn(self._probes, self._probe(self._address))

    def _new_heartbeat(self) -> p.Heartbeat:
        return p.Heartbeat(time.monotonic(), echoed_at=self._echoed_at)

    def _watch_lease(self) -> None:
        """It ends on time, and not at the next beat, by when the node may have been given up."""
        if self._lease_ends is None:
            return
        if (left := self._lease_ends - time.monotonic()) <= 0:
            self._on_lease(False)
        elif left < self.interval:
            asyncio.get_running_loop().call_later(left, self._watch_lease)

    async def _probe(self, address: m.Address) -> None:
        with suppress(WireError), closing(await dial([address], self._secret)) as connection:
            connection.send(HeartbeatProbe(self._node, self._new_heartbeat()))
            self._take_echo(await connection.receive(p.Heartbeat, self._timeout))

    def _take_echo(self, heartbeat: p.Heartbeat) -> None:
        self.heard_at, self._unanswered = time.monotonic(), 0
        self._echoed_at = max(self._echoed_at, heartbeat.echoed_at)
        self._lease_ends = max(self._lease_ends or 0.0, heartbeat.sent_at + heartbeat.lease)
        if self._lease_ends > self.heard_at:
            self._on_lease(True)
            self._watch_lease()  # A late echo may leave less of it than the time to the next beat.
