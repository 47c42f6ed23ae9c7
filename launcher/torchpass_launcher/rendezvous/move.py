"""The announced move: a live swap, or a warm restart where the set-up cannot be replayed."""

import signal
from dataclasses import dataclass, field

from torchpass_hpc.wire import messages as m
from torchpass_launcher.rendezvous import protocol as p
from torchpass_launcher.rendezvous import wording, workers
from torchpass_launcher.rendezvous.boundary import Pause, stop_at_boundary
from torchpass_launcher.rendezvous.job import Job, Node
from torchpass_launcher.rendezvous.waiting import Attempt, Interrupted, Procedure, Setback
from torchpass_launcher.rendezvous.workers import Pairs

_MAX_BACKOFF = 64


@dataclass
class _Progress:
    """Times the phases of a move, each from the end of the one before."""

    job: Job
    mark: float
    phases: dict[str, float] = field(default_factory=dict)
    fetched: dict[str, p.Fetched] = field(default_factory=dict)

    def end(self, phase: str, at: float | None = None) -> None:
        at = self.job.now if at is None else at
        self.phases[phase] = round(self.phases.get(phase, 0.0) + at - self.mark, 4)
        self.mark = at


class Move:
    def __init__(self, job: Job, pairs: Pairs) -> None:
        self._job = job
        self._limits = job.settings.move
        self._pairs = pairs
        self._leavers = [leaver for leaver, _ in pairs]
        self._spares = [spare for _, spare in pairs]
        self._survivors = [node for node in job.training() if node not in self._leavers]
        self._seats = {spare.name: leaver.seat for leaver, spare in pairs if leaver.seat}
        self._triggers = {leaver.name: wording.trigger(leaver) for leaver in self._leavers}
        self._progress = _Progress(job, job.now)
        self._attempt: Attempt

    def run(self) -> Procedure[None]:
        """Ends with the ranks moved, or with the job training where it was."""
        job = self._job
        for leaver, spare in self._pairs:
            taken = wording.ranks(self._seats[spare.name])
            reason = f"{wording.why_leaving(leaver)}: preparing {spare.name} to take {taken}"
            job.log("move_started", reason, **self._details(leaver, spare))
        obstacle = job.coverage().reason
        try:
            if not obstacle:
                try:
                    yield from self._swap_live()
                    return
                except Setback as setback:
                    if not setback.restart_would_help:
                        raise
                    obstacle = str(setback)
                    self._cancel()
                    yield from workers.wait_until_stopped(job, self._spares)
            job.log("live_swap_ruled_out", f"all ranks will restart from memory (warm restart): {obstacle}")
            yield from self._restart_warm()
        except Setback as setback:
            self._cancel()
            self._give_up(setback)

    def _swap_live(self) -> Procedure[None]:
        attempt, limits = self._begin(), self._limits
        members = [*self._survivors, *self._spares]
        store = yield from workers.open_store(attempt, self._first_node())
        yield from self._fetch("record", limits.prepare_timeout)
        workers.start(attempt, self._seats, store, "live")
        yield from attempt.gather(self._spares, m.Prepared, limits.prepare_timeout, "finish the set-up")
        self._job.send(members, m.Connect(attempt.number, store, late=False))
        yield from attempt.gather(members, m.Connected, limits.pause_timeout, "connect")
        self._progress.end("prepare")
        pause = yield from self._pause_and_transfer(self._leavers)
        self._job.send(self._spares, m.Restore(attempt.number))
        yield from attempt.gather(self._spares, m.Restored, limits.pause_timeout, "load the state")
        self._progress.end("restore")
        self._job.send(members, m.Connect(attempt.number, store, late=True))
        yield from attempt.gather(members, m.Connected, limits.pause_timeout, "connect")
        workers.reseat(self._pairs)
        yield from self._resume(pause, "live_swap")
        self._dismiss(self._leavers)

    def _restart_warm(self) -> Procedure[None]:
        job, attempt = self._job, self._begin()
        before = job.training()
        store = yield from workers.open_store(attempt, self._first_node())
        self._progress.end("prepare")
        pause = yield from self._pause_and_transfer(before)
        # Every snapshot is now where it will be needed. From here there is no way back.
        attempt.is_optional = False
        workers.reseat(self._pairs)
        self._dismiss(before)
        yield from workers.wait_until_stopped(job, before)
        try:
            if job.is_troubled:
                raise Interrupted("the job is stopping")
            training = job.training()
            workers.start(attempt, {node.name: node.seat for node in training if node.seat}, store, "warm")
            yield from attempt.gather(training, m.Restored, self._limits.prepare_timeout, "load the state")
        except Setback as setback:
            yield from self._restart_cold(str(setback))
            return
        self._progress.end("restore")
        yield from self._resume(pause, "warm_restart")

    def _restart_cold(self, cause: str) -> Procedure[None]:
        job = self._job
        if job.loss or job.stop_signal:
            return
        reason = f"the warm restart failed, so the script starts over from its own checkpoint: {cause}"
        job.warn("restart", reason, rung="cold_restart")
        for leaver in self._leavers:
            job.answer(leaver, 1, reason)
        yield from workers.stop_all(job, signal.SIGKILL)
        job.needs_start = True

    def _begin(self) -> Attempt:
        self._attempt = Attempt(self._job, self._spares)
        self._attempt.is_optional = True
        return self._attempt

    def _first_node(self) -> Node:
        first = self._job.training()[0]
        return next((spare for leaver, spare in self._pairs if leaver is first), first)

    def _fetch(self, kind: m.PieceKind, timeout: float) -> Procedure[dict[str, p.Fetched]]:
        for leaver, spare in self._pairs:
            ranks = tuple(self._seats[spare.name].ranks)
            self._job.send([spare], p.Fetch(self._attempt.number, kind, ranks, leaver.addresses))
        return (yield from self._attempt.gather(self._spares, p.Fetched, timeout, f"fetch the {kind}"))

    def _pause_and_transfer(self, saving: list[Node]) -> Procedure[Pause]:
        pause = yield from stop_at_boundary(self._attempt, saving, self._limits.pause_timeout)
        self._progress.end("agree", at=pause.since)
        self._progress.end("save")
        self._progress.fetched = yield from self._fetch("snapshot", self._limits.pause_timeout)
        self._progress.end("transfer")
        return pause

    def _resume(self, pause: Pause, rung: str) -> Procedure[None]:
        job, attempt = self._job, self._attempt
        attempt.is_optional = False
        workers.commit(attempt)
        try:
            yield from attempt.gather(job.training(), m.Resumed, self._limits.pause_timeout, "resume")
        except Interrupted:
            return
        except Setback as setback:
            job.loss = str(setback)
            return
        self._progress.end("reconnect")
        for leaver, spare in self._pairs:
            self._report(leaver, spare, pause, rung)

    def _dismiss(self, nodes: list[Node]) -> None:
        self._job.send(nodes, m.Leave(self._attempt.number))
        workers.order_stop(self._job, nodes, signum=0)

    def _cancel(self) -> None:
        self._job.send([*self._job.training(), *self._spares], m.Cancel(self._attempt.number))
        workers.order_stop(self._job, [node for node in self._spares if node.has_workers], signal.SIGKILL)

    def _give_up(self, setback: Setback) -> None:
        job = self._job
        for leaver, spare in self._pairs:
            reason = f"the move of {leaver.name} to {spare.name} is cancelled: {setback}"
            if not isinstance(setback, Interrupted):
                delay = self._limits.retry_interval * min(2**leaver.setbacks, _MAX_BACKOFF)
                leaver.retry_at = job.now + delay
                leaver.setbacks += 1
                spare.setbacks += 1
                reason += ". Training goes on" + (f"; next try in {delay:g} s" if leaver.flag else "")
                job.answer(leaver, 1, reason)
            job.warn("move_cancelled", reason, **self._details(leaver, spare))

    def _report(self, leaver: Node, spare: Node, pause: Pause, rung: str) -> None:
        job, fetched = self._job, self._progress.fetched[spare.name]
        paused = job.now - pause.since
        rate = fetched.size / max(fetched.seconds, 1e-6)
        ranks = wording.ranks(self._seats[spare.name])
        reason = (
            f"{ranks} moved {leaver.name} -> {spare.name} at step {pause.step}"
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
            step=pause.step,
            steps_redone=0,
            pause_seconds=round(paused, 4),
            phases=self._progress.phases,
            bytes=fetched.size,
            bytes_per_second=round(rate),
            interface=fetched.interface,
        )
        job.answer(leaver, 0, reason)

    def _details(self, leaver: Node, spare: Node) -> dict[str, object]:
        ranks = list(self._seats[spare.name].ranks)
        return {"node": leaver.name, "to": spare.name, "ranks": ranks, "trigger": self._triggers[leaver.name]}
