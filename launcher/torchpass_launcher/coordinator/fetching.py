"""Has nodes fetch the state that they lack, and says which way it went."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from torchpass_hpc.wire import messages as m
from torchpass_launcher import wording
from torchpass_launcher.coordinator.inventory import Inventory
from torchpass_launcher.coordinator.job import Job
from torchpass_launcher.coordinator.procedure import Attempt, Procedure
from torchpass_launcher.protocol import messages as p

Sources = Mapping[str, Sequence[p.Source]]
"""By the node that is to fetch them."""

_TCP_RATE = 3e9
"""Bytes a second into one node, as on 25 Gb/s Ethernet. The fabric is taken to be twice as fast."""


def uses_fabric(job: Job) -> bool:
    """Without GPUs the fabric is TCP too, which the agents drive faster than gloo does."""
    choice = job.settings.transfer.fabric
    return choice == "always" or (choice == "auto" and any(node.health.has_gpus for node in job.training()))


def split_off_bulk(
    job: Job, inventory: Inventory, sources: Sources, receivers: Iterable[str]
) -> tuple[Sources, Sources]:
    """What to fetch before the replacements start, and what is too large to hold up their set-up."""
    at_once, bulk = dict(sources), {}
    least = job.settings.transfer.fabric_min_size
    for name in receivers:
        own = sources.get(name, ())
        if large := {each for each in own if each.mark and inventory.size([each.want]) >= least}:
            bulk[name] = [each for each in own if each in large or each.want.slice_key]
            at_once[name] = [each for each in own if each not in bulk[name]]
    return at_once, bulk


def waits_for_fabric(attempt: Attempt, inventory: Inventory, bulk: Sources) -> bool:
    """Only prepared workers can use it, whereas TCP runs beside their set-up.

    A piece may have one holder left, so it waits only if it should arrive sooner all the same.
    """
    job = attempt.job
    if not uses_fabric(job):
        return False
    are_prepared = all(job.nodes[name].prepared_in == attempt.number for name in bulk)
    if are_prepared or job.settings.transfer.fabric == "always":
        return True
    over_tcp = max(inventory.size(each.want for each in own) for own in bulk.values()) / _TCP_RATE
    return job.setup.seconds + over_tcp / 2 < over_tcp


def fetch(
    attempt: Attempt,
    sources: Sources,
    store: m.Address | None = None,
    is_move: bool = False,
    timeout: float | None = None,
) -> Procedure[dict[str, p.Fetched]]:
    """A `store` allows the fabric. It is for when the replacements are prepared and all others at rest."""
    job = attempt.job
    nodes = [job.nodes[name] for name, own in sources.items() if own]
    store = store if store and uses_fabric(job) else None
    for node in nodes:
        job.send([node], p.Fetch(attempt.number, tuple(sources[node.name]), is_move, store))
    timeout = timeout or job.settings.move.pause_timeout
    replies = yield from attempt.gather(nodes, p.Fetched, timeout, "fetch the state")
    for name, reply in replies.items():
        if failure := reply.fabric.failure:
            reason = f"{name} has fetched its state over TCP, since the job's fabric has failed: {failure}"
            job.warn("fabric_failed", reason, node=name)
    return replies


def summarise(fetched: Collection[p.Fetched]) -> tuple[list[str], dict[str, object]]:
    """A part of the log's line, if anything was fetched, and the details for the record."""
    size, over_fabric = sum(each.size for each in fetched), sum(each.fabric.size for each in fetched)
    rate = size / max([1e-6, *(each.seconds for each in fetched)])
    interface = next((each.interface for each in fetched if each.size > each.fabric.size), None)
    backend = next((each.fabric.backend for each in fetched if each.fabric.size), None)
    ways = " and ".join(filter(None, (backend, interface)))
    return [f"{wording.size(size)} over {ways} at {wording.size(rate)}/s"] if fetched else [], {
        "bytes": size,
        "bytes_per_second": round(rate),
        "interface": interface,
        "fabric": backend,
        "fabric_bytes": over_fabric,
    }
