"""Which agent holds which snapshot, and the latest boundary that all ranks can return to."""

from collections.abc import Iterable, Mapping

from torchpass_hpc.wire import messages as m
from torchpass_launcher.rendezvous import protocol as p
from torchpass_launcher.rendezvous import wording
from torchpass_launcher.rendezvous.job import Job, Node
from torchpass_launcher.rendezvous.waiting import Attempt, Procedure


class Inventory:
    def __init__(self, job: Job, holdings: Mapping[str, Iterable[p.Holding]]) -> None:
        self._job = job
        self._holders: dict[p.Want, list[str]] = {}
        self._sizes: dict[p.Want, int] = {}
        self._marks: dict[m.Boundary, m.Mark] = {}
        for name, held in holdings.items():
            for holding in held if not job.nodes[name].is_gone else ():
                want = p.Want(holding.rank, holding.mark.boundary if holding.mark else None)
                self._holders.setdefault(want, []).append(name)
                self._sizes[want] = holding.size
                if holding.mark:
                    self._marks[holding.mark.boundary] = holding.mark

    def latest(self) -> m.Mark | None:
        if self._job.stale_seats:
            return None
        complete = (boundary for boundary in sorted(self._marks, reverse=True) if not self.lacking(boundary))
        return next((self._marks[boundary] for boundary in complete), None)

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
        lost = min((self.lacking(boundary) for boundary in self._marks), key=len)
        return f"the state of rank {wording.names(map(str, lost))} is lost together with its copy"

    def lacking(self, boundary: m.Boundary | None, ranks: Iterable[int] | None = None) -> list[int]:
        """With no boundary: the ranks whose set-up record is lost."""
        ranks = range(self._job.seats[0].world_size) if ranks is None else ranks
        return [rank for rank in ranks if p.Want(rank, boundary) not in self._holders]

    def size(self, boundary: m.Boundary) -> int:
        return sum(size for want, size in self._sizes.items() if want.boundary == boundary)

    def holder(self, want: p.Want) -> Node:
        return self._job.nodes[self._holders[want][0]]

    def deliver(self, attempt: Attempt, wants: Mapping[str, list[p.Want]]) -> Procedure[int]:
        """Brings each node what it wants and lacks. Returns the bytes that crossed the network."""
        job, fetching = self._job, []
        for name, wanted in wants.items():
            missing = [want for want in wanted if name not in self._holders[want]]
            if missing:
                sources = tuple(
                    p.Source(
                        want,
                        self._marks[want.boundary] if want.boundary else None,
                        self.holder(want).addresses,
                    )
                    for want in missing
                )
                job.send([job.nodes[name]], p.Fetch(attempt.number, sources))
                fetching.append(job.nodes[name])
        fetched = yield from attempt.gather(
            fetching, p.Fetched, job.settings.move.pause_timeout, "fetch the state"
        )
        return sum(each.size for each in fetched.values())


def survey(attempt: Attempt) -> Procedure[Inventory]:
    job, nodes = attempt.job, attempt.job.present()
    job.send(nodes, p.Survey(attempt.number))
    replies = yield from attempt.gather(nodes, p.Surveyed, job.settings.move.pause_timeout, "answer")
    return Inventory(job, {name: reply.holdings for name, reply in replies.items()})
