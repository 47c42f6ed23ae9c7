"""Copies this node's snapshots to its backup peer, and takes in the copies of another node."""

import asyncio
import functools
import secrets
import time
from collections.abc import Callable, Collection, Mapping

from msgspec.structs import replace

from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire.archive_header import slice_of
from torchpass_hpc.wire.packets import Message
from torchpass_launcher import background
from torchpass_launcher.agent.snapshots.cache import CachedSnapshot, SnapshotCache
from torchpass_launcher.agent.snapshots.replica_checker import ReplicaChecker
from torchpass_launcher.network import transfer
from torchpass_launcher.network.connection import Connection, dial
from torchpass_launcher.network.transfer import SharedBuffer, Streams
from torchpass_launcher.protocol import messages as p

_KEPT = b"\1"
_RETRY_INTERVAL = 0.02
_SMALL_RECORD = 64 << 20
_PATIENCE = 4
"""In heartbeat timeouts: long enough for a dead backup peer to be given up first."""
_REST_AFTER_FAILURE = 600.0


class ReplicaOffer(Message, frozen=True):
    """The rank-local state's bytes follow. With no mark, it offers the rank's set-up record, as one slice."""

    generation: int
    rank: int
    mark: m.SnapshotId | None
    slices: tuple[str, ...] = ()
    needed: tuple[m.Boundary, ...] | None = None
    """If given, the rank's other copies may go."""
    streams: tuple[str, ...] = ()
    """The names of the further connections that large pieces are spread over."""
    is_warm_up: bool = False
    """With no mark: it offers the rank's warm-up in place of its record."""


class ExtraStream(Message, frozen=True):
    """This connection is for an offer that is about to name it."""

    name: str


class SlicesWanted(Message, frozen=True):
    """The backup peer has the rank-local state, and wants these of the slices."""

    slices: tuple[str, ...]


class Replicator:
    """Copies snapshots between nodes, with one task and one connection for each of this node's ranks.

    Called on the agent's event loop.
    """

    def __init__(
        self,
        secret: bytes,
        cache: SnapshotCache,
        replica_checker: ReplicaChecker,
        heartbeat_timeout: float,
        acknowledge: Callable[[int, m.Boundary], None],
        report: Callable[[m.Notice], None],
        most_streams: int = 1,
        hear_workers: Callable[[], None] = lambda: None,
    ) -> None:
        """`hear_workers` takes in all that they have sent so far."""
        self._most_streams, self._hear_workers = most_streams, hear_workers
        self._extra_streams: dict[str, Connection] = {}
        self.takes_copies = True
        self._secret = secret
        self._cache = cache
        self._replica_checker = replica_checker
        self._has_met_own = False
        self._patience = _PATIENCE * heartbeat_timeout
        self._acknowledge = acknowledge
        self._report = report
        self._generation: int | None = None
        self._backup_peer: tuple[m.Address, ...] = ()
        self._latest: dict[int, m.Boundary] = {}
        self._queues: dict[int, asyncio.Queue[m.Boundary | None]] = {}
        """None stands for a new warm-up."""
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._sending: dict[int, m.Boundary] = {}
        self._resting_until = 0.0

    def begin(self, generation: int, ranks: Collection[int], boundary: m.Boundary | None) -> None:
        self._generation, self._resting_until, self._has_met_own = generation, 0.0, False
        self._latest = dict.fromkeys(ranks, boundary) if boundary else self._latest
        self._restart()

    def halt(self) -> None:
        """Neither sends nor accepts anything until the next generation."""
        self._generation, self._latest = None, {}
        self._restart()

    def set_backup_peer(self, backup_peer: tuple[m.Address, ...]) -> None:
        if backup_peer != self._backup_peer:
            self._backup_peer, self._resting_until = backup_peer, 0.0
            self._restart()

    def offer(self, rank: int, boundary: m.Boundary) -> None:
        self._latest[rank] = boundary
        if self._generation is None:
            return
        if rank not in self._queues:
            self._queues[rank] = asyncio.Queue()
            self._tasks[rank] = asyncio.create_task(self._send_all(rank, self._queues[rank]))
        self._queues[rank].put_nowait(boundary)

    def offer_warm_up(self, rank: int) -> None:
        """It does not wait for the next full snapshot, since a small one may be restored before that."""
        if rank in self._queues:
            self._queues[rank].put_nowait(None)

    def withdraw(self, rank: int, boundary: m.Boundary) -> None:
        """Its memory is about to be overwritten. What is sent of it from then on could pass for a copy."""
        if self._sending.get(rank) == boundary:
            self._tasks.pop(rank).cancel()
            del self._queues[rank], self._sending[rank]
            self.offer(rank, self._latest[rank])

    async def take_in(self, connection: Connection, offer: ReplicaOffer) -> None:
        """Hangs up on another generation. A sender that is merely ahead tries again."""
        while self._accepts(offer) and await self._take(connection, offer):
            offer = await connection.receive(ReplicaOffer)

    def _accepts(self, offer: ReplicaOffer) -> bool:
        return self.takes_copies and offer.generation == self._generation

    def add_stream(self, connection: Connection, opening: ExtraStream) -> None:
        def drop_if_unused() -> None:
            if unused := self._extra_streams.pop(opening.name, None):
                unused.close()

        self._extra_streams[opening.name] = connection.duplicate()
        asyncio.get_running_loop().call_later(self._patience, drop_if_unused)
        connection.write_signed(_KEPT)

    async def _take(self, connection: Connection, offer: ReplicaOffer) -> bool:
        """Apart from the wait for the next offer, which must hold no memory: a dead sender is silent."""
        others = [self._extra_streams.pop(name) for name in offer.streams if name in self._extra_streams]
        streams = Streams(others, self._cache.follows_source)
        try:
            if len(others) < len(offer.streams):
                return False
            if not offer.mark:
                return await self._take_record(connection, offer, streams)
            reused = self._cache.take_unneeded_copy(offer.rank, offer.needed)
            piece = await transfer.receive(connection, reused.piece if reused else None, streams)
            if offer.slices:
                await self._meet_own_ranks()
            if offer.slices and self._cache.follows_source:
                can_choose = functools.partial(
                    self._replica_checker.can_choose, offer.mark.boundary, offer.slices
                )
                await background.until(can_choose, self._patience / 2, _RETRY_INTERVAL)
            if not self._accepts(offer):
                return False
            copy = self._cache.keep(offer.rank, offer.mark, piece, is_copy=True)
            await self._take_slices(connection, offer, copy, reused, streams)
            return True
        finally:
            _hang_up(others)

    async def _take_record(self, connection: Connection, offer: ReplicaOffer, streams: Streams) -> bool:
        (digest,) = offer.slices
        if offer.is_warm_up:
            is_here = (held := self._cache.warm_ups.get(offer.rank)) is not None and held.digest == digest
        else:
            is_here = self._cache.confirm_record(offer.rank, digest)
        if is_here:
            connection.send(SlicesWanted(()))
            return True
        connection.send(SlicesWanted(offer.slices))
        record = await transfer.receive(connection, None, streams)
        if is_accepted := self._accepts(offer):
            record.digest = digest
            if offer.is_warm_up:
                self._cache.warm_ups[offer.rank] = record
            else:
                self._cache.keep_record(offer.rank, record)
            connection.write_signed(_KEPT)
        return is_accepted

    async def _take_slices(
        self,
        connection: Connection,
        offer: ReplicaOffer,
        copy: CachedSnapshot,
        reused: CachedSnapshot | None,
        streams: Streams,
    ) -> None:
        if self._cache.follows_source:
            chosen = self._replica_checker.choose_exactly(copy.mark.boundary, offer.slices)
        else:
            chosen = self._replica_checker.choose(offer.rank, copy, offer.slices)
        connection.send(SlicesWanted(tuple(chosen)))
        buffers = {slice_of(key): piece for key, piece in reused.slices.items()} if reused else {}
        for key in chosen:
            copy.slices[key] = await transfer.receive(connection, buffers.pop(slice_of(key), None), streams)
        if chosen:
            connection.write_signed(_KEPT)

    async def _meet_own_ranks(self) -> None:
        """At the first boundary the sender may be ahead, and would send what this node is about to have."""
        timeout = self._patience / (2 * _PATIENCE)
        await background.until(lambda: self._has_met_own or self._replica_checker.is_known(), timeout, 0.01)
        self._has_met_own = True

    def _restart(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        self._tasks, self._queues, self._sending = {}, {}, {}
        for rank, boundary in list(self._latest.items()):
            self.offer(rank, boundary)

    async def _send_all(self, rank: int, boundaries: "asyncio.Queue[m.Boundary | None]") -> None:
        check = functools.partial(self._check_not_withdrawn, rank, asyncio.current_task())
        # With a fixed interval a step waits for the copy.
        is_low_priority = self._cache.follows_source
        line = _Line(
            self._backup_peer, self._secret, self._patience, self._most_streams, is_low_priority, check
        )
        record = self._cache.find(p.BlobKey(rank, None))
        warm_up: SharedBuffer | None = None
        try:
            while True:
                if (boundary := await boundaries.get()) is None:
                    warm_up = await self._send_warm_up(line, rank, warm_up)
                    continue
                self._sending[rank] = boundary
                held = self._cache.held(rank, boundary)
                is_wanted = held and self._backup_peer and time.monotonic() > self._resting_until
                if is_wanted and record and record.size < _SMALL_RECORD:
                    await self._send_record(line, rank, record)
                    record = None
                if is_wanted and held:
                    await self._send(line, rank, held.mark, held.piece, dict(held.slices))
                del self._sending[rank]
                self._acknowledge(rank, boundary)
                if is_wanted and record:  # A large one is not worth holding up the step for.
                    await self._send_record(line, rank, record)
                    record = None
                del held
                warm_up = await self._send_warm_up(line, rank, warm_up)
        finally:
            line.close()

    def _check_not_withdrawn(self, rank: int, task: object) -> None:
        """A worker says so before it overwrites a snapshot, but does not wait to be heard."""
        self._hear_workers()
        if self._tasks.get(rank) is not task:
            raise asyncio.CancelledError

    async def _send_record(self, line: "_Line", rank: int, record: SharedBuffer) -> None:
        await self._send(line, rank, None, None, {await transfer.digest_of(record): record})

    async def _send_warm_up(self, line: "_Line", rank: int, sent: SharedBuffer | None) -> SharedBuffer | None:
        """Unless it is the one that was `sent` last. Returns the one that has been sent now."""
        warm_up = self._cache.warm_ups.get(rank)
        if not (warm_up and self._backup_peer) or warm_up is sent or time.monotonic() < self._resting_until:
            return sent
        await self._send(
            line, rank, None, None, {await transfer.digest_of(warm_up): warm_up}, is_warm_up=True
        )
        return warm_up

    async def _send(
        self,
        line: "_Line",
        rank: int,
        mark: m.SnapshotId | None,
        piece: SharedBuffer | None,
        slices: Mapping[str, SharedBuffer],
        is_warm_up: bool = False,
    ) -> None:
        assert self._generation is not None
        needed = self._cache.needed(rank)
        offer = ReplicaOffer(self._generation, rank, mark, tuple(slices), needed, is_warm_up=is_warm_up)
        if time.monotonic() > self._resting_until and (error := await line.send(offer, piece, slices)):
            self._resting_until = time.monotonic() + _REST_AFTER_FAILURE
            text = f"snapshots do not reach a second node ({error}), so a lost node would lose its state"
            self._report(m.Notice(text, topic="no copies"))


class _Line:
    """One rank's connection to the backup peer. A large copy has further ones for as long as it takes."""

    def __init__(
        self,
        backup_peer: tuple[m.Address, ...],
        secret: bytes,
        patience: float,
        most_streams: int,
        is_low_priority: bool,
        check: Callable[[], None],
    ) -> None:
        self._most_streams, self._is_low_priority, self._check = most_streams, is_low_priority, check
        self._backup_peer = backup_peer
        self._secret = secret
        self._patience = patience
        self._connection: Connection | None = None
        self._declined: set[str] = set()

    async def send(
        self, offer: ReplicaOffer, piece: SharedBuffer | None, slices: Mapping[str, SharedBuffer]
    ) -> str:
        """Returns why it has given up, if it has."""
        deadline, interval = time.monotonic() + self._patience, _RETRY_INTERVAL
        while True:
            try:
                await self._try(offer, piece, slices)
                return ""
            except OSError as error:
                self.close()
                if time.monotonic() > deadline:
                    return str(error) or "no answer"
            await asyncio.sleep(interval)
            interval = min(2 * interval, 1.0)

    def close(self) -> None:
        if self._connection:
            _hang_up([self._connection])
            self._connection = None

    async def _try(
        self, offer: ReplicaOffer, piece: SharedBuffer | None, slices: Mapping[str, SharedBuffer]
    ) -> None:
        connection = self._connection = self._connection or await dial(self._backup_peer, self._secret)
        # Slices that the peer has declined before, it will decline again.
        expected = [each for key, each in slices.items() if slice_of(key) not in self._declined]
        largest = max((each.size for each in (piece, *expected) if each), default=0)
        others: dict[str, Connection] = {}
        try:
            for _ in range(transfer.streams_for(largest, self._most_streams) - 1):
                other = others[name := secrets.token_hex(8)] = await dial(self._backup_peer, self._secret)
                other.send(ExtraStream(name))
                await other.read_signed(len(_KEPT), self._patience)
            streams = Streams(list(others.values()), self._is_low_priority)
            preface = replace(offer, streams=tuple(others))
            if piece:
                await transfer.send(connection, piece, preface, streams, self._check)
            else:
                connection.send(preface)
            choice = await connection.receive(SlicesWanted, self._patience)
            self._declined = {slice_of(key) for key in slices if key not in choice.slices}
            for key in choice.slices:
                await transfer.send(connection, slices.get(key), None, streams, self._check)
            if choice.slices:
                await connection.read_signed(len(_KEPT), self._patience)
        finally:
            _hang_up(others.values())


def _hang_up(connections: Collection[Connection]) -> None:
    for each in connections:
        each.hang_up()
        each.close()
