"""The state machine: keeps the picture of the job up to date, and feeds events to the running procedure."""

import signal

from torchpass_hpc.wire import messages as m
from torchpass_launcher.rendezvous import departures, forming, lifecycle, releasing, wording
from torchpass_launcher.rendezvous import events as e
from torchpass_launcher.rendezvous import protocol as p
from torchpass_launcher.rendezvous.job import Failure, Job, Node, Plan

_SIGNAL_BURST = 5.0
_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
_LAUNCHER = ""


class Coordinator:
    def __init__(self, plan: Plan, host: str, term: int, now: float) -> None:
        self.job = Job(plan, host, term, now)
        self.has_ended = False
        self._bursts: dict[int, tuple[float, set[str]]] = {}
        self._requests: list[e.Requested] = []
        self._rejoined_by = now + (plan.settings.heartbeat.timeout if term else 0)
        self._procedure = lifecycle.run(self.job)
        next(self._procedure)

    def handle(self, event: e.Event, now: float) -> list[e.Action]:
        job = self.job
        job.now, job.actions = now, []
        if not self.has_ended and self._absorb(event):
            try:
                self._procedure.send(event)
            except StopIteration as stop:
                self._end(stop.value)
        return job.actions

    def _end(self, ending: lifecycle.Ending) -> None:
        job, self.has_ended = self.job, True
        for waiting in self._requests:
            job.actions.append(e.Answer(waiting.ticket, p.Outcome(1, "the job is changing. Try again.")))
        if isinstance(ending, p.HandOver):
            job.actions.append(e.Resign(ending))
            return
        for node in job.nodes.values():
            job.answer(node, 1, f"the job ended first: {ending.reason}")
        details = {"status": ending.status}
        job.actions.append(e.Log("job_ended", ending.reason, "error" if ending.status else "quiet", details))
        job.actions.append(e.Finish(ending))

    def _absorb(self, event: e.Event) -> bool:
        """Whether the procedure needs to hear of it."""
        job = self.job
        match event:
            case e.Heard(name, message):
                node = job.nodes.get(name)
                return node is not None and not node.is_gone and self._hear(node, message)
            case e.Joined(hello):
                return self._join(hello)
            case e.Disconnected(name) if name in job.nodes:
                self._lose(job.nodes[name], "its agent has gone")
            case e.Tick():
                self._check_silence()
                self._take_requests()
            case e.Polled():
                self._take_flags(event)
            case e.Released():
                releasing.take_result(job, event)
            case e.Requested():
                self._requests.append(event)
                self._take_requests()
            case e.LauncherSignalled(signum):
                stops_job = signum in job.first.stop_signals if job.nodes else signum not in _WARNINGS
                self._take_signal(_LAUNCHER, signum, stops_job)
            case e.Rejected(reason):
                job.problem = job.problem or reason
        return True

    def _take_requests(self) -> None:
        """Just after a hand-over, a node that seems to be missing may still be on its way."""
        job, requests, self._requests = self.job, self._requests, []
        for asked in requests:
            if not (problem := departures.check_request(job, asked.request)):
                job.nodes[asked.request.node].request = asked
            elif job.now < self._rejoined_by:
                self._requests.append(asked)
            else:
                job.actions.append(e.Answer(asked.ticket, p.Outcome(2, problem)))

    def _join(self, hello: p.Hello) -> bool:
        job, standing = self.job, hello.standing
        is_stranger = job.plan.nodes is not None and hello.node not in job.plan.nodes
        is_late = not hello.is_rejoining and bool(job.term or job.generation or job.training())
        problem = (hello.problem or forming.rank_clash(job, hello)) if is_late else ""
        if is_stranger or hello.node in job.nodes or problem:
            reason = f"{hello.node} cannot join: {problem or 'the job does not expect it'}"
            job.warn("node_refused", reason)
            if hello.node not in job.nodes:
                job.actions.append(e.Send(hello.node, p.End(2, reason)))
            return False
        node = Node(hello.node, hello, hello.contact.host, standing, job.now, standing.seat)
        node.has_workers, node.has_left = standing.seat is not None, standing.has_left
        node.terminated = (hello.leaving_on, job.now) if hello.leaving_on else None
        job.nodes[node.name] = node
        job.problem = job.problem or hello.problem
        job.attempt = max(job.attempt, standing.attempt)
        job.generation = max(job.generation, standing.generation)
        job.restarts = max(job.restarts, standing.restarts)
        if node.seat:
            job.unfinished.add(node.name)
            self._take_standing(node, standing)
        elif is_late:
            job.log("spare_joined", f"{node.name} has joined as a spare", node=node.name)
        # Any of its own addresses takes a node to itself. Only another node shows which one is of use.
        if node.name != job.host:
            job.host_address = hello.contact.dialled
        if job.host in job.nodes and job.host_address:
            job.nodes[job.host].host = job.host_address
        return True

    def _hear(self, node: Node, message: p.FromAgent) -> bool:
        job = self.job
        node.heard_at = job.now
        match message:
            case p.Beat():
                job.send([node], message)
                return False
            case m.Notice(text):
                job.warn_once("notice", text, node=node.name)
            case p.Standing():
                self._take_standing(node, message)
            case p.WorkersStopped():
                node.has_workers = False
            case p.Signalled(signum):
                self._take_signal(node.name, signum, signum in node.hello.stop_signals)
        return True

    def _take_standing(self, node: Node, standing: p.Standing) -> None:
        job = self.job
        node.standing = standing
        if not node.seat:
            return
        if standing.coverage.level == "refused":
            job.warn_once("unprotected", f"not protected: {standing.coverage.reason}")
        for ended in standing.exits:
            if ended.status:
                job.failure = job.failure or Failure(node.name, ended)
            elif not job.failure:
                job.first_finish = job.first_finish or (ended.rank, job.now)
        if len(standing.exits) == node.seat.nproc:
            job.unfinished.discard(node.name)

    def _take_signal(self, source: str, signum: int, stops_job: bool) -> None:
        """Slurm sends one signal to every node, and the ranks are to get it once."""
        job = self.job
        if not stops_job:
            if not (job.generation or job.term):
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
        elif not job.nodes[source].seat or (job.is_movable() and job.spares()):
            job.nodes[source].terminated = (signum, job.now)
        else:
            job.stop_signal = signum

    def _check_silence(self) -> None:
        job, timeout = self.job, self.job.settings.heartbeat.timeout
        for node in job.present():
            if job.now - node.heard_at > timeout:
                self._lose(node, f"it has been silent for {timeout:g} s")
            elif node.seat and node.terminated and job.now > node.terminated[1] + node.hello.grace:
                job.stop_signal = job.stop_signal or node.terminated[0]

    def _lose(self, node: Node, cause: str) -> None:
        if node.is_gone:
            return
        self.job.send([node], p.End(75))
        node.is_gone = True
        reason = f"{node.name} is lost: {cause}"
        if node.seat:
            self.job.loss = self.job.loss or reason
        if not node.is_being_released:
            self.job.warn("node_lost", reason, node=node.name)

    def _take_flags(self, polled: e.Polled) -> None:
        job = self.job
        if polled.flags is None:
            if job.is_news("blind"):
                job.warn("drain_watching_off", f"drain watching is off until Slurm answers: {polled.trouble}")
            return
        for node in job.present():
            flag, before = polled.flags.get(node.name), node.flag
            node.flag = flag
            if flag and not before and not (node.has_left and not node.seat and job.term):
                reason = wording.why_leaving(node) + ("" if node.seat else ", so it is not used as a spare")
                (job.note if node.seat else job.log)("node_flagged", reason, node=node.name, flag=flag.kind)
            elif before and not flag:
                node.retry_at, node.release = 0.0, "" if node.release == "refused" else node.release
                job.log("node_cleared", f"{node.name} is back in service", node=node.name)
