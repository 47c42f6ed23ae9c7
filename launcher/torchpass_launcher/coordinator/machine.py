"""The state machine: keeps the picture of the job up to date, and feeds events to the running procedure."""

import signal

from torchpass_hpc.wire import messages as m
from torchpass_launcher.coordinator import (
    budget,
    exit_hangs,
    flags,
    health,
    lifecycle,
    membership,
    migration,
    queue_spares,
    release,
    retention,
    storing,
)
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator.job import Fault, Job, JobSpec, Phase
from torchpass_launcher.protocol import messages as p

_SIGNAL_BURST = 5.0
_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
_LAUNCHER = ""
_PLAIN_REPLIES = frozenset(
    {m.ReadyToAbort, p.Halted, m.EarliestStop, m.Stopped, m.Restored, m.Connected, m.Resumed}
)
"""They come from every node, and concern only the procedure."""


class Coordinator:
    """Takes one event at a time, and returns the actions that follow from it. It does no I/O.

    It owns the `Job` and the running procedure. The leader's agent calls it, and so does the simulation.
    """

    def __init__(self, spec: JobSpec, claim: p.Claim, now: float) -> None:
        self.job = Job(spec, claim, now)
        self.job.leadership.lease = membership.LEASE * spec.settings.heartbeat.timeout
        self.job.leadership.own_lease_ends = now + self.job.leadership.lease
        self.has_ended = False
        self._bursts: dict[int, tuple[float, set[str]]] = {}
        self._requests: list[e.Requested] = []
        self._unrecorded: list[e.Action] = []
        self._procedure = lifecycle.run(self.job)
        next(self._procedure)

    def handle(self, event: e.Event, now: float, slept: float = 0.0) -> list[e.Action]:
        """`slept` is all the time in which the coordinator has not run, and which `now` leaves out."""
        job = self.job
        job.now, job.leadership.real_time, job.actions = now, now + slept, []
        if self.has_ended or not (self._hear(event) if type(event) is e.Heard else self._absorb(event)):
            return job.actions
        if job.leadership.is_lost:
            self.has_ended = True
            return [e.StepDown()]
        # Before the procedure, which must find a lost node fenced out or about to be.
        if not isinstance(event, e.Heard):
            membership.renew_claim(job)
        try:
            self._procedure.send(event)
        except StopIteration as stop:
            self._end(stop.value)
        if isinstance(event, e.Tick) and not self.has_ended:
            release.release_lost(job)
            queue_spares.review(job)
        return self._hold_back_records(job.actions)

    def _hold_back_records(self, actions: list[e.Action]) -> list[e.Action]:
        """While a claim is open the term may be another's, who then keeps the record alone."""
        if self.job.open_claims and not self.has_ended:
            self._unrecorded += [action for action in actions if isinstance(action, e.Log)]
            return [action for action in actions if not isinstance(action, e.Log)]
        if not self._unrecorded:
            return actions
        actions, self._unrecorded = self._unrecorded + actions, []
        return actions

    def _end(self, ending: lifecycle.Ending) -> None:
        job, self.has_ended = self.job, True
        for asked in self._requests:
            job.actions.append(
                e.Answer(asked.ticket, p.Outcome(1, "the job has ended or changed hands first"))
            )
        storing.close(job)
        if isinstance(ending, p.HandOver):
            job.actions.append(e.Resign(ending))
            return
        for node in job.nodes.values():
            job.answer(node, 1, f"the job ended first: {ending.reason}")
        queue_spares.close(job)
        details = {"status": ending.status, "ended_by": ending.ended_by}
        is_error = ending.status and ending.ended_by != "requeue"
        job.actions.append(e.Log("job_ended", ending.reason, "error" if is_error else "quiet", details))
        members = tuple(node.name for node in job.present())
        job.actions.append(e.Finish(ending, members, release.leaves_srun_waiting(job)))

    def _absorb(self, event: e.Event) -> bool:
        """Whether the procedure needs to hear of it."""
        job = self.job
        match event:
            case e.Joined(hello):
                return membership.join(job, hello)
            case e.Disconnected(name) if name in job.nodes:
                membership.take_hang_up(job, job.nodes[name])
            case e.Tick():
                membership.check_silence(job)
                membership.renew_own_lease(job)
                health.find_stragglers(job)
                retention.expire_pin(job)
                exit_hangs.review(job)
                health.review(job)
                self._check_leavers()
                self._take_requests()
            case e.Claimed(is_ours):
                job.settle_claim(is_ours)
            case e.JobQueried():
                job.facts = event.facts or job.facts
                release.take_facts(job, event)
                storing.take_facts(job, event.facts)
            case e.Polled():
                flags.take_poll(job, event)
            case e.Released():
                release.take_result(job, event)
            case e.SparesArranged():
                queue_spares.take_report(job, event)
            case e.Requested():
                self._requests.append(event)
                self._take_requests()
            case e.StoreRequested(ticket, request):
                who = "an administrator" if request.by_admin else "the job's owner"
                what = "a requeue" if request.requeue else "a snapshot"
                storing.request(job, f"{who} has asked for {what}", request.requeue, ticket)
            case p.Signalled(signum):
                stops_job = signum in job.first.stop_signals if job.nodes else signum not in _WARNINGS
                self._take_signal(_LAUNCHER, signum, stops_job)
            case e.Rejected(reason):
                job.problem = job.problem or reason
        return True

    def _take_requests(self) -> None:
        """Not just after a hand-over, when a node that seems to be missing may still be on its way."""
        job = self.job
        while self._requests and job.phase is not Phase.REJOINING:
            asked = self._requests.pop(0)
            if problem := migration.check_request(job, asked.request):
                job.actions.append(e.Answer(asked.ticket, p.Outcome(2, problem)))
            else:
                job.nodes[asked.request.node].request = asked

    def _hear(self, heard: e.Heard) -> bool:
        """Whether the procedure needs to hear of it."""
        job, message = self.job, heard.message
        if (node := job.nodes.get(heard.node)) is None or node.is_gone:
            return False
        node.heard_at = job.now
        if type(message) in _PLAIN_REPLIES:
            return True
        match message:
            case p.Heartbeat():
                membership.take_heartbeat(job, node, message)
                return False
            case m.ComputeTime():
                node.pace = message.seconds
                return False
            case m.SnapshotOffer():
                budget.take_offer(job, node, message)
                return False
            case m.SnapshotDone():
                had_none = job.budget.complete is None
                health.compare_replicas(job, budget.take_report(job, node, message))
                return had_none
            case m.SmallReport():
                budget.take_small_report(job, node, message)
                return False
            case p.AgentStatus():
                membership.take_agent_status(job, node, message)
                if node.confirmed:
                    health.review(job)
            case m.Notice(text, topic):
                if job.is_news(topic or text):
                    job.warn("notice", text, node=node.name)
            case m.Fault(rank, kind, text) if node.slot or (
                job.phase is Phase.REJOINING and node.agent_status.slot
            ):
                job.faults.append(Fault(node.name, rank, kind, text))
                if node.confirmed:
                    health.review(job)
            case p.Health():
                health.take_report(job, node, message)
                if message.taint:
                    health.review(job)
            case m.LoopEnded(loop):
                membership.note_loop_end(job, node, loop)
            case m.Prepared(attempt):
                node.prepared_in = max(attempt, node.prepared_in)
            case m.Refused(attempt):
                node.refused_in = max(attempt, node.refused_in)
            case p.WorkersStopped():
                node.has_workers = False
            case p.Signalled(signum):
                self._take_signal(node.name, signum, signum in node.hello.stop_signals)
        return True

    def _take_signal(self, source: str, signum: int, stops_job: bool) -> None:
        """Slurm sends one signal to every node, and the ranks are to get it once."""
        job = self.job
        if not stops_job:
            if not (job.generation or job.is_successor):
                return  # It would kill the first workers before they had their handlers.
            since, sources = self._bursts.get(signum, (0.0, {source}))
            if source in sources or job.now > since + _SIGNAL_BURST:
                self._bursts[signum] = (job.now, {source})
                job.signals.append(signum)
            else:
                sources.add(source)
        elif job.stop_signal or (source in job.nodes and job.nodes[source].terminated):
            return
        elif source == _LAUNCHER or not job.generation or any(node.terminated for node in job.present()):
            job.stop_signal = signum
        elif not job.nodes[source].slot or (job.is_movable() and job.spares(job.nodes[source])):
            job.nodes[source].terminated = (signum, job.now)
        else:
            job.stop_signal = signum

    def _check_leavers(self) -> None:
        job = self.job
        for node in job.training():
            if node.terminated and job.now > node.terminated[1] + node.hello.grace:
                job.stop_signal = job.stop_signal or node.terminated[0]
