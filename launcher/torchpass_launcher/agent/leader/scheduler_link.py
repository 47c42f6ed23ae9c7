"""The coordinator's line to the scheduler: the job's one poller, through the launcher if there is one."""

import asyncio
import os
import random
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing, suppress

from torchpass_hpc.wire.framing import WireError
from torchpass_launcher import background
from torchpass_launcher.assignment import Assignment
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator.flags import unwanted
from torchpass_launcher.coordinator.job import Job
from torchpass_launcher.coordinator.node import Node
from torchpass_launcher.network.connection import Connection, dial
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.scheduler import NodeFlag, SchedulerError, SpareJob
from torchpass_launcher.scheduler import relay, slurm
from torchpass_launcher.scheduler.relay import CommentCall
from torchpass_launcher.scheduler.slurm import choose_scheduler
from torchpass_launcher.scheduler.spare_jobs import spare_jobs_of

_JITTER = 0.1
_MAX_BACKOFF = 8
_MAX_COMMENT_BACKOFF = 360
_COMMENT_INTERVAL = 0.5
_COMMENT_TIMEOUT = 5.0
_CANCEL_TIMEOUT = 600.0
_SRUN_TIMEOUT = 3.0
_REASON_TIMEOUT = 10.0


async def relay_to_launcher(assignment: Assignment, message: p.Outcome | relay.GaveUp) -> bool:
    """On a connection of its own. False if there is no launcher, or it cannot be reached."""
    with suppress(WireError), closing(await dial(assignment.launcher, assignment.secret)) as connection:
        connection.send(message)
        return True
    return False


def is_batch_job() -> bool:
    return os.environ.get("ENVIRONMENT") == "BATCH"


class SchedulerLink:
    """Polls Slurm and makes the coordinator's other calls to it. Answers come back as events.

    It owns the connection to the launcher, and the polling tasks. Called on the agent's event loop.
    """

    def __init__(
        self,
        assignment: Assignment,
        on_event: Callable[[e.Event], None],
        on_log: Callable[[e.Log], None] = lambda _: None,
        spare_nodes: Callable[[], Mapping[str, SpareJob]] = dict,
    ) -> None:
        self.flags: dict[str, NodeFlag] | None = None
        """As of the last poll that Slurm answered."""
        self._assignment = assignment
        self._on_event = on_event
        self._on_log = on_log
        self._spare_nodes = spare_nodes
        self._expiring: tuple[str, ...] = ()
        self._open_demands = 0
        self._scheduler = choose_scheduler(assignment)
        self._own = relay.Caller(self._scheduler, spare_jobs_of(assignment), self._take)
        self._launcher: Connection | None = None
        self._is_dialling = bool(assignment.launcher)
        self._unanswered: list[relay.Call] = []
        self._is_polling = False
        self._polled = asyncio.Event()
        self._commented: asyncio.Queue[relay.CommentResult] = asyncio.Queue()
        self._is_comment_due: Callable[[], bool] = lambda: False
        self._has_inquired = False
        self._failures = 0
        self._tasks: list[asyncio.Task[None]] = []

    def open(self, idle_nodes: Callable[[], relay.CommentCall | None]) -> None:
        if self._assignment.launcher:
            self._tasks.append(asyncio.create_task(self._talk_to_launcher()))
        if self._assignment.watched:
            self._tasks.append(asyncio.create_task(self._keep_polling()))
            if self._assignment.settings.slurm.comment:
                self._tasks.append(asyncio.create_task(self._keep_commenting(idle_nodes)))

    def send(self, call: relay.Call) -> None:
        if self._launcher or self._is_dialling:
            self._unanswered.append(call)
        if not self._is_dialling:
            (self._launcher or self._own).send(call)

    def poll(self) -> None:
        if not self._is_polling:
            self._is_polling = True
            self._polled.clear()
            hosts = [*self._assignment.watched, *(job.host for job in self._spare_nodes().values())]
            self.send(e.Poll(tuple(dict.fromkeys(hosts))))

    def ask(self, action: e.Poll | e.Release | e.QueryJob | e.ArrangeSpares) -> None:
        match action:
            case e.Poll():
                self.poll()
            case e.Release():
                self._tasks.append(asyncio.create_task(self._release_after_comment(action)))
            case e.QueryJob():
                self.send(e.QueryJob(about_no_kill=not self._has_inquired))
                self._has_inquired = True
            case e.ArrangeSpares():
                self._open_demands += 1
                self.send(action)

    async def wait_for_spares_arranged(self, timeout: float) -> None:
        await background.until(lambda: not self._open_demands, timeout)

    def tell_launcher(self, message: p.Outcome | relay.Line) -> None:
        if self._launcher:
            self._launcher.send(message)

    async def is_orphaned(self, members: Collection[str]) -> bool:
        """Whether the batch script has gone with its node, which leaves the job running for ever."""
        own = set(members).intersection(self._assignment.nodes or members)
        if len(own) >= len(self._assignment.watched):
            return False
        return is_batch_job() and not await self._reaches_batch_script()

    async def is_ending(self) -> bool:
        """Whether Slurm is already taking the nodes back, perhaps to run the job again."""
        with suppress(SchedulerError):
            return (await asyncio.to_thread(self._scheduler.facts)).is_ending
        return False

    async def is_abandoned(self) -> bool:
        """For a node that the job gave up. It may be cut off itself, so it waits for Slurm's word."""
        deadline = time.monotonic() + _CANCEL_TIMEOUT
        with suppress(SchedulerError):
            while time.monotonic() < deadline and await self.is_orphaned(()):
                facts = await asyncio.to_thread(self._scheduler.facts)
                if facts.is_ending or not facts.batch_host:
                    return False
                # Asked about one node alone, sinfo 22.05 may show a down one as mixed.
                flags = await asyncio.to_thread(self._scheduler.poll, self._assignment.watched)
                if facts.batch_host in flags and flags[facts.batch_host].kind == "down":
                    return True
                await asyncio.sleep(self._assignment.settings.slurm.poll_interval)
        return False

    async def leave_reason(self, reason: str) -> None:
        job_id, in_comment = self._assignment.job_id, self._assignment.settings.slurm.comment
        await background.attempt(
            lambda: slurm.leave_reason(job_id, os.environ, reason, in_comment), _REASON_TIMEOUT
        )

    async def cancel(self) -> str:
        """Returns why Slurm would not, having tried for a while. It never cancels a job's next run."""
        deadline = time.monotonic() + _CANCEL_TIMEOUT
        while True:
            try:
                if not (await asyncio.to_thread(self._scheduler.facts)).is_ending:
                    await asyncio.to_thread(self._scheduler.cancel)
                return ""
            except SchedulerError as error:
                if time.monotonic() > deadline:
                    return str(error)
            await asyncio.sleep(self._assignment.settings.slurm.poll_interval)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._own.close()

    async def _reaches_batch_script(self) -> bool:
        try:
            if self._assignment.launcher:
                (await dial(self._assignment.launcher, self._assignment.secret)).close()
            else:
                srun = asyncio.open_connection(
                    os.environ["SLURM_SRUN_COMM_HOST"], os.environ["SLURM_SRUN_COMM_PORT"]
                )
                (await asyncio.wait_for(srun, _SRUN_TIMEOUT))[1].close()
        except KeyError:
            return True
        except (OSError, asyncio.TimeoutError):
            return False
        return True

    async def _keep_polling(self) -> None:
        while True:
            self.poll()
            # Counted from the answer, so that a slow controller gets its rest too.
            await self._polled.wait()
            await asyncio.sleep(self._pause(self._failures, _MAX_BACKOFF))

    async def _keep_commenting(self, idle_nodes: Callable[[], relay.CommentCall | None]) -> None:
        """Asks only when the nodes change. After a refusal it tries again, more and more rarely."""
        shown, refusals, has_complained = None, 0, False
        self._is_comment_due = lambda: not refusals and idle_nodes() not in (None, shown)
        while True:
            await asyncio.sleep(_COMMENT_INTERVAL)
            if (call := idle_nodes()) is None or call == shown:
                continue
            self.send(call)
            refusal = (await self._commented.get()).refusal
            shown, refusals = (None, refusals + 1) if refusal else (call, 0)
            if refusal and not has_complained:
                has_complained = True
                self._on_log(e.Log("comment_refused", f"cannot set the job's Comment: {refusal}", "quiet"))
            if refusal:
                await asyncio.sleep(self._pause(refusals, _MAX_COMMENT_BACKOFF))

    async def _release_after_comment(self, call: e.Release) -> None:
        """Some Slurm versions refuse to change the Comment afterwards."""
        await background.until(lambda: not self._is_comment_due(), _COMMENT_TIMEOUT)
        self.send(call)

    def _pause(self, failures: int, max_backoff: int) -> float:
        backoff: int = min(2**failures, max_backoff)
        return self._assignment.settings.slurm.poll_interval * backoff * random.uniform(1 - _JITTER, 1)

    async def _talk_to_launcher(self) -> None:
        """When the launcher's node is lost, this node's own Slurm commands take over."""
        addresses, secret = self._assignment.launcher, self._assignment.secret
        with suppress(WireError), closing(await dial(addresses, secret)) as connection:
            connection.expire_after(self._assignment.settings.heartbeat.timeout * 2)
            self._launcher, self._is_dialling = connection, False
            for message in (relay.Coordinating(), *self._unanswered):
                connection.send(message)
            while True:
                answer = await connection.receive(relay.FromLauncher)
                if isinstance(answer, relay.Result):
                    self._strike_off(answer)
                self._take(answer)
        self._launcher, self._is_dialling = None, False
        while self._unanswered:
            self._own.send(self._unanswered.pop(0))

    def _strike_off(self, answer: relay.Result) -> None:
        """Comments are answered in their order, and all other calls in theirs."""
        is_comment = isinstance(answer, relay.CommentResult)
        calls = (call for call in self._unanswered if isinstance(call, relay.CommentCall) == is_comment)
        self._unanswered.remove(next(calls))

    def _flags_of_spare_nodes(self, flags: Mapping[str, NodeFlag]) -> dict[str, NodeFlag]:
        """By the job's names for them, which need not be Slurm's."""
        return {
            name: flags.get(job.host, NodeFlag("expiry"))
            for name, job in self._spare_nodes().items()
            if job.host in flags or job.id in self._expiring
        }

    def _take(self, message: relay.FromLauncher) -> None:
        match message:
            case e.Polled(flags, trouble, remarks):
                self._is_polling = False
                self._polled.set()
                self._failures = min(self._failures + 1, _MAX_BACKOFF) if flags is None else 0
                if flags is not None:
                    self.flags = flags = flags | self._flags_of_spare_nodes(flags)
                for remark in remarks:
                    self._on_log(e.Log("node_state_source", remark.text, remark.level))
                self._on_event(e.Polled(flags, trouble))
            case relay.CommentResult():
                self._commented.put_nowait(message)
            case e.Released() | e.JobQueried() | e.Requeued() | e.Rejected() | p.Signalled():
                self._on_event(message)
            case e.SparesArranged(report):
                self._open_demands -= 1
                self._expiring = report.expiring if report else self._expiring
                self._on_event(message)


def idle_nodes(job: Job, allocated: Sequence[str], flags: Mapping[str, NodeFlag]) -> CommentCall | None:
    """Which nodes the job holds without training on them, for its Comment.

    None while it is not known who trains. `flags` are the last poll's, which `job` may not have yet.
    """
    if not job.phase.knows_holders or job.vacant():
        return None
    spares: list[str] = []
    vacated: list[str] = []
    going = unwanted(job)
    for name in allocated:
        node, flag = job.nodes.get(name), flags.get(name)
        if flag and flag.kind == "down":
            continue  # Slurm takes it out of the job.
        if node is None or node.is_gone:
            vacated.append(name)
        elif node.slot or node.has_workers or (node in going and _may_be_released(job, node)):
            continue
        else:
            is_unseen = flag and not (node.flag or node.deferred_flag)
            (spares if (node.is_free or node.is_standby) and not is_unseen else vacated).append(name)
    queued = [node.hello.spare_job.host for node in job.present() if node.hello.spare_job and node.is_free]
    # A node that was handed back may have returned through the queue.
    vacated = [name for name in vacated if name not in queued]
    return CommentCall((*spares, *queued), tuple(vacated), tuple(queued))


def _may_be_released(job: Job, node: Node) -> bool:
    """It is not listed even briefly: after a release, some Slurm versions refuse to change the Comment."""
    return job.settings.slurm.release_drained and node.release != "refused"
