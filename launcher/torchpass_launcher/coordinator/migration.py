"""Announced moves: which nodes give up their ranks, to whom and how, and their release afterwards.

Ranks go to a spare node by a live swap, or by a warm restart where the set-up cannot be replayed.
"""

import signal

from torchpass_hpc.wire import messages as m
from torchpass_launcher import wording
from torchpass_launcher.coordinator import coverage, describe, fetching, queue_spares, workers
from torchpass_launcher.coordinator.job import Job, Phase
from torchpass_launcher.coordinator.node import Node, best_first
from torchpass_launcher.coordinator.procedure import (
    Attempt,
    AttemptFailed,
    Interrupted,
    Pause,
    PhaseTimer,
    Procedure,
    stop_at_boundary,
)
from torchpass_launcher.coordinator.workers import Pairs
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.findings import Finding

_MAX_BACKOFF = 64
_URGENCY = ("down", "fail", "signal", "health", "drain", "reboot", "maintenance", "expiry", "migrate")
_IMPORT_TIME = 5.0
SIGNAL_SPREAD = 1.0
"""How long a signal that was meant for the whole job may take to reach a second node."""

_NO_SPARE = "no spare is left. Ask for more nodes and hold them back with --spares"


class Move:
    """One attempt to move the ranks of some nodes to spares while the job runs."""

    def __init__(self, job: Job, pairs: Pairs) -> None:
        self._job = job
        self._limits = job.settings.move
        self._pairs = pairs
        self._leavers = [leaver for leaver, _ in pairs]
        self._spares = [spare for _, spare in pairs]
        self._survivors = [node for node in job.training() if node not in self._leavers]
        self._slots = {spare.name: leaver.slot for leaver, spare in pairs if leaver.slot}
        self._details = {leaver: _details(leaver, spare, describe.trigger(leaver)) for leaver, spare in pairs}
        self._phases = PhaseTimer(job)
        self._fetched: dict[str, p.Fetched] = {}
        self._overdue: workers.SetupOverdue | None = None
        self._attempt: Attempt

    def run(self) -> Procedure[None]:
        """Ends with the ranks moved, or with the job training where it was."""
        job = self._job
        for leaver, spare in self._pairs:
            taken = describe.ranks(self._slots[spare.name])
            cause = describe.why_leaving(leaver)
            reason = f"{cause}: preparing {spare.name} to take {taken}"
            job.log("move_started", reason, cause=cause, **self._details[leaver])
        obstacle = job.protection().reason or job.setup.not_alone
        try:
            if not obstacle:
                try:
                    yield from self._swap_live()
                    return
                except AttemptFailed as error:
                    if not error.restart_would_help:
                        raise
                    obstacle = str(error)
                    self._overdue = error if isinstance(error, workers.SetupOverdue) else None
                    self._cancel()
                    yield from workers.wait_for_exits(job, self._spares)
            job.log("live_swap_ruled_out", f"all ranks will restart from memory (warm restart): {obstacle}")
            yield from self._restart_warm()
        except AttemptFailed as error:
            self._cancel()
            self._give_up(error)

    def _swap_live(self) -> Procedure[None]:
        attempt, limits = self._begin(), self._limits
        members = [*self._survivors, *self._spares]
        store = yield from workers.open_store(attempt, self._first_node())
        yield from fetching.fetch(attempt, self._sources(None), is_move=True, timeout=limits.prepare_timeout)
        ranks = {name: slot.ranks for name, slot in self._slots.items()}
        workers.start(attempt, ranks, store, "live", self._slots)
        yield from workers.wait_until_prepared(attempt, self._spares, is_training=True)
        moved = tuple(rank for each in ranks.values() for rank in each)
        self._job.send(members, m.Connect(attempt.number, store, "early", moved))
        yield from attempt.gather(members, m.Connected, limits.pause_timeout, "connect")
        pause = yield from self._pause_and_transfer(self._leavers, store)
        connect = m.Connect(attempt.number, store, "late")
        yield from workers.swap_in(attempt, pause.mark, self._phases, self._spares, members, connect)
        workers.reassign(self._pairs)
        workers.commit(attempt, pause.mark.boundary, is_move=True)
        yield from workers.confirm(attempt, self._phases)
        self._report(pause, "live_swap")
        _dismiss(attempt, self._leavers)

    def _restart_warm(self) -> Procedure[None]:
        job, before, attempt = self._job, self._job.training(), self._begin()
        pause = yield from self._pause_and_transfer(before)
        # Every snapshot is now where it will be needed. From here there is no way back.
        workers.reassign(self._pairs)
        if (yield from _restart_paused(attempt, before, pause, self._phases, self._overdue)):
            self._report(pause, "warm_restart")
            return
        for leaver in self._leavers:
            cut_short = f"{leaver.name} is vacated, but a failure has cut into the warm restart"
            job.answer(leaver, 1, job.no_warm_restart or cut_short)

    def _begin(self) -> Attempt:
        self._attempt = Attempt(self._job, self._spares, yields=True)
        return self._attempt

    def _first_node(self) -> Node:
        first = self._job.training()[0]
        return next((spare for leaver, spare in self._pairs if leaver is first), first)

    def _sources(self, mark: m.SnapshotId | None) -> fetching.Sources:
        """With no mark: of the set-up records."""
        return {
            spare.name: [
                p.Source(p.BlobKey(rank, mark.boundary if mark else None), mark, leaver.addresses)
                for rank in self._slots[spare.name].ranks
            ]
            for leaver, spare in self._pairs
        }

    def _pause_and_transfer(self, saving: list[Node], store: m.Address | None = None) -> Procedure[Pause]:
        self._phases.end("prepare")
        pause = yield from _pause(self._attempt, saving, self._phases)
        self._fetched = yield from fetching.fetch(
            self._attempt, self._sources(pause.mark), store, is_move=True
        )
        self._phases.end("transfer")
        return pause

    def _cancel(self) -> None:
        self._job.send([*self._job.training(), *self._spares], m.Cancel(self._attempt.number))
        workers.order_stop(self._job, [node for node in self._spares if node.has_workers], signal.SIGKILL)

    def _give_up(self, error: AttemptFailed) -> None:
        job = self._job
        for leaver, spare in self._pairs:
            reason = f"the move of {leaver.name} to {spare.name} is cancelled: {error}"
            if not isinstance(error, Interrupted):
                delay = self._limits.retry_interval * min(2**leaver.failed_attempts, _MAX_BACKOFF)
                leaver.retry_at = job.now + delay
                leaver.failed_attempts += 1
                spare.failed_attempts += 1
                reason += ". Training goes on" + (
                    f"; next try in {delay:g} s" if leaver.flag or leaver.worst_finding else ""
                )
                job.answer(leaver, 1, reason)
            job.warn("move_cancelled", reason, **self._details[leaver])

    def _report(self, pause: Pause, rung: str) -> None:
        how = " by a warm restart" if rung == "warm_restart" else ""
        for leaver, spare in self._pairs:
            ranks = describe.ranks(self._slots[spare.name])
            what = f"{ranks} moved {leaver.name} -> {spare.name} at step {pause.mark.step}{how}"
            fetched = self._fetched[spare.name]
            reason = _log_finished(self._job, what, self._details[leaver], rung, pause, self._phases, fetched)
            self._job.answer(leaver, 0, reason)


def gpu_swaps_due(job: Job) -> dict[Node, Finding]:
    """The nodes whose workers still run on a GPU that has been replaced."""
    if job.settings.health.log_only:
        return {}
    return {
        node: finding
        for node in job.training()
        for finding in node.confirmed.values()
        if finding.is_replaced and job.now >= node.retry_at
    }


def swap_gpus(job: Job, swaps: dict[Node, Finding]) -> Procedure[None]:
    """A rank's new process cannot be prepared beside its old one, so the job waits for a set-up in any case.

    It is a warm restart, then, which also lets NCCL find the node's links anew.
    """
    attempt, training, phases = Attempt(job, yields=True), job.training(), PhaseTimer(job)
    details = {node: _details(node, node, "health") for node in swaps}
    for node, finding in swaps.items():
        cause = f"{node.name}: {finding.text}"
        reason = f"{cause}: its ranks restart from memory, with a spare GPU"
        job.log("move_started", reason, cause=cause, **details[node])
    try:
        pause = yield from _pause(attempt, training, phases)
    except AttemptFailed as error:
        job.send(training, m.Cancel(attempt.number))
        for node in swaps:
            if not isinstance(error, Interrupted):
                node.retry_at = job.now + job.settings.move.retry_interval
            reason = f"the change of GPUs on {node.name} is cancelled: {error}"
            job.warn("move_cancelled", reason, **details[node])
        return
    if (yield from _restart_paused(attempt, job.training(), pause, phases)):
        for node in swaps:
            what = f"{node.name} goes on with a spare GPU at step {pause.mark.step}, by a warm restart"
            _log_finished(job, what, details[node], "warm_restart", pause, phases)


def _pause(attempt: Attempt, saving: list[Node], phases: PhaseTimer) -> Procedure[Pause]:
    pause = yield from stop_at_boundary(attempt, saving, attempt.job.settings.move.pause_timeout)
    phases.end("agree", at=pause.since)
    phases.end("save")
    return pause


def _restart_paused(
    paused: Attempt,
    nodes: list[Node],
    pause: Pause,
    phases: PhaseTimer,
    overdue: workers.SetupOverdue | None = None,
) -> Procedure[bool]:
    """Lets the workers on `nodes` go, and restarts warm. False if a recovery has to take over."""
    job = paused.job
    job.enter(Phase.RESTARTING)
    job.snapshots.paused_at = pause.mark
    _dismiss(paused, nodes)
    yield from workers.wait_until_stopped(job, nodes)
    try:
        attempt = yield from workers.restart_warm(job, pause.mark, phases, overdue)
    except Interrupted:
        return False
    except AttemptFailed as error:
        job.no_warm_restart = f"the warm restart has failed: {error}"
        return False
    yield from workers.confirm(attempt, phases)
    return True


def _dismiss(paused: Attempt, nodes: list[Node]) -> None:
    paused.job.send(nodes, m.Leave(paused.number))
    workers.order_stop(paused.job, nodes, signum=0)


def _details(node: Node, to: Node, trigger: str) -> dict[str, object]:
    assert node.slot
    return {"node": node.name, "to": to.name, "ranks": list(node.slot.ranks), "trigger": trigger}


def _log_finished(
    job: Job,
    what: str,
    details: dict[str, object],
    rung: str,
    pause: Pause,
    phases: PhaseTimer,
    fetched: p.Fetched | None = None,
) -> str:
    """Returns the line. Nothing is fetched for a change of GPUs."""
    paused = job.now - pause.since
    carried, transfer = fetching.summarise([fetched] if fetched else [])
    left = f"{wording.count(len(job.spares()), 'spare')} left"
    reason = "; ".join([what, f"paused {paused:.2f} s", *carried, "no step redone", left])
    job.log(
        "move_finished",
        reason,
        **details,
        rung=rung,
        generation=job.generation,
        step=pause.mark.step,
        steps_redone=0,
        pause_seconds=round(paused, 4),
        phases=phases.seconds,
        **transfer,
    )
    return reason


def check_request(job: Job, request: p.Migrate) -> str:
    """What is wrong with it, if anything."""
    node = job.nodes.get(request.node)
    if not (node and node.slot):
        training = wording.names(each.name for each in job.training())
        return (
            f"{request.node} holds no ranks of job {job.spec.job_id}. Name one of {training or 'its nodes'}."
        )
    if node.request:
        return f"{request.node} is already being moved. Wait for that move."
    spares = [spare.name for spare in job.spares(node)]
    if request.to and request.to not in spares:
        choice = f"Name one of {wording.names(spares)}." if spares else "It has none left."
        if any(spare.name == request.to for spare in job.spares()):
            return f"{request.to} has another GPU model than {request.node}. {choice}"
        return f"{request.to} is not a healthy spare of job {job.spec.job_id}. {choice}"
    if not (spares or queue_spares.is_expected(job, node)):
        return f"{request.node} keeps {describe.ranks(node.slot)}: {_no_spare(job, node, job.spares())}."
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
                _turn_down(job, leaver, _no_spare(job, leaver, left))
            continue
        left.remove(spare)
        if not spare.has_workers:
            pairs.append((leaver, spare))
    return pairs


def explain_staying(job: Job) -> None:
    """For when the script cannot be moved. One that is still starting, or ending, needs no advice."""
    protection = job.protection()
    for leaver in sorted(leavers(job), key=_urgency):
        if protection.level == "refused":
            _turn_down(job, leaver, protection.reason)
        elif protection.level == "absent" and job.now >= job.started_at + _IMPORT_TIME:
            _turn_down(job, leaver, coverage.why_absent(job, protection))
        elif protection.level == "over":
            job.answer(leaver, 1, "the script has left its step loop, so there is nothing to move")


def _urgency(node: Node) -> tuple[int, tuple[bool, int]]:
    """A node that is both sick and drained goes by the worse of the two."""
    triggers = [describe.trigger(node), *(["health"] if node.worst_finding else [])]
    return min(map(_URGENCY.index, triggers)), node.worst_finding.urgency if node.worst_finding else (True, 0)


def _no_spare(job: Job, leaver: Node, left: list[Node]) -> str:
    if left:
        return f"no spare has its GPU model, {leaver.health.model}. Ask for one model, with --constraint"
    return "the spares are flagged too" if job.standbys() else _NO_SPARE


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
