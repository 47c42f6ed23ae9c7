"""Which nodes should give up their ranks, to whom, and what to say when they cannot."""

from torchpass_launcher import wording
from torchpass_launcher.coordinator import describe, queue_spares
from torchpass_launcher.coordinator.job import Job
from torchpass_launcher.coordinator.node import Node, best_first
from torchpass_launcher.coordinator.workers import Pairs
from torchpass_launcher.protocol import messages as p

_URGENCY = ("down", "fail", "signal", "health", "drain", "reboot", "maintenance", "expiry", "migrate")
_IMPORT_TIME = 5.0
SIGNAL_SPREAD = 1.0
"""How long a signal that was meant for the whole job may take to reach a second node."""

_NO_SPARE = "no spare is left. Ask for more nodes and hold them back with --spares"
_NO_LIBRARY = (
    "the script has not imported torchpass_hpc. With tp.register, tp.steps and tp.step in it, they would move"
)


def check_request(job: Job, request: p.Migrate) -> str:
    """What is wrong with it, if anything."""
    node = job.nodes.get(request.node)
    if not (node and node.slot):
        training = wording.names(each.name for each in job.training())
        return (
            f"{request.node} holds no ranks of job {job.plan.job_id}. Name one of {training or 'its nodes'}."
        )
    if node.request:
        return f"{request.node} is already being moved. Wait for that move."
    spares = [spare.name for spare in job.spares(node)]
    if request.to and request.to not in spares:
        choice = f"Name one of {wording.names(spares)}." if spares else "It has none left."
        if any(spare.name == request.to for spare in job.spares()):
            return f"{request.to} has another GPU model than {request.node}. {choice}"
        return f"{request.to} is not a healthy spare of job {job.plan.job_id}. {choice}"
    if not (spares or queue_spares.is_expected(job, node)):
        return f"{request.node} keeps {describe.ranks(node.slot)}: {_no_spare(node, job.spares())}."
    return ""


def leavers(job: Job) -> list[Node]:
    return [
        node
        for node in job.training()
        if node.request
        or ((node.flag or node.worst_finding) and job.now >= node.retry_at)
        or (node.terminated and job.now >= node.terminated[1] + SIGNAL_SPREAD)
    ]


def pair_up(job: Job) -> Pairs:
    """Leavers for whom there is no spare are turned down."""
    left = job.spares()
    pairs = []
    for leaver in sorted(leavers(job), key=_urgency):
        wanted = leaver.request.request.to if leaver.request else None
        suited = best_first(left, leaver.health.model, leaver) if left else ()
        fitting = (each for each in suited if wanted in (None, each.name))
        if (spare := next(fitting, None)) is None:
            if wanted:
                _turn_down(job, leaver, f"{wanted} is no longer a healthy spare")
            elif queue_spares.is_expected(job, leaver):
                _tell_of_wait(job, leaver)
            else:
                _turn_down(job, leaver, _no_spare(leaver, left))
            continue
        left.remove(spare)
        if not spare.has_workers:
            pairs.append((leaver, spare))
    return pairs


def explain_staying(job: Job) -> None:
    """For when the script cannot be moved. One that is still starting, or ending, needs no advice."""
    coverage = job.coverage()
    for leaver in sorted(leavers(job), key=_urgency):
        if coverage.level == "refused":
            _turn_down(job, leaver, coverage.reason)
        elif coverage.level == "absent" and job.now >= job.started_at + _IMPORT_TIME:
            _turn_down(job, leaver, _NO_LIBRARY)
        elif coverage.level == "over":
            job.answer(leaver, 1, "the script has left its step loop, so there is nothing to move")


def _urgency(node: Node) -> tuple[int, tuple[bool, int]]:
    """A node that is both sick and drained goes by the worse of the two."""
    triggers = [describe.trigger(node), *(["health"] if node.worst_finding else [])]
    return min(map(_URGENCY.index, triggers)), node.worst_finding.urgency if node.worst_finding else (True, 0)


def _no_spare(leaver: Node, left: list[Node]) -> str:
    if left:
        return f"no spare has its GPU model, {leaver.health.model}. Ask for one model, with --constraint"
    return _NO_SPARE


def _tell_of_wait(job: Job, leaver: Node) -> None:
    if job.is_news(f"{leaver.name} waits in generation {job.generation}"):
        reason = f"{describe.why_leaving(leaver)}: training goes on there until a spare comes from the queue"
        job.log("move_waiting", reason, node=leaver.name, trigger=describe.trigger(leaver))


def _turn_down(job: Job, leaver: Node, cause: str) -> None:
    assert leaver.slot
    is_news = job.is_news(f"{leaver.name} stays: {cause}")
    if not (is_news or leaver.request):
        return
    reason = f"{describe.why_leaving(leaver)}, but it keeps {describe.ranks(leaver.slot)}: {cause}"
    if is_news:
        job.warn("move_impossible", reason, node=leaver.name, trigger=describe.trigger(leaver))
    job.answer(leaver, 1, reason)
