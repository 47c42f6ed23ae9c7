"""The first membership, and a successor's picture of the current one."""

import itertools

from torchpass_launcher.rendezvous import events as e
from torchpass_launcher.rendezvous import protocol as p
from torchpass_launcher.rendezvous import wording
from torchpass_launcher.rendezvous.job import Job, Node
from torchpass_launcher.rendezvous.waiting import Procedure

_WAIT_FOR_SPARES = 30.0


def form(job: Job) -> Procedure[p.Outcome | None]:
    """Seats the first nodes. Returns an outcome only if the job cannot start."""
    plan, timeout = job.plan, job.settings.launch.join_timeout
    deadline = job.now + timeout
    while len(job.nodes) < len(plan.nodes or range(plan.seats)) or len(_chosen(job)) < plan.seats:
        event = yield
        if isinstance(event, e.Tick) and (job.problem or len(_chosen(job)) == plan.seats):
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
        return p.Outcome(1, f"stopped by {wording.signal_name(job.stop_signal)} before the workers started")
    chosen = _chosen(job) if plan.nodes is None else _in_order(job)[: plan.seats]
    missing = wording.names(
        name for name in plan.nodes or () if name not in job.nodes or job.nodes[name].is_gone
    )
    if len(chosen) < plan.seats:
        return p.Outcome(
            75,
            f"only {len(chosen)} of {plan.seats} training nodes joined within {timeout:g} s"
            + (f" (missing: {missing})" if missing else "")
            + ". Check that each runs the launcher, reaches the others and sees the state directory.",
        )
    if missing:
        job.warn("nodes_missing", f"starting without {missing}, which did not join in time")
    _seat(job, chosen)
    return None


def rejoin(job: Job) -> Procedure[None]:
    """After a hand-over. Each agent's hello says what it holds."""
    deadline = job.now + job.settings.heartbeat.timeout
    seated = 0
    while seated < job.plan.seats:
        event = yield
        seated += isinstance(event, e.Joined) and event.hello.standing.seat is not None
        if job.now > deadline:
            job.loss = "a training node did not follow the coordinator to its new node"
            return
    job.note("coordinator_changed", f"{job.host} now coordinates the job", node=job.host, term=job.term)
    job.is_news("protected")


def rank_clash(job: Job, hello: p.Hello) -> str:
    """What is wrong with a latecomer's --node-rank. It may well belong to another job."""
    if job.plan.nodes is None and hello.node_rank is not None:
        for node in job.present():
            if node.hello.node_rank == hello.node_rank:
                return (
                    f"{node.name} has --node-rank {hello.node_rank} already. "
                    "Give each host its own, and each job its own --master-port."
                )
    return ""


def _in_order(job: Job) -> list[Node]:
    present = {node.name: node for node in job.present()}
    return [present[name] for name in job.plan.nodes or present if name in present]


def _chosen(job: Job) -> list[Node]:
    """Those of the nodes that are meant to train which have joined."""
    seats = job.plan.seats
    if job.plan.nodes is not None:
        wanted = set(job.plan.nodes[:seats])
        return [node for node in _in_order(job) if node.name in wanted]
    by_rank = {node.hello.node_rank: node for node in job.present()}
    if None in by_rank:
        return _in_order(job)[:seats]
    return [by_rank[rank] for rank in range(seats) if rank in by_rank]


def _repeated_rank(job: Job, event: e.Event) -> bool:
    if job.plan.nodes is None and isinstance(event, e.Joined) and event.hello.node_rank is not None:
        rank = event.hello.node_rank
        twins = [node.name for node in job.present() if node.hello.node_rank == rank]
        if len(twins) > 1:
            job.problem = f"{wording.names(twins)} were all given --node-rank {rank}. Give each host its own."
            return True
    return False


def _seat(job: Job, chosen: list[Node]) -> None:
    sizes = [node.hello.nproc for node in chosen]
    world_size = sum(sizes)
    for index, (node, first_rank) in enumerate(
        zip(chosen, itertools.accumulate(sizes, initial=0), strict=False)
    ):
        node.seat = p.Seat(index, first_rank, node.hello.nproc, len(chosen), world_size)
    spares = [node.name for node in job.spares()]
    reason = f"job {job.plan.job_id}: {wording.count(world_size, 'rank')} on "
    reason += wording.names(node.name for node in chosen)
    (job.log if spares else job.note)(
        "job_started",
        reason + (f"; held back: {wording.names(spares)}" if spares else ""),
        job=job.plan.job_id,
        world_size=world_size,
        nodes={node.name: list(node.seat.ranks) for node in chosen if node.seat},
        spares=spares,
    )
