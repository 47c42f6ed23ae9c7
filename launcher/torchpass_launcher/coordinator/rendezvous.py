"""The first membership, and a successor's picture of the current one."""

import itertools
import signal
from collections import Counter

from msgspec.structs import replace

from torchpass_hpc.wire import messages as m
from torchpass_launcher import wording
from torchpass_launcher.coordinator import describe, health, workers
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator.job import Fault, Job, Phase
from torchpass_launcher.coordinator.node import Node
from torchpass_launcher.coordinator.procedure import Procedure, wait_for_claims
from torchpass_launcher.protocol import messages as p

_WAIT_FOR_SPARES = 30.0
_ABSENT = "it has not joined the new coordinator"


def form(job: Job) -> Procedure[p.Outcome | None]:
    """Slots the first nodes. Returns an outcome only if the job cannot start."""
    spec, timeout = job.spec, job.settings.launch.join_timeout
    deadline = job.now + timeout
    while len(job.nodes) < len(spec.nodes or range(spec.slots)) or len(_chosen(job)) < spec.slots:
        event = yield
        if isinstance(event, e.Tick) and (job.problem or len(_chosen(job)) == spec.slots):
            deadline = min(deadline, job.now + _WAIT_FOR_SPARES)
        if (
            job.now > deadline
            or job.stop_signal
            or isinstance(event, e.Rejected)
            or _repeated_rank(job, event)
        ):
            break
    if job.problem:
        return p.Outcome(2, job.problem)
    if job.stop_signal:
        return p.Outcome(
            1, f"stopped by {wording.signal_name(job.stop_signal)} before the workers started", "signal"
        )
    chosen = _chosen(job) if spec.nodes is None else _in_order(job)[: spec.slots]
    missing = wording.names(
        name for name in spec.nodes or () if name not in job.nodes or job.nodes[name].is_gone
    )
    if len(chosen) < spec.slots:
        return p.Outcome(
            75,
            f"only {len(chosen)} of {spec.slots} training nodes joined within {timeout:g} s"
            + (f" (missing: {missing})" if missing else "")
            + ". Check that each runs the launcher, reaches the others and sees the state directory.",
        )
    if missing:
        job.warn("nodes_missing", f"starting without {missing}, which did not join in time")
    health.review(job, at_launch=True)
    _slot(job, _without_sick(job, _in_fewest_blocks(job, chosen)))
    health.tell_of_launch(job)
    return None


def rejoin(job: Job) -> Procedure[None]:
    """After a hand-over or an election. Each agent's hello says what it holds."""
    deadline, members = job.now + job.settings.heartbeat.timeout, job.leadership.members
    while not job.nodes.keys() >= members and job.now < deadline:
        yield
    if {node.name for node in job.present()} != members:
        yield from _fence_absent(job)
    job.note(
        "coordinator_changed", f"{job.host} now coordinates the job", node=job.host, term=job.leadership.term
    )
    job.is_news("protected")
    # The old coordinator may have been lost while some agents had begun a generation, and others not.
    holders: dict[p.Slot, Node] = {}
    for node in sorted(job.present(), key=lambda node: node.agent_status.generation):
        if node.agent_status.slot:
            holders[node.agent_status.slot] = node
    for slot, node in holders.items():
        node.slot, job.last_nodes[slot.index] = slot, node
        job.unfinished.add(node.name)
    # All that could tell may be lost.
    job.has_trained |= bool(job.attempt and not holders)
    for slot in job.vacant():
        job.lose_slot(_last_holder(job, slot), slot, _ABSENT)
    job.enter(Phase.RUNNING)
    health.review(job)
    for node in job.present():
        job.echo(node)
        if not node.hello.is_rejoining:
            job.welcome(node)
    # A leaver that is still paused must not be told to go on, not even for a moment.
    without_slot = [node for node in job.present() if node.has_workers and not node.slot]
    job.send([node for node in job.present() if node not in without_slot], m.Cancel(job.begin_attempt()))
    workers.order_stop(job, without_slot, signal.SIGKILL)
    statuses = {node.name: node.agent_status for node in holders.values()}
    if all(
        (each.is_settled or each.faults) and each.generation == job.generation for each in statuses.values()
    ):
        for name, status in statuses.items():
            told = (Fault(name, each.rank, each.kind, each.text) for each in status.faults)
            job.faults += [each for each in told if each not in job.faults]
    elif not job.faults:
        job.faults.append(Fault("the coordinator", 0, "lost", "in the middle of a change"))
    job.restarts.is_on_trial &= bool(job.faults)  # Ranks on trial are not settled.


def _fence_absent(job: Job) -> Procedure[None]:
    """They may be holding an election. Against half of the members or more, only that can decide."""
    if 2 * len(job.present()) <= len(job.leadership.members):
        job.leadership.is_lost = True
        yield
    job.renew_claim(replace(job.next_claim(job.host), holders=job.leadership.holders))
    yield from wait_for_claims(job)


def _last_holder(job: Job, slot: p.Slot) -> str:
    name = job.leadership.holders[slot.index]
    is_here = name in job.nodes and not job.nodes[name].is_gone
    return name if name and not is_here else f"the node of {describe.ranks(slot)}"


def rank_clash(job: Job, hello: p.Hello) -> str:
    """What is wrong with a latecomer's --node-rank. It may well belong to another job."""
    if job.spec.nodes is None and hello.node_rank is not None:
        for node in job.present():
            if node.hello.node_rank == hello.node_rank:
                return (
                    f"{node.name} has --node-rank {hello.node_rank} already. "
                    "Give each host its own, and each job its own --master-port."
                )
    return ""


def _in_order(job: Job) -> list[Node]:
    present = {node.name: node for node in job.present()}
    return [present[name] for name in job.spec.nodes or present if name in present]


def _chosen(job: Job) -> list[Node]:
    """Those of the nodes that are meant to train which have joined."""
    slots = job.spec.slots
    if job.spec.nodes is not None:
        wanted = set(job.spec.nodes[:slots])
        return [node for node in _in_order(job) if node.name in wanted]
    by_rank = {node.hello.node_rank: node for node in job.present()}
    if None in by_rank:
        return _in_order(job)[:slots]
    return [by_rank[rank] for rank in range(slots) if rank in by_rank]


def _in_fewest_blocks(job: Job, chosen: list[Node]) -> list[Node]:
    """Under block topology a spare may come first in Slurm's order, alone in another block than the rest."""
    nodes = _in_order(job)
    if job.spec.nodes is None or len({node.hello.nproc for node in nodes}) > 1:
        return chosen
    sizes = Counter(node.hello.block for node in nodes)
    places = {block: place for place, (block, _) in enumerate(sizes.most_common())}
    best = set(sorted(nodes, key=lambda node: places[node.hello.block])[: len(chosen)])
    if len({node.hello.block for node in best}) < len({node.hello.block for node in chosen}):
        return [node for node in nodes if node in best]
    return chosen


def _without_sick(job: Job, chosen: list[Node]) -> list[Node]:
    """A spare takes each sick node's place, so the others keep their ranks. With none left it trains."""
    healthy = list(chosen)
    for _, index in sorted(
        (node.worst_finding.urgency, n) for n, node in enumerate(chosen) if node.worst_finding
    ):
        fitting = (
            each for each in job.spares(chosen[index]) if each.hello.nproc == chosen[index].hello.nproc
        )
        healthy[index] = next((each for each in fitting if each not in healthy), chosen[index])
    return healthy


def _repeated_rank(job: Job, event: e.Event) -> bool:
    if job.spec.nodes is None and isinstance(event, e.Joined) and event.hello.node_rank is not None:
        rank = event.hello.node_rank
        twins = [node.name for node in job.present() if node.hello.node_rank == rank]
        if len(twins) > 1:
            job.problem = f"{wording.names(twins)} were all given --node-rank {rank}. Give each host its own."
            return True
    return False


def _slot(job: Job, chosen: list[Node]) -> None:
    sizes = [node.hello.nproc for node in chosen]
    world_size = sum(sizes)
    for index, (node, first_rank) in enumerate(
        zip(chosen, itertools.accumulate(sizes, initial=0), strict=False)
    ):
        node.slot = p.Slot(index, first_rank, node.hello.nproc, len(chosen), world_size)
    job.slots = tuple(node.slot for node in chosen if node.slot)
    job.last_nodes = dict(enumerate(chosen))
    job.enter(Phase.STARTING)
    spares = [node.name for node in job.spares()]
    reason = f"job {job.spec.job_id}: {wording.count(world_size, 'rank')} on "
    reason += wording.names(node.name for node in chosen)
    (job.log if spares else job.note)(
        "job_started",
        reason + (f"; held back: {wording.names(spares)}" if spares else ""),
        job=job.spec.job_id,
        world_size=world_size,
        nodes={node.name: list(node.slot.ranks) for node in chosen if node.slot},
        spares=spares,
    )
