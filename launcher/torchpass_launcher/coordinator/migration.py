"""The announced move: a live swap, or a warm restart where the set-up cannot be replayed."""

import signal

from torchpass_hpc.wire import messages as m
from torchpass_launcher import wording
from torchpass_launcher.coordinator import describe, setup_wait, workers
from torchpass_launcher.coordinator.boundary import Pause, stop_at_boundary
from torchpass_launcher.coordinator.job import Job, Phase
from torchpass_launcher.coordinator.node import Node
from torchpass_launcher.coordinator.phase_timer import Phases
from torchpass_launcher.coordinator.procedure import Attempt, AttemptFailed, Interrupted, Procedure
from torchpass_launcher.coordinator.workers import Pairs
from torchpass_launcher.protocol import messages as p

_MAX_BACKOFF = 64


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
        self._triggers = {leaver.name: describe.trigger(leaver) for leaver in self._leavers}
        self._phases = Phases(job)
        self._fetched: dict[str, p.Fetched] = {}
        self._overdue: setup_wait.SetupOverdue | None = None
        self._attempt: Attempt

    def run(self) -> Procedure[None]:
        """Ends with the ranks moved, or with the job training where it was."""
        job = self._job
        for leaver, spare in self._pairs:
            taken = describe.ranks(self._slots[spare.name])
            cause = describe.why_leaving(leaver)
            reason = f"{cause}: preparing {spare.name} to take {taken}"
            job.log("move_started", reason, cause=cause, **self._details(leaver, spare))
        obstacle = job.coverage().reason or job.setup.not_alone
        try:
            if not obstacle:
                try:
                    yield from self._swap_live()
                    return
                except AttemptFailed as error:
                    if not error.restart_would_help:
                        raise
                    obstacle = str(error)
                    self._overdue = error if isinstance(error, setup_wait.SetupOverdue) else None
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
        yield from self._fetch(None, limits.prepare_timeout)
        ranks = {name: slot.ranks for name, slot in self._slots.items()}
        workers.start(attempt, ranks, store, "live", self._slots)
        yield from setup_wait.wait_until_prepared(attempt, self._spares, is_training=True)
        self._job.send(members, m.Connect(attempt.number, store, "early"))
        yield from attempt.gather(members, m.Connected, limits.pause_timeout, "connect")
        pause = yield from self._pause_and_transfer(self._leavers)
        self._job.send(self._spares, m.Restore(attempt.number, pause.mark.boundary))
        yield from attempt.gather(self._spares, m.Restored, limits.pause_timeout, "load the state")
        self._phases.end("restore")
        self._job.send(members, m.Connect(attempt.number, store, "late"))
        yield from attempt.gather(members, m.Connected, limits.pause_timeout, "connect")
        workers.reassign(self._pairs)
        yield from self._resume(attempt, pause, "live_swap")
        self._dismiss(self._leavers)

    def _restart_warm(self) -> Procedure[None]:
        job, before = self._job, self._job.training()
        self._begin()
        pause = yield from self._pause_and_transfer(before)
        # Every snapshot is now where it will be needed. From here there is no way back.
        workers.reassign(self._pairs)
        job.enter(Phase.RESTARTING)
        job.snapshots.paused_at = pause.mark
        self._dismiss(before)
        yield from workers.wait_until_stopped(job, before)
        began, limit = job.now, setup_wait.patience(job)
        try:
            attempt = yield from workers.start_warm(job, pause.mark)
        except Interrupted:
            for leaver in self._leavers:
                job.answer(
                    leaver, 1, f"{leaver.name} is vacated, but a failure has cut into the warm restart"
                )
        except AttemptFailed as error:
            job.no_warm_restart = f"the warm restart has failed: {error}"
            for leaver in self._leavers:
                job.answer(leaver, 1, job.no_warm_restart)
        else:
            if self._overdue:
                setup_wait.remember(job, self._overdue, limit, job.now - began)
            self._phases.end("restore")
            yield from self._resume(attempt, pause, "warm_restart")

    def _begin(self) -> Attempt:
        self._attempt = Attempt(self._job, self._spares, yields=True)
        return self._attempt

    def _first_node(self) -> Node:
        first = self._job.training()[0]
        return next((spare for leaver, spare in self._pairs if leaver is first), first)

    def _fetch(self, mark: m.Mark | None, timeout: float) -> Procedure[dict[str, p.Fetched]]:
        for leaver, spare in self._pairs:
            wants = [
                p.BlobKey(rank, mark.boundary if mark else None) for rank in self._slots[spare.name].ranks
            ]
            sources = tuple(p.Source(want, mark, leaver.addresses) for want in wants)
            self._job.send([spare], p.Fetch(self._attempt.number, sources))
        return (yield from self._attempt.gather(self._spares, p.Fetched, timeout, "fetch the state"))

    def _pause_and_transfer(self, saving: list[Node]) -> Procedure[Pause]:
        self._phases.end("prepare")
        pause = yield from stop_at_boundary(self._attempt, saving, self._limits.pause_timeout)
        self._phases.end("agree", at=pause.since)
        self._phases.end("save")
        self._fetched = yield from self._fetch(pause.mark, self._limits.pause_timeout)
        self._phases.end("transfer")
        return pause

    def _resume(self, attempt: Attempt, pause: Pause, rung: str) -> Procedure[None]:
        workers.commit(attempt, pause.mark.boundary)
        yield from workers.confirm(attempt)
        self._phases.end("reconnect")
        for leaver, spare in self._pairs:
            self._report(leaver, spare, pause, rung)

    def _dismiss(self, nodes: list[Node]) -> None:
        self._job.send(nodes, m.Leave(self._attempt.number))
        workers.order_stop(self._job, nodes, signum=0)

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
            job.warn("move_cancelled", reason, **self._details(leaver, spare))

    def _report(self, leaver: Node, spare: Node, pause: Pause, rung: str) -> None:
        job, fetched = self._job, self._fetched[spare.name]
        paused = job.now - pause.since
        rate = fetched.size / max(fetched.seconds, 1e-6)
        ranks = describe.ranks(self._slots[spare.name])
        reason = (
            f"{ranks} moved {leaver.name} -> {spare.name} at step {pause.mark.step}"
            f"{' by a warm restart' if rung == 'warm_restart' else ''}; paused {paused:.2f} s; "
            f"{wording.size(fetched.size)} over {fetched.interface} at {wording.size(rate)}/s; "
            f"no step redone; {wording.count(len(job.spares()), 'spare')} left"
        )
        job.log(
            "move_finished",
            reason,
            **self._details(leaver, spare),
            rung=rung,
            generation=job.generation,
            step=pause.mark.step,
            steps_redone=0,
            pause_seconds=round(paused, 4),
            phases=self._phases.seconds,
            bytes=fetched.size,
            bytes_per_second=round(rate),
            interface=fetched.interface,
        )
        job.answer(leaver, 0, reason)

    def _details(self, leaver: Node, spare: Node) -> dict[str, object]:
        ranks = list(self._slots[spare.name].ranks)
        return {"node": leaver.name, "to": spare.name, "ranks": ranks, "trigger": self._triggers[leaver.name]}
