"""The node's snapshot memory: its own ranks' and a peer's. It is the agent's, so it outlives the workers."""

import asyncio
import os
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire import shared_memory
from torchpass_hpc.wire.archive_header import read_needs, slice_of
from torchpass_launcher.agent.snapshots.fabric import FabricFetch
from torchpass_launcher.network import addresses, transfer
from torchpass_launcher.network.transfer import SharedBuffer
from torchpass_launcher.protocol import messages as p

BUFFERS = 3

_SIZES, _WARM_UP = "sizes", "warm-up"
"""What else can be asked for beside a rank's set-up record, in the place of a slice's key."""


@dataclass
class CachedSnapshot:
    mark: m.SnapshotId
    piece: SharedBuffer
    """The rank-local state."""
    is_copy: bool
    """Received from a peer as it trains, so the next copy may overwrite it."""
    needs: tuple[str, ...]
    slices: dict[str, SharedBuffer] = field(default_factory=dict)
    """Those that came with it. Other ranks' snapshots may need them too, and hold others."""
    declined: tuple[str, ...] = ()
    """Of a copy: the slices that were left out, because this node's own ranks should have the same."""


class BlobInfo(msgspec.Struct, frozen=True):
    rank: int
    mark: m.SnapshotId | None
    size: int
    needs: tuple[str, ...] = ()
    slices: dict[str, int] = {}
    """The sizes of those that are held with it."""


class SnapshotCache:
    """The snapshots and set-up records that this node holds in shared memory, by rank and boundary.

    It owns their buffers. Called on the agent's event loop.
    """

    def __init__(self, secret: bytes, streams: int = 1) -> None:
        self._secret = secret
        self._streams = streams
        self.warm_ups: dict[int, SharedBuffer] = {}
        """What gives a rank's next process the same compiled kernels. Each goes where its snapshots go."""
        self._asked_for_warm_up: set[int] = set()
        self._reserve: dict[str, SharedBuffer] = {}
        """For state that is to come. Fresh pages are slower than a network, so they are touched early."""
        self.retained = m.Retained()
        self.follows_source = False
        """Whether the ranks agree on each snapshot, so that each knows which of its own are needed."""
        self.complete: m.Boundary | None = None
        """Then: the latest that the whole job has."""
        self._records: dict[int, SharedBuffer] = {}
        self._set_aside: dict[int, SharedBuffer] = {}
        """Copies of records from an earlier generation. One counts again only once its rank has named it."""
        self._snapshots: dict[int, dict[m.Boundary, CachedSnapshot]] = {}
        self._lent: dict[int, SharedBuffer] = {}

    def keep_record(self, rank: int, piece: SharedBuffer) -> None:
        self._records[rank] = piece

    def confirm_record(self, rank: int, digest: str) -> bool:
        """Whether this node has that very record, which it then holds for the rank."""
        for piece in (self._set_aside.pop(rank, None), self._records.get(rank)):
            if piece and piece.digest == digest:
                self._records[rank] = piece
                return True
        return False

    def keep(
        self, rank: int, mark: m.SnapshotId, piece: SharedBuffer, is_copy: bool = False
    ) -> CachedSnapshot:
        if lent := self._lent.pop(rank, None):
            piece.inherit_mapping(lent)
        held = self._snapshots.setdefault(rank, {})
        kept = held[mark.boundary] = CachedSnapshot(mark, piece, is_copy, read_needs(piece.descriptor))
        if self.follows_source:
            return kept
        if len(held) > BUFFERS:  # A recovery may fetch one that is older than all that are here.
            del held[min(held.keys() - {mark.boundary, self.retained.among(held)})]
        if is_copy and len(held) == BUFFERS:
            self._drop_copies_before(min(held))
        return kept

    def find(self, want: p.BlobKey) -> SharedBuffer | None:
        if want.slice_key == _SIZES:
            return self._sizes_of(want.rank)
        if want.boundary is None:
            return (self.warm_ups if want.slice_key == _WARM_UP else self._records).get(want.rank)
        if want.slice_key:
            return self.slices_at(want.boundary).get(want.slice_key)
        held = self.held(want.rank, want.boundary)
        return held.piece if held else None

    def held(self, rank: int, boundary: m.Boundary) -> CachedSnapshot | None:
        return self._snapshots.get(rank, {}).get(boundary)

    def all_of(self, rank: int) -> list[CachedSnapshot]:
        return list(self._snapshots.get(rank, {}).values())

    def slices_at(self, boundary: m.Boundary, ranks: Iterable[int] | None = None) -> dict[str, SharedBuffer]:
        snapshots = (self.held(rank, boundary) for rank in (self._snapshots if ranks is None else ranks))
        return {key: piece for held in snapshots if held for key, piece in held.slices.items()}

    def lacking(self, ranks: Iterable[int], boundary: m.Boundary) -> dict[str, int]:
        """The slices that those ranks need and this node does not hold, each with a rank that needs it."""
        here = self.slices_at(boundary)
        snapshots = ((rank, self.held(rank, boundary)) for rank in ranks)
        return {key: rank for rank, held in snapshots if held for key in held.needs if key not in here}

    def descriptors(self, want: p.BlobKey) -> list[int]:
        """As a worker's reader takes them."""
        held = self.held(want.rank, want.boundary) if want.boundary else None
        slices = self.slices_at(held.mark.boundary) if held else {}
        pieces = [self.find(want), *map(slices.get, held.needs if held else ())]
        if not all(pieces):
            raise OSError(f"the state of rank {want.rank} is not all on its node")
        return [piece.descriptor for piece in pieces if piece]

    def forget(self, rank: int, boundary: m.Boundary, comes_back: bool = False) -> None:
        """If the rank fills that memory again, its mapping is worth keeping."""
        held = self._snapshots.get(rank, {}).pop(boundary, None)
        self._lent.pop(rank, None)
        if held and comes_back:
            self._lent[rank] = held.piece

    def needed(self, rank: int) -> tuple[m.Boundary, ...] | None:
        """The snapshots of one of this node's ranks of which its backup peer must keep its copies."""
        own = (*self._snapshots.get(rank, ()), *filter(None, [self.complete]))
        return own if self.follows_source else None

    def take_unneeded_copy(self, rank: int, needed: Collection[m.Boundary] | None) -> CachedSnapshot | None:
        """To be overwritten. Without `needed`: the oldest, if all buffers are in use."""
        held = self._snapshots.get(rank, {})
        if needed is not None:
            unneeded = [each for each in held if each not in needed]
        else:
            unneeded = [min(held.keys() - {self.retained.among(held)})] if len(held) >= BUFFERS else []
        return next((each for each in [held.pop(each) for each in unneeded] if each.is_copy), None)

    def note_complete(self, boundary: m.Boundary, pinned: m.Boundary | None) -> None:
        """This is how the copies of a former source node go."""
        if self.complete and boundary > self.complete:
            self._drop_copies_before(self.complete, pinned)
        self.complete = boundary

    def keep_only(
        self, boundary: m.Boundary | None, own_ranks: Collection[int], earlier: m.Boundary | None = None
    ) -> None:
        """A generation begins. Later snapshots belong to a run that it need not repeat bit for bit."""
        copies = {
            rank: each for rank, each in (self._set_aside | self._records).items() if rank not in own_ranks
        }
        warm_ups = self.warm_ups
        self._keep_set_ups(own_ranks)
        self._set_aside = copies if boundary else {}
        self.complete, wanted = earlier or boundary, (boundary, earlier)
        self._snapshots = {
            rank: kept
            for rank, held in self._snapshots.items()
            if (kept := {at: each for at, each in held.items() if at in wanted})
        }
        self.warm_ups |= {rank: piece for rank, piece in warm_ups.items() if rank in self._snapshots}

    def sizes(self, own_ranks: Collection[int]) -> tuple[int, int, int]:
        """Of those ranks' records and warm-ups, of their snapshots, and of all that is held for others."""
        records = snapshots = others = 0
        warm_ups = (BlobInfo(rank, None, piece.size) for rank, piece in self.warm_ups.items())
        for each in (*self.holdings(), *warm_ups):
            size = each.size + sum(each.slices.values())
            if each.rank not in own_ranks:
                others += size
            elif each.mark:
                snapshots += size
            else:
                records += size
        return records, snapshots, others

    def drop_snapshots(self, ranks: Collection[int]) -> None:
        self._lent.clear()
        self._snapshots = {rank: held for rank, held in self._snapshots.items() if rank not in ranks}

    def drop_records(self) -> None:
        """And the warm-ups."""
        self._records.clear()
        self.warm_ups.clear()

    def drop_reserve(self) -> None:
        self._reserve.clear()

    def drop_copies(self, own_ranks: Collection[int]) -> None:
        self._keep_set_ups(own_ranks)
        self._snapshots = {rank: held for rank, held in self._snapshots.items() if rank in own_ranks}

    def holdings(self) -> tuple[BlobInfo, ...]:
        records = (BlobInfo(rank, None, piece.size) for rank, piece in self._records.items())
        snapshots = (
            BlobInfo(
                rank, each.mark, each.piece.size, each.needs, {k: v.size for k, v in each.slices.items()}
            )
            for rank, held in self._snapshots.items()
            for each in held.values()
        )
        return (*records, *snapshots)

    async def fetch(self, order: p.Fetch, fabric: FabricFetch | None = None) -> p.Fetched | m.Refused:
        started = time.monotonic()
        try:
            fetched = await self._fetch_all(order.sources, fabric)
            if order.is_move:
                fetched += await self._fetch_all(self._slices_for(order.sources), fabric)
        except OSError as error:
            return m.Refused(order.attempt, f"the state could not be fetched: {error}")
        size, seconds = sum(piece.size for piece, _ in fetched), time.monotonic() - started
        await self._fetch_warm_ups(order.sources)
        if order.is_move and not any(each.mark or self.all_of(each.want.rank) for each in order.sources):
            await self._prepare_for(order.sources)
        interface = addresses.interface_of(fetched[0][1])
        return p.Fetched(order.attempt, size, seconds, interface, fabric.use if fabric else p.FabricUse())

    def _slices_for(self, snapshots: Sequence[p.Source]) -> list[p.Source]:
        by_rank, boundary = {each.want.rank: each for each in snapshots}, snapshots[0].want.boundary
        return [
            p.Source(p.BlobKey(rank, boundary, key), by_rank[rank].mark, by_rank[rank].addresses)
            for key, rank in (self.lacking(by_rank, boundary) if boundary else {}).items()
        ]

    async def _prepare_for(self, records: Iterable[p.Source]) -> None:
        """Those ranks are coming, and training goes on until they are ready. None of this is needed."""
        for source in records:
            rank = source.want.rank
            with suppress(OSError):
                sizes, _ = await transfer.fetch(source.addresses, self._secret, p.BlobKey(rank, None, _SIZES))
                await self._make_room(sizes)

    async def _fetch_warm_ups(self, sources: Iterable[p.Source]) -> None:
        """A rank need not have one. A move has fetched it with the record, and its pause does not again."""

        async def fetch(source: p.Source) -> None:
            with suppress(OSError):
                want = p.BlobKey(source.want.rank, None, _WARM_UP)
                self.warm_ups[want.rank], _ = await transfer.fetch(source.addresses, self._secret, want)

        by_rank = {
            each.want.rank: each
            for each in sources
            if not each.want.slice_key and not (each.mark and each.want.rank in self._asked_for_warm_up)
        }
        self._asked_for_warm_up.update(by_rank)
        await asyncio.gather(*map(fetch, by_rank.values()))

    async def _make_room(self, sizes: SharedBuffer) -> None:
        packed = os.pread(sizes.descriptor, sizes.size, 0)
        for place, size in msgspec.msgpack.decode(packed, type=dict[str, int]).items():
            if place not in self._reserve:
                piece = self._reserve[place] = SharedBuffer(shared_memory.create(), size)
                await asyncio.to_thread(piece.touch)

    def _sizes_of(self, rank: int) -> SharedBuffer | None:
        """For another node's `_make_room`."""
        if not (held := max(self.all_of(rank), key=lambda each: each.mark.boundary, default=None)):
            return None
        mates = (each for snapshots in self._snapshots.values() for each in snapshots.values())
        slices = {slice_of(key): each for mate in mates for key, each in mate.slices.items()}
        wanted = {name: slices[name].size for name in map(slice_of, held.needs) if name in slices}
        place = _place_of(p.BlobKey(rank, held.mark.boundary))
        packed = msgspec.msgpack.encode({place: held.piece.size, **wanted})
        piece = SharedBuffer(shared_memory.create(), len(packed))
        shared_memory.write(piece.descriptor, memoryview(packed), 0)
        return piece

    def _keep_set_ups(self, own_ranks: Collection[int]) -> None:
        self._records = {rank: piece for rank, piece in self._records.items() if rank in own_ranks}
        self.warm_ups = {rank: piece for rank, piece in self.warm_ups.items() if rank in own_ranks}
        self._asked_for_warm_up.clear()
        self.drop_reserve()
        self._set_aside = {}
        self._lent.clear()

    async def _fetch_one(self, source: p.Source, fabric: FabricFetch | None) -> tuple[SharedBuffer, str]:
        def take_memory() -> SharedBuffer | None:
            return self._reserve.pop(_place_of(source.want), None)

        if fabric and (carried := await fabric.fetch(source, take_memory)):
            return carried
        return await transfer.fetch(source.addresses, self._secret, source.want, self._streams, take_memory())

    async def _fetch_all(
        self, sources: Iterable[p.Source], fabric: FabricFetch | None
    ) -> list[tuple[SharedBuffer, str]]:
        ordered = sorted(sources, key=lambda source: bool(source.want.slice_key))
        fetched = await transfer.all_of([self._fetch_one(each, fabric) for each in ordered])
        for source, (piece, _) in zip(ordered, fetched, strict=True):
            want = source.want
            if source.mark is None:
                self.keep_record(want.rank, piece)
            elif not want.slice_key:
                self.keep(want.rank, source.mark, piece)
            elif held := self.held(want.rank, source.mark.boundary):
                held.slices[want.slice_key] = piece
        return fetched

    def _drop_copies_before(self, boundary: m.Boundary, pinned: m.Boundary | None = None) -> None:
        """One rank no longer has those boundaries. This is how the copies of a former source node go."""
        self._set_aside.clear()
        for held in self._snapshots.values():
            for old in [old for old, each in held.items() if each.is_copy and old < boundary]:
                if old not in (*self.retained.boundaries, pinned):
                    del held[old]


def _place_of(want: p.BlobKey) -> str:
    """The same at every boundary."""
    return slice_of(want.slice_key) or (f"state of {want.rank}" if want.boundary else "")


def take_inventory(holdings: Iterable[BlobInfo]) -> tuple[p.StepInventory, ...]:
    """One for each boundary, though its ranks may differ in their step and their optimizers' count."""
    by_boundary: dict[m.Boundary | None, list[BlobInfo]] = {}
    for holding in holdings:
        by_boundary.setdefault(holding.mark.boundary if holding.mark else None, []).append(holding)
    return tuple(map(_inventory_of, by_boundary.values()))


def _inventory_of(holdings: list[BlobInfo]) -> p.StepInventory:
    needs: dict[str, list[int]] = {}
    slices: dict[str, int] = {}
    for holding in holdings:
        needs.setdefault("\n".join(holding.needs), []).append(holding.rank)
        slices.update(holding.slices)
    local_states, keys = {holding.rank: holding.size for holding in holdings}, p.keys_in(needs)
    sizes = [local_states[rank] for ranks in needs.values() for rank in ranks]
    sizes += [slices[key] for key in keys if key in slices]
    lacks = "\n".join(key for key in keys if key not in slices)
    return p.StepInventory(holdings[0].mark, needs, lacks, msgspec.msgpack.encode(sizes))
