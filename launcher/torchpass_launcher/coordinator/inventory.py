"""Which agent holds which snapshot, and the latest boundary that all ranks can return to."""

import functools
import itertools
from collections.abc import Iterable, Mapping

from torchpass_hpc.wire import messages as m
from torchpass_launcher import wording
from torchpass_launcher.coordinator.job import Job
from torchpass_launcher.coordinator.node import Node
from torchpass_launcher.coordinator.procedure import Attempt, Procedure
from torchpass_launcher.protocol import messages as p


class _StepPieces:
    """The whole job's pieces of one boundary: rank-local states, and slices, which any rank may want."""

    def __init__(self, by_node: Mapping[str, p.StepInventory]) -> None:
        self.by_node = by_node
        self._keys = functools.cache(str.splitlines)
        self.ranks = set(itertools.chain.from_iterable(held.ranks() for held in by_node.values()))
        """Those whose rank-local state is held."""
        by_slices: dict[tuple[str, ...], list[str]] = {}
        for name, held in by_node.items():
            by_slices.setdefault((held.lacks, *held.needs), []).append(name)
        self._alike = list(by_slices.values())
        distinct = [by_node[names[0]] for names in self._alike]
        self.slices = {key for held in distinct for key in held.slices()}
        needs = {keys for held in distinct for keys in held.needs}
        unmet = {keys for keys in needs if not self.slices.issuperset(self._keys(keys))}
        self.whole = self.ranks
        """Those that need no slice which nobody holds, either."""
        if unmet:
            self.whole = {rank for rank in self.ranks if self._needs[rank] not in unmet}

    def needs_of(self, rank: int) -> list[str]:
        return self._keys(self._needs.get(rank, ""))

    @functools.cached_property
    def first_holders(self) -> dict[int, str]:
        """The first node that holds each."""
        return {rank: name for name, held in reversed(list(self.by_node.items())) for rank in held.ranks()}

    @functools.cached_property
    def holders(self) -> dict[str, list[str]]:
        """Of each slice. Only a recovery that fetches one needs them."""
        holders: dict[str, list[str]] = {}
        for names in self._alike:
            for key in self.by_node[names[0]].slices():
                holders.setdefault(key, []).extend(names)
        return holders

    def is_whole_with(self, donors: Iterable[int]) -> bool:
        """Whether no slice would be lacking, if those ranks supplied all that they need themselves."""
        texts = {self._needs.get(rank, "") for rank in donors}
        supplied = self.slices.union(*map(self._keys, texts))
        return all(supplied.issuperset(self._keys(keys)) for keys in set(self._needs.values()))

    def is_all_on(self, name: str, ranks: Iterable[int]) -> bool:
        """A quick look, which is enough for most nodes of a large job."""
        held = self.by_node.get(name)
        return bool(held and not held.lacks and set(held.ranks()).issuperset(ranks))

    def is_on(self, name: str, want: p.BlobKey) -> bool:
        if not (held := self.by_node.get(name)):
            return False
        return want.slice_key in held.slices() if want.slice_key else want.rank in held.ranks()

    @functools.cached_property
    def _needs(self) -> dict[int, str]:
        all_needs = (each for held in self.by_node.values() for each in held.needs.items())
        return {rank: keys for keys, ranks in all_needs for rank in ranks}


class Inventory:
    """What the agents have said they hold, from which a recovery picks its snapshot and its sources."""

    def __init__(self, job: Job, holdings: Mapping[str, Iterable[p.StepInventory]]) -> None:
        self._job = job
        self._by_boundary: dict[m.Boundary | None, dict[str, p.StepInventory]] = {}
        self._pieces: dict[m.Boundary | None, _StepPieces] = {}
        self._marks: dict[m.Boundary, m.SnapshotId] = {}
        for name, by_node in holdings.items():
            for held in by_node if not job.nodes[name].is_gone else ():
                self._by_boundary.setdefault(held.mark.boundary if held.mark else None, {})[name] = held
                if held.mark:
                    self._marks[held.mark.boundary] = held.mark

    def latest(self) -> m.SnapshotId | None:
        job = self._job
        trusted = (self._marks[each] for each in self._complete() if not job.doubt(each))
        if job.snapshots.stale_slots:
            paused_at = job.snapshots.paused_at
            trusted = (each for each in trusted if paused_at and each.boundary == paused_at.boundary)
        return next(trusted, None)

    def oldest(self) -> m.SnapshotId | None:
        return self._marks[oldest] if (oldest := min(self._complete(), default=None)) else None

    def is_whole_with(self, boundary: m.Boundary, donors: Iterable[int]) -> bool:
        """Whether the job could go on from that boundary, once those ranks have donated their slices."""
        job, pieces = self._job, self._pieces_at(boundary)
        is_usable = not (job.doubt(boundary) or job.snapshots.stale_slots)
        return is_usable and len(pieces.ranks) == job.slots[0].world_size and pieces.is_whole_with(donors)

    def to_store(self) -> m.SnapshotId | None:
        """The latest, unless a signal handler has run. A later job must not find what that has set."""
        job = self._job
        if not job.snapshots.pin:
            return self.latest()
        boundary = job.snapshots.pin.boundary
        if job.snapshots.stored and job.snapshots.stored.boundary == boundary:
            return job.snapshots.stored
        return None if job.doubt(boundary) or self.lacking(boundary) else self._marks[boundary]

    def furthest(self) -> int:
        """The most optimizer steps that any snapshot shows."""
        return max((mark.finished for mark in self._marks.values()), default=0)

    def has_part_of(self, boundary: m.Boundary) -> bool:
        return boundary in self._marks

    def why_none(self) -> str:
        protection = self._job.protection()
        if protection.level == "refused":
            return protection.reason
        if self._job.snapshots.stale_slots:
            return "the job keeps no snapshots"
        if protection.level == "absent" and not self._job.uses_library:
            return "the script is not protected"
        if not self._marks:
            return "the script has not come to a training loop"
        if oldest := self.oldest():
            return f"{self._job.doubt(oldest.boundary)}, and no snapshot is known to be from before that"
        boundary = min(sorted(self._marks, reverse=True), key=lambda each: len(self.lacking(each)))
        lost, at_step = self.lacking(boundary), self._pieces_at(boundary)
        if missing := [rank for rank in lost if rank not in at_step.ranks]:
            return f"the state of rank {wording.names(map(str, missing))} is lost together with its copy"
        slice_key = next(key for key in at_step.needs_of(lost[0]) if key not in at_step.slices)
        kind = slice_key.partition("-")[0]
        return f"the {kind} of rank {wording.names(map(str, lost))} are lost together with their replicas"

    def lacking(self, boundary: m.Boundary | None, ranks: Iterable[int] | None = None) -> list[int]:
        """With no boundary: the ranks whose set-up record is lost."""
        ranks = range(self._job.slots[0].world_size) if ranks is None else ranks
        return list(itertools.filterfalse(self._pieces_at(boundary).whole.__contains__, ranks))

    def pieces(self, wants: Iterable[p.BlobKey]) -> list[p.BlobKey]:
        """Those, and once each the slices that they need."""
        pieces: list[p.BlobKey] = []
        named: dict[m.Boundary | None, set[str]] = {}
        for want in wants:
            needs = self._pieces_at(want.boundary).needs_of(want.rank)
            pieces.append(want)
            if not (slices := named.setdefault(want.boundary, set())).issuperset(needs):
                pieces += [p.BlobKey(want.rank, want.boundary, key) for key in needs if key not in slices]
                slices.update(needs)
        return pieces

    def size(self, pieces: Iterable[p.BlobKey]) -> int:
        sizes = functools.cache(lambda boundary, name: self._by_boundary[boundary][name].unpack_sizes())
        return sum(
            sizes(each.boundary, self.holder(each).name)[each.slice_key or each.rank] for each in pieces
        )

    def holder(self, want: p.BlobKey, turn: int = 0) -> Node:
        """Successive turns spread the load over a slice's replicas."""
        at_step = self._pieces_at(want.boundary)
        names = at_step.holders[want.slice_key] if want.slice_key else [at_step.first_holders[want.rank]]
        return self._job.nodes[names[turn % len(names)]]

    def sources(self, wants: Mapping[str, list[p.BlobKey]]) -> dict[str, list[p.Source]]:
        """For what each node wants and lacks."""
        sources, turns = {}, itertools.count()
        for name, wanted in wants.items():
            boundary, *others = {want.boundary for want in wanted} or {None}
            if not others and self._pieces_at(boundary).is_all_on(name, [want.rank for want in wanted]):
                continue
            sources[name] = [
                p.Source(
                    want,
                    self._marks[want.boundary] if want.boundary else None,
                    self.holder(want, next(turns)).addresses,
                )
                for want in self.pieces(wanted)
                if not self._pieces_at(want.boundary).is_on(name, want)
            ]
        return sources

    def _complete(self) -> Iterable[m.Boundary]:
        return (boundary for boundary in sorted(self._marks, reverse=True) if not self.lacking(boundary))

    def _pieces_at(self, boundary: m.Boundary | None) -> _StepPieces:
        """Made on demand, since the latest boundary is mostly the only one that matters."""
        if boundary not in self._pieces:
            self._pieces[boundary] = _StepPieces(self._by_boundary.get(boundary, {}))
        return self._pieces[boundary]


def list_snapshots(attempt: Attempt, timeout: float | None = None) -> Procedure[Inventory]:
    job, nodes = attempt.job, attempt.job.present()
    job.send(nodes, p.ListSnapshots(attempt.number))
    replies = yield from attempt.gather(
        nodes, p.SnapshotsListed, timeout or job.settings.move.pause_timeout, "answer"
    )
    return Inventory(job, {name: reply.holdings for name, reply in replies.items()})
