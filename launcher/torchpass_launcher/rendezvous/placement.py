"""Which spare suits a leaver: never one with another GPU model, and then the nearest."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING

from torchpass_launcher.rendezvous.protocol import Seat

if TYPE_CHECKING:
    from torchpass_launcher.rendezvous.job import Job, Node


def best_first(spares: Iterable[Node], model: str, leaver: Node | None) -> list[Node]:
    """Another model may round differently. Nearness counts only among spares that give no cause for doubt."""

    def rank(spare: Node) -> tuple[object, ...]:
        is_suspect = bool(spare.health.suspected) or any(each.acts for each in spare.health.findings)
        distance = _distance(spare, leaver) if leaver else ()
        return bool(model) and not spare.health.model, is_suspect, spare.setbacks, distance

    return sorted((spare for spare in spares if not model or spare.health.model in ("", model)), key=rank)


def fill(job: Job) -> dict[Seat, Node] | None:
    """A spare for each vacant seat, or None if there are too few."""
    chosen: dict[Seat, Node] = {}
    for seat in job.vacant():
        left = (spare for spare in job.spares() if spare not in chosen.values())
        if not (fitting := best_first(left, job.model_of(seat), job.homes.get(seat.index))):
            return None
        chosen[seat] = fitting[0]
    return chosen


def _distance(spare: Node, leaver: Node) -> tuple[bool, int]:
    paths = zip(spare.hello.switches, leaver.hello.switches, strict=False)
    shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], paths)))
    domain = leaver.health.nvlink_domain
    return bool(domain) and spare.health.nvlink_domain != domain, -shared
