"""The workers of one node: carries out the coordinator's orders on them, and reports how they stand."""

import asyncio
import functools
import os
import signal
import socket
import time
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire import shared_memory, withdrawn
from torchpass_launcher import background, wording
from torchpass_launcher.agent import step_notes
from torchpass_launcher.agent.resources import Gpus
from torchpass_launcher.agent.snapshots.cache import take_inventory
from torchpass_launcher.agent.snapshots.disk import DiskSnapshots
from torchpass_launcher.agent.snapshots.fabric import Fabric
from torchpass_launcher.agent.snapshots.node import NodeSnapshots
from torchpass_launcher.agent.snapshots.rounds import RoundReplies
from torchpass_launcher.agent.workers import stacks
from torchpass_launcher.agent.workers.exit_watch import ExitWatch
from torchpass_launcher.agent.workers.memory_watch import Level, MemoryWatch
from torchpass_launcher.agent.workers.processes import Stores, Worker, Workers
from torchpass_launcher.agent.workers.server import ReplyAggregator, WorkerServer
from torchpass_launcher.assignment import Assignment
from torchpass_launcher.config.command_line import CommandLine
from torchpass_launcher.console import Console
from torchpass_launcher.coordinator import describe
from torchpass_launcher.coordinator.node import weakest
from torchpass_launcher.forkserver.client import ForkServer
from torchpass_launcher.forkserver.launch import RUNNER
from torchpass_launcher.forkserver.messages import WorkerExit
from torchpass_launcher.network.transfer import SharedBuffer
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.stacks import NodeStacks, RankStacks

_NOT_STARTED = 127
_TIME_TO_TIDY = 10.0
_TIME_TO_PUT_BACK = 60.0
_FAULT_SIGNALS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)


class WorkerSupervisor:
    """Starts, stops and answers the node's workers, and sums them up in an `AgentStatus` for the coordinator.

    It owns the worker processes, their connections and their stores. Called on the agent's event loop.
    """

    def __init__(
        self,
        assignment: Assignment,
        command: CommandLine,
        server: ForkServer,
        gpus: Gpus,
        console: Console,
        report: Callable[[p.FromAgent], None],
    ) -> None:
        self.agent_status = p.AgentStatus()
        self.failure_report = ""
        self.observer: Callable[[Worker, m.FromWorker], None] = lambda *_: None
        self._assignment = assignment
        self._snapshot_every = command.snapshot_every
        self._has_spare_gpus = bool(command.spare_gpus)
        self._timeout = assignment.settings.heartbeat.timeout
        self._server = server
        self.gpus = gpus
        self._console = console
        self._report = report
        self._worker_server = WorkerServer(self._on_message)
        self._stores = Stores(server, command, assignment.scheduler == "local")
        self.snapshots = NodeSnapshots(
            assignment,
            console,
            self._worker_server.send,
            self._worker_server.broadcast,
            report,
            self._update,
            self._worker_server.drain,
            Fabric(assignment.secret, assignment.settings, self._ranks, self._worker_server.send),
        )
        self.snapshots.cache.follows_source = command.snapshot_every == "auto"
        self._cache = self.snapshots.cache
        self._disk = DiskSnapshots(assignment, command, self._cache, report)
        self.workers = Workers(assignment, server, self._stores, self._worker_server, gpus, console)
        self._memory = MemoryWatch(
            assignment.node, self.workers, self.snapshots, self._worker_server.send, report
        )
        exit_timeout = assignment.settings.recovery.exit_timeout
        self._exit_watch = ExitWatch(
            assignment.node, exit_timeout, self.workers, self._stacks_of, report, self._update
        )
        self._aggregator = ReplyAggregator()
        self._round_replies = RoundReplies(len(os.sched_getaffinity(0)))
        self._is_stopping = False
        self._may_be_opaque = command.no_python
        self._absent = m.ProtectionReport("absent", _why_not_transparent(command))
        self._has_fault = False
        self._endings: dict[int, m.EndingStage] = {}
        self._trial: tuple[int, int] | None = None
        """What the workers of the latest start are told, if that was a trial."""
        self._is_on_trial = False
        self._verdict: m.Admit | m.Leave | None = None
        """For a worker that connects only after its trial has been decided."""
        self._notes: dict[int, list[SharedBuffer]] = {}
        """Each rank's step digests, changes to files and count of steps, which outlive its process."""
        self._task: asyncio.Task[None] | None = None

    async def obey(self, order: p.ToSupervisor) -> None:
        if isinstance(order, m.Order):
            self.agent_status = replace(
                self.agent_status, attempt=max(self.agent_status.attempt, order.attempt)
            )
        match order:
            case p.SetBackupPeer() | m.Retained():
                self.snapshots.obey(order)
            case m.PlanSnapshot() | m.SnapshotAt():
                self.snapshots.obey(order)
                self._round_replies.begin(order)
                self._worker_server.broadcast(order)
            case m.ProposeStop():
                self.snapshots.obey(order)
                self._worker_server.broadcast(order)
            case p.CollectSlices():
                self.snapshots.donations.begin(order)
            case p.SettleDonation():
                self.snapshots.donations.settle(order)
                self._report(p.SnapshotsListed(order.attempt, take_inventory(self._cache.holdings())))
            case p.EndExitHangs(kills=True):
                for worker in self._exit_watch.kill():
                    self._fail(worker, "killed", "it hung at its exit, and was killed")
                self._update(force=True)
            case p.EndExitHangs():
                self._exit_watch.interrupt()
                self._update(force=True)
            case p.LogOnly():
                self._console.log_only()
            case p.OpenStore():
                if not self.workers.by_rank:  # Frees the user's --master-port for a restart.
                    await self._stores.close_all_but(None)
                self._report(await self._stores.open(order.attempt))
            case p.Fetch():
                self._run_task(self.snapshots.fetch(order))
            case p.ListSnapshots():
                self._report(p.SnapshotsListed(order.attempt, take_inventory(self._cache.holdings())))
            case p.DropSnapshots():
                self.snapshots.start_afresh()
                self._report(p.SnapshotsListed(order.attempt, ()))
            case p.PutFilesBack():
                self._run_task(self._prepare_files(order))
            case p.OpenFolder() | p.Write() | p.Publish() | p.Load():
                self._run_task(self._disk.obey(order))
            case p.Discard():
                await asyncio.to_thread(self._disk.discard)
            case m.Abort():
                self.snapshots.obey(order)
                for worker in self.workers if self._is_on_trial else ():
                    worker.is_dismissed = True
                self._update(is_settled=False, faults=())
                # A worker that waits on a store for a dead peer is freed by its closing.
                await self._stores.close_all_but(None)
                self._run_task(self._halt(order))
            case p.Start():
                await self._start(order)
            case p.Signal():
                if not await self._server.workers_had(order.signum):
                    self._server.signal_workers(order.signum, group=False)
            case m.Raise():
                had = await self._server.workers_had(order.signum)
                self._worker_server.broadcast(m.Cancel(order.attempt) if had else order)
            case p.StopWorkers():
                await self.stop(order.signum, order.vacate, order.quarantine)
                self._report(p.WorkersStopped(order.attempt))
            case m.Restore():
                for worker in self.workers.running():
                    self._worker_server.send(
                        worker.rank, order, self._cache.descriptors(p.BlobKey(worker.rank, order.boundary))
                    )
            case m.Commit():
                await self._commit(order)
            case m.Admit():
                self._is_on_trial, self._verdict = False, order
                self._worker_server.broadcast(order)
                self._update(is_settled=not self._has_fault)
            case m.Leave() if self._is_on_trial:
                self._verdict = order
                self._worker_server.broadcast(order)
            case m.Cancel():
                self._worker_server.broadcast(order)
                self._drop_task()
                self._cache.drop_reserve()
                if self._memory.level >= Level.SNAPSHOTS or not self._snapshot_every:
                    self._cache.drop_snapshots([worker.rank for worker in self.workers])
                await self._stores.close(order.attempt)
            case _:
                self._worker_server.broadcast(order)

    def tell_if_stopping(self, order: m.LoopEnded) -> bool:
        """Other orders wait until the workers have exited. They may need this one to get that far."""
        if self._is_stopping:
            self._worker_server.broadcast(order)
        return self._is_stopping

    async def stop(self, signum: int, vacate: bool = False, quarantine: bool = False) -> None:
        self._drop_task()
        workers = list(self.workers)
        has_failed = any(worker.exit and worker.exit.status and not worker.is_tentative for worker in workers)
        self._is_stopping = True
        try:
            await self.workers.stop(workers, signum)
        finally:
            self._is_stopping = False
        await self._server.stop_workers(0, 0)  # Whatever they have left behind.
        if has_failed:
            failed = [worker.exit for worker in workers if worker.exit and worker.exit.status]
            self.failure_report = await self._server.failure_report(failed)
        if vacate and (self.agent_status.slot or not all(worker.is_tentative for worker in workers)):
            self._notes.clear()
            self.snapshots.vacate()
            self._memory.vacate()
            self._update(slot=None, has_left=True, is_quarantined=quarantine)
        if vacate:
            await self._stores.close_all_but(None)
        self._has_fault = False
        self._update(is_settled=False, faults=())

    async def tidy_up(self) -> None:
        """After training. A script that exits after a signal may only have saved its work, for a requeue."""
        if not self.snapshots.pinned:
            await background.attempt(self._disk.finish, _TIME_TO_TIDY)

    async def put_files_back(self, is_for_all: bool, seconds: float = _TIME_TO_TIDY) -> None:
        """The job ends or starts over, perhaps before it has repeated the steps that were undone."""
        hosts = (os.uname().nodename, *[""] * is_for_all)
        work = functools.partial(withdrawn.put_back, self._assignment.launch_dir.setup, hosts)
        done, folders, lost, cut = await background.attempt(work, seconds) or withdrawn.Outcome()
        for path in cut:  # Most jobs that stop have some, and the reason for the stop should come last.
            self._console.say(f"a log's lines of steps that were not repeated are kept in {path}", "quiet")
        if done:
            self._console.say(f"put back {wording.count(done, 'file')} of steps that were not repeated")
        if folders:
            self._console.say(
                f"files of steps that were not repeated are kept in {', '.join(folders)}", "warning"
            )
        if lost:
            why = "the disk was too full to keep these files of steps that were not repeated"
            self._console.say(f"{why}: {wording.names(lost)}", "warning")

    async def _prepare_files(self, order: p.PutFilesBack) -> p.FilesPutBack:
        await self.put_files_back(order.is_for_all, _TIME_TO_PUT_BACK)
        return p.FilesPutBack(order.attempt)

    async def stacks(self) -> NodeStacks:
        ranks = await asyncio.gather(*map(self._stacks_of, self.workers))
        return NodeStacks(self._assignment.node, socket.gethostname(), tuple(ranks))

    async def _stacks_of(self, worker: Worker, patience: float = 0.0) -> RankStacks:
        return await stacks.read(worker, self._worker_server.send, self.workers.are_frozen, patience)

    def look_for_frozen(self, interval: float) -> None:
        self.workers.note_stopped(interval)
        for worker in self.workers.running():
            if worker.stopped_for - interval <= self._timeout < worker.stopped_for:
                self._fail(worker, "frozen", f"it has been stopped for {self._timeout:g} s")

    def on_exit(self, ended: WorkerExit) -> None:
        worker = next((each for each in self.workers if each.local_rank == ended.local_rank), None)
        if worker is None:
            return
        worker.exit = ended
        self.workers.note_change()
        ending = describe.ending(p.Exit(worker.rank, ended.status))
        self._console.say(f"{ending} (pid {ended.pid})", "quiet")
        if worker.is_dismissed or worker.is_killed_for_hang:
            return
        if -ended.status in _FAULT_SIGNALS:
            self._fail(worker, "killed", f"it was killed by {wording.signal_name(-ended.status)}")
        elif worker.is_tentative:
            self._report(m.Refused(worker.start.attempt, f"{ending} before it could take over"))
        else:
            self._update()

    def _fail(self, worker: Worker, kind: m.FaultKind, text: str) -> None:
        self._has_fault = True
        fault = m.Fault(worker.rank, kind, text)
        mismatch = self.agent_status.mismatch or (fault if kind == "mismatch" else None)
        self._update(is_settled=False, mismatch=mismatch, faults=self.agent_status.faults_with(fault))
        self._report(fault)
        if worker.is_tentative:
            self._report(
                m.Refused(
                    worker.start.attempt, f"rank {worker.rank} failed before it could take over: {text}"
                )
            )

    async def _halt(self, order: m.Abort) -> p.Halted:
        halted = await self.workers.halt(order, self._report)
        self._has_fault = False  # Only now: the echo of a failure may come after the order to halt.
        counts = (os.pread(notes[-1].descriptor, 8, 0) for notes in self._notes.values())
        finished = max((int.from_bytes(each, "little") for each in counts), default=0)
        self.snapshots.small.enter(self._cache)
        return replace(halted, finished=finished, holdings=take_inventory(self._cache.holdings()))

    def _replace_gpu(self, worker: Worker, index: int | None) -> None:
        """Once for each GPU, however many errors its processes report."""
        index = worker.local_rank if index is None else index
        is_in_use = worker.gpus[index : index + 1] == self.gpus.in_use[index : index + 1]
        if is_in_use and (change := self.gpus.replace(index)):
            self._report(m.Notice(f"rank {worker.rank} on {self._assignment.node}: {change}"))

    async def _start(self, order: p.Start) -> None:
        slot = order.slot
        await self.workers.stop(
            [worker for worker in self.workers if worker.rank in order.ranks], signal.SIGKILL
        )
        self.failure_report = ""
        self.agent_status = replace(self.agent_status, restarts=order.restarts, is_settled=False, faults=())
        self._endings = {rank: stage for rank, stage in self._endings.items() if rank not in order.ranks}
        self._is_on_trial, self._trial, self._verdict = order.is_trial, None, None
        if order.is_trial and (obstacle := await self._prepare_trial()):
            self._report(m.Refused(order.attempt, obstacle))
            return
        if order.origin == "fresh":
            self.snapshots.start_afresh()
        if self._may_be_opaque and order.is_repeat and not order.is_replacement:
            # A program that never loads the library cannot say when its set-up is over.
            has_library = await asyncio.to_thread(self._assignment.launch_dir.has, "library")
            order = replace(order, is_replacement=not has_library)
        if slot.nproc > (cpus := len(os.sched_getaffinity(0))):
            advice = (
                "; ask Slurm for more with --cpus-per-task" if self._assignment.scheduler == "slurm" else ""
            )
            self._report(
                m.Notice(f"{slot.nproc} workers on a node share {wording.count(cpus, 'CPU')}{advice}")
            )
        try:
            await self.workers.start(order)
        except OSError as error:
            self._console.say(f"cannot start {describe.ranks(slot)}: {error}", "error")
            self.on_exit(WorkerExit(local_rank=order.ranks[0] - slot.first_rank, pid=0, status=_NOT_STARTED))
        self._update(force=True)

    async def _prepare_trial(self) -> str:
        """Returns why there can be none, if so."""
        if self._may_be_opaque:
            return "under --no-python it cannot be seen whether it loads a checkpoint"
        try:
            self._trial = await step_notes.training_period(self._assignment.launch_dir)
        except OSError as error:
            return str(error)
        return ""

    async def _commit(self, order: m.Commit) -> None:
        """Spares get this too, since they may hold copies. So does a leaver, whose workers let go of NCCL."""
        members = list(self.workers) if order.is_member else []
        has_new_worker = any(worker.is_tentative for worker in members)
        self.snapshots.begin_generation(order, [worker.rank for worker in members])
        for worker in members:
            worker.is_tentative, worker.halt = False, None
            self._worker_server.send(worker.rank, order)
        self._memory.begin_generation(has_new_worker)
        if not order.is_member:
            self._worker_server.broadcast(order)
            if self.agent_status.slot:
                # The spare may step at once, so no later coordinator may let these workers go on.
                self._update(slot=None, has_left=True)
        self._aggregator = ReplyAggregator()
        if members:
            # A fault that has crossed this order may have gone to a coordinator that is no more.
            slot, is_settled = members[0].start.slot, not (self._has_fault or self._is_on_trial)
            self._update(slot=slot, has_left=False, generation=order.attempt, is_settled=is_settled)
        await self._stores.close_all_but(order.attempt)

    def _on_message(self, rank: int, message: m.FromWorker, descriptors: list[int]) -> None:
        worker = self.workers.by_rank[rank]
        self.observer(worker, message)
        match message:
            case m.SmallReady():
                self.snapshots.small.take_own(rank, message, descriptors[0])
            case m.SmallReport():
                self.snapshots.small.take_report(rank, message)
            case m.SlicesDonated():
                self.snapshots.donations.take(rank, message, descriptors)
            case m.Transferred():
                self.snapshots.fabric.take(message)
            case m.ComputeTime():
                pass
            case m.Attach():
                self._welcome(worker, message.pid, descriptors[0])
                if self._may_be_opaque:
                    background.start(lambda: self._assignment.launch_dir.mark("library"))
            case m.Trained():
                if worker.protection.level != "absent":
                    self._note_set_up(worker)
                if not self.agent_status.has_trained:
                    step_notes.note_training(self._assignment.launch_dir)
                self._update(has_trained=True)
            case m.Listening():
                worker.thread_id = message.thread_id
                worker.has_closed = worker.is_exiting = False  # A wrapper may start a second program.
                self._exit_watch.follow(worker)
                self._update()
            case m.Exiting():
                worker.is_exiting = True
                self._exit_watch.follow(worker)
                self._update()
            case m.ExitWaits():
                worker.exit_waits = message
            case m.Ending():
                self._endings[rank], worker.has_closed = message.stage, bool(message.stage)
                self._exit_watch.follow(worker)
                self._update()
            case m.SnapshotReady() | m.SnapshotEvicted() | m.Pin() | m.Retain():
                self.snapshots.take(rank, message, descriptors)
            case m.RoomWanted():
                self._memory.ask(worker, message)
            case m.SnapshotOffer() | m.SnapshotDone():
                if whole := self._round_replies.add(rank, message, worker.start.slot.nproc):
                    self._report(
                        self.snapshots.check_report(whole) if isinstance(whole, m.SnapshotDone) else whole
                    )
            case m.ProtectionReport():
                worker.protection = message
                if message.level != "over":
                    worker.protection_in_loop = message
                if message.level in ("live", "restart") and worker.setup_seconds is None:
                    self._note_set_up(worker)
                self.snapshots.note_protection(rank, message)
                self._update()
            case m.Progress() if self._is_on_trial:
                pass
            case m.Notice() | m.Progress() | m.Tried():
                self._report(message)
            case m.Fault():
                if message.kind == "device":
                    self._replace_gpu(worker, message.device)
                self._fail(worker, message.kind, message.text)
            case m.Aborting() | m.ReadyToAbort() | m.Parked() | m.Stuck():
                # The worker's two threads answer in either order.
                if message.attempt == self.agent_status.attempt and not isinstance(worker.halt, m.Parked):
                    worker.halt = message
                    self.workers.note_change()
            case _:
                is_from_newcomers = isinstance(message, m.Prepared)
                expected = sum(each.is_tentative or not is_from_newcomers for each in self.workers)
                if reply := self._aggregator.add(rank, message, expected):
                    self._report(reply)

    def _ranks(self, are_new: bool) -> dict[int, int]:
        """By their local ranks."""
        return {each.local_rank: each.rank for each in self.workers.running() if each.is_tentative == are_new}

    def _note_set_up(self, worker: Worker) -> None:
        """Only a set-up that all ranks run together is a measure: a replacement's includes its waiting."""
        start, elapsed = worker.start, time.monotonic() - worker.started_at
        worker.setup_seconds = start.setup_seconds if start.origin == "live" else elapsed

    def _welcome(self, worker: Worker, pid: int, stack_file: int) -> None:
        start, settings = worker.start, self._assignment.settings
        # A wrapper's second program must not be given the first one's snapshots.
        is_second = worker.protection.level != "absent" and any(
            holding.rank == worker.rank for holding in self._cache.holdings()
        )
        worker.script_pid, worker.stacks = pid, SharedBuffer(stack_file, 0)
        warm_up = self._cache.warm_ups.get(worker.rank) if worker.is_tentative else None
        welcome = m.Welcome(
            rank=worker.rank,
            origin=start.origin if worker.is_tentative else "fresh",
            attempt=start.attempt,
            record_limit=min(settings.move.setup_record_limit, self._memory.record_limit(start.slot.nproc)),
            snapshot_every=0 if is_second else self._snapshot_every,
            hang_timeout=settings.recovery.hang_timeout,
            heartbeat_timeout=self._timeout,
            first_rank=start.slot.first_rank,
            nproc=start.slot.nproc,
            may_swap=settings.recovery.live_swap,
            abort_timeout=settings.recovery.abort_timeout,
            trial=self._trial,
            has_warm_up=warm_up is not None,
            has_spare_gpus=self._has_spare_gpus,
        )
        try:
            given = (
                self._cache.descriptors(p.BlobKey(worker.rank, start.boundary)) if worker.is_tentative else []
            )
        except OSError as error:
            self._report(m.Refused(start.attempt, str(error)))
            return
        if warm_up:
            given.append(warm_up.descriptor)
        if welcome.origin == "fresh" or worker.rank not in self._notes:
            self._notes[worker.rank] = [SharedBuffer(shared_memory.create(), 0) for _ in range(3)]
        notes = [each.descriptor for each in self._notes[worker.rank]]
        self._worker_server.send(worker.rank, welcome, [*notes, *given])
        self._worker_server.send(worker.rank, self.snapshots.veto())
        if self._memory.level >= Level.SNAPSHOTS:
            self._worker_server.send(worker.rank, self._memory.verdict())
        if self._verdict:
            self._worker_server.send(worker.rank, self._verdict)
        if self.snapshots.pinned:
            self._worker_server.send(worker.rank, m.Pin(self.snapshots.pinned))

    def _run_task(self, work: Awaitable[p.FromAgent]) -> None:
        """Slow work, which must not hold up later orders. The coordinator asks for one piece at a time."""

        async def run_and_report() -> None:
            self._report(await work)

        self._drop_task()
        self._task = asyncio.create_task(run_and_report())

    def _drop_task(self) -> None:
        if self._task:
            self._task.cancel()

    def _update(self, force: bool = False, **changes: object) -> None:
        workers = list(self.workers)
        set_ups = [worker.setup_seconds for worker in workers if worker.setup_seconds is not None]
        is_set_up = workers and len(set_ups) == workers[0].start.slot.nproc
        known = self.agent_status.setup_seconds
        endings = {worker.rank: stage for worker in workers if (stage := self._endings.get(worker.rank))}
        in_loop = {worker.rank for worker in workers if worker.protection.level in ("live", "restart")}
        protection = weakest(worker.protection for worker in workers)
        agent_status = replace(
            self.agent_status,
            endings=endings,
            exit_hangs=self._exit_watch.hangs(),
            pids={each.rank: pid for each in self.workers.running() if (pid := each.script_pid or each.pid)},
            is_in_loop=not in_loop <= endings.keys(),
            setup_seconds=max(known or 0.0, *set_ups) if is_set_up else known,
            protection=self._absent if protection.level == "absent" else protection,
            protection_in_loop=weakest(worker.protection_in_loop for worker in workers),
            exits=tuple(
                p.Exit(worker.rank, worker.exit.status)
                for worker in workers
                if worker.exit
                and not (worker.is_dismissed or worker.is_tentative or -worker.exit.status in _FAULT_SIGNALS)
            ),
            has_workers=bool(workers),
            **self.snapshots.status(),
            **changes,
        )
        if force or agent_status != self.agent_status:
            self.agent_status = agent_status
            self._report(agent_status)


def _why_not_transparent(command: CommandLine) -> str:
    if command.no_python:
        return (
            "--no-python hides the script, and its program has not used the library so far. "
            f"Have that run `python {' '.join(RUNNER)} SCRIPT`"
        )
    if command.no_transparent:
        return "--no-transparent is given, and the script has not used the library so far. Leave it out"
    return ""
