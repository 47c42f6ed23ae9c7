"""Which agent holds which snapshot, and the latest boundary that all ranks can return to."""

import itertools
from collections.abc import Iterable, Mapping

from torchpass_hpc.wire import messages as m
from torchpass_launcher.rendezvous import protocol as p
from torchpass_launcher.rendezvous import wording
from torchpass_launcher.rendezvous.job import Job, Node
from torchpass_launcher.rendezvous.waiting import Attempt, Procedure

_Key = tuple[m.Boundary | None, int | str]
"""A rank's head or set-up record, or a share, which is the same whichever rank wants it."""


class Inventory:
    def __init__(self, job: Job, holdings: Mapping[str, Iterable[p.Holding]]) -> None:
        self._job = job
        self._holders: dict[_Key, dict[str, None]] = {}
        self._sizes: dict[_Key, int] = {}
        self._needs: dict[_Key, tuple[str, ...]] = {}
        self._marks: dict[m.Boundary, m.Mark] = {}
        for name, held in holdings.items():
            for holding in held if not job.nodes[name].is_gone else ():
                boundary = holding.mark.boundary if holding.mark else None
                self._needs[boundary, holding.rank] = holding.needs
                sizes: list[tuple[int | str, int]] = [(holding.rank, holding.size), *holding.shares.items()]
                for piece, size in sizes:
                    self._holders.setdefault((boundary, piece), {})[name] = None
                    self._sizes[boundary, piece] = size
                if holding.mark:
                    self._marks[holding.mark.boundary] = holding.mark

    def latest(self) -> m.Mark | None:
        if self._job.stale_seats:
            return None
        return next((self._marks[each] for each in self._complete() if not self._job.doubt(each)), None)

    def furthest(self) -> int:
        """The most optimizer steps that any snapshot shows."""
        return max((mark.finished for mark in self._marks.values()), default=0)

    def why_none(self) -> str:
        coverage = self._job.coverage()
        if coverage.level == "refused":
            return coverage.reason
        if self._job.stale_seats:
            return "the job keeps no snapshots"
        if not self._marks:
            return "the script has not come to a step of torchpass_hpc's"
        if oldest := min(self._complete(), default=None):
            return f"{self._job.doubt(oldest)}, and no snapshot is known to be from before that"
        boundary = min(sorted(self._marks, reverse=True), key=lambda each: len(self.lacking(each)))
        lost = self.lacking(boundary)
        if headless := [rank for rank in lost if (boundary, rank) not in self._holders]:
            return f"the state of rank {wording.names(map(str, headless))} is lost together with its copy"
        share = next(want.share for want in self._pieces(p.Want(lost[0], boundary)) if not self._has(want))
        kind = share.partition("-")[0]
        return f"the {kind} of rank {wording.names(map(str, lost))} are lost together with their replicas"

    def lacking(self, boundary: m.Boundary | None, ranks: Iterable[int] | None = None) -> list[int]:
        """With no boundary: the ranks whose set-up record is lost."""
        ranks = range(self._job.seats[0].world_size) if ranks is None else ranks
        return [rank for rank in ranks if not all(map(self._has, self._pieces(p.Want(rank, boundary))))]

    def pieces(self, wants: Iterable[p.Want]) -> list[p.Want]:
        """Those, and once each the shares that they need."""
        return list({_key(piece): piece for want in wants for piece in self._pieces(want)}.values())

    def size(self, pieces: Iterable[p.Want]) -> int:
        return sum(self._sizes[_key(piece)] for piece in pieces)

    def holder(self, want: p.Want, turn: int = 0) -> Node:
        """Successive turns spread the load over a share's replicas."""
        names = list(self._holders[_key(want)])
        return self._job.nodes[names[turn % len(names) if want.share else 0]]

    def deliver(self, attempt: Attempt, wants: Mapping[str, list[p.Want]]) -> Procedure[list[p.Fetched]]:
        """Brings each node what it wants and lacks."""
        job, fetching, turns = self._job, [], itertools.count()
        for name, wanted in wants.items():
            sources = tuple(
                p.Source(
                    want,
                    self._marks[want.boundary] if want.boundary else None,
                    self.holder(want, next(turns)).addresses,
                )
                for want in self.pieces(wanted)
                if name not in self._holders[_key(want)]
            )
            if sources:
                job.send([job.nodes[name]], p.Fetch(attempt.number, sources))
                fetching.append(job.nodes[name])
        fetched = yield from attempt.gather(
            fetching, p.Fetched, job.settings.move.pause_timeout, "fetch the state"
        )
        return list(fetched.values())

    def _complete(self) -> Iterable[m.Boundary]:
        return (boundary for boundary in sorted(self._marks, reverse=True) if not self.lacking(boundary))

    def _pieces(self, want: p.Want) -> list[p.Want]:
        return [want, *(p.Want(want.rank, want.boundary, key) for key in self._needs.get(_key(want), ()))]

    def _has(self, want: p.Want) -> bool:
        return _key(want) in self._holders


def _key(want: p.Want) -> _Key:
    return want.boundary, want.share or want.rank


def survey(attempt: Attempt) -> Procedure[Inventory]:
    job, nodes = attempt.job, attempt.job.present()
    job.send(nodes, p.Survey(attempt.number))
    replies = yield from attempt.gather(nodes, p.Surveyed, job.settings.move.pause_timeout, "answer")
    return Inventory(job, {name: reply.holdings for name, reply in replies.items()})
