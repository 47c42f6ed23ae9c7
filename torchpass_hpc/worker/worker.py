"""What the step machine does with its rank: snapshot it, pause it, park it, and take it over."""

import atexit
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import ClassVar, Literal, NoReturn

import torch.distributed as dist

from torchpass_hpc import guard
from torchpass_hpc.comms import releases
from torchpass_hpc.comms.errors import classify
from torchpass_hpc.comms.groups import Groups
from torchpass_hpc.parallel.layouts import Layouts
from torchpass_hpc.refusal import Refusal, describe
from torchpass_hpc.search.exemptions import Exemptions
from torchpass_hpc.search.script_state import ScriptState
from torchpass_hpc.snapshot.reader import SnapshotReader
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.state.optimizers import OptimizerTracker
from torchpass_hpc.state.registry import StateRegistry
from torchpass_hpc.trackers.trackers import Trackers
from torchpass_hpc.values import rng
from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker.abort import CommAborter, exit_without_cleanup
from torchpass_hpc.worker.autocast_cache import STALE, AutocastCache
from torchpass_hpc.worker.collective_replay import CollectiveReplay
from torchpass_hpc.worker.connection import AgentConnection, shorten
from torchpass_hpc.worker.fabric import FabricTransfers
from torchpass_hpc.worker.mailbox import Aborted, Mailbox
from torchpass_hpc.worker.observer import Observer
from torchpass_hpc.worker.protection import Protection
from torchpass_hpc.worker.reconnect import Reconnection
from torchpass_hpc.worker.repeatability import RepeatabilityNotice
from torchpass_hpc.worker.replacement import Replacement
from torchpass_hpc.worker.replica_check import ReplicaCheck
from torchpass_hpc.worker.small_snapshots import SmallSnapshots
from torchpass_hpc.worker.snapshotter import Snapshotter
from torchpass_hpc.worker.state import Registered, WorkerState
from torchpass_hpc.worker.step_digests import StepDigests
from torchpass_hpc.worker.telemetry import ComputeTimer, ProgressReporter
from torchpass_hpc.worker.warm_up import WarmUp
from torchpass_hpc.worker.watchdog import HangWatchdog
from torchpass_hpc.writes.dcp import Checkpoints
from torchpass_hpc.writes.in_flight import Writes

Fill = Callable[[SnapshotWriter], Registered | None]

_FILES, _LATEST_WRITES = "files", "latest writes"
_END_PATIENCE = 3
"""In heartbeat timeouts. A rank that gives up waiting for its peers only forgoes a live swap."""


class Worker:
    """One rank's process, as the step machine uses it: snapshot it, pause it, park it, and take it over.

    It makes and owns the parts that do the work. The script's thread calls every method but `obey`, which the
    connection's thread calls. The two threads meet in the mailbox.
    """

    current: "ClassVar[Worker | None]" = None
    """This process's, if an agent has started it."""
    search: ScriptState
    """There from the end of the set-up."""

    def __init__(self, connection: AgentConnection) -> None:
        Worker.current, welcome = self, connection.welcome
        self.connection = connection
        # Registered before the script's own exit handlers, so it runs after them.
        atexit.register(lambda: self.search.close() if hasattr(self, "search") else None)
        guard.keep_notes_in(connection.file_notes)
        self.mailbox = mailbox = Mailbox(connection.send)
        self.watchdog = HangWatchdog(connection, mailbox)
        self.protection = protection = Protection(connection)
        self.snapshotter = Snapshotter(connection, mailbox, protection)
        # After the snapshotter, whose wait before a backward pass it must leave out.
        self.compute_timer = ComputeTimer(connection)
        self.progress = ProgressReporter(connection, self.snapshotter)
        if not welcome.may_swap:
            protection.needs_restart("the site has set recovery.live_swap to false")
        elif obstacle := releases.obstacle():
            protection.needs_restart(obstacle)
        self.aborter = CommAborter(
            connection,
            mailbox,
            protection,
            self.watchdog,
            communicators=lambda: self.groups.communicators(),
            may_donate=lambda: bool(self.small and self.small.may_donate),
            has_busy_threads=lambda: self.writes.has_busy_threads(),
        )
        self.replacement = Replacement(connection, mailbox) if welcome.origin != "fresh" else None
        self.groups: Groups = Groups(self._on_obstacle, self._before_nccl)
        if dist.is_initialized():
            protection.needs_restart(
                "torchpass_hpc was imported after init_process_group; import it at the top"
            )
        self.replay = CollectiveReplay(connection, protection, self.replacement, self.groups)
        self.registry = StateRegistry()
        self.optimizers = OptimizerTracker(self._on_new_optimizer)
        self._autocast = AutocastCache(self.optimizers)
        self._layouts = Layouts(self._on_obstacle, self.snapshotter.wait, self._without_trace)
        self.state = WorkerState(self.registry, self.optimizers, self._layouts)
        self.small: SmallSnapshots | None = None
        if self.snapshotter.rounds:
            self.small = SmallSnapshots(connection, mailbox, self.snapshotter)
        self.step_digests = StepDigests(
            connection.step_digests,
            self.optimizers,
            self._is_aborted,
            self.stop_for_mismatch,
            self._on_unrepeatable,
        )
        self.replicas = ReplicaCheck(welcome.rank, self.state, self._is_aborted, welcome.heartbeat_timeout)
        self.writes = Writes(self.snapshotter.retention, self._tell)
        self.writes.install()
        self.trackers = Trackers(self.replacement is not None, self._tell)
        if self.replacement:
            self.trackers.expect(self.replacement.given)
        self.trackers.install()
        self.checkpoints = Checkpoints(
            lambda: self.replacement is not None or self.replay.is_survivor_replaying,
            self._on_obstacle,
            self.writes.add,
        )
        self.reconnection = Reconnection(connection, self.groups, self.aborter)
        self._warm_up = WarmUp(connection, self.state, self._layouts.compiled_shapes)
        self._repeatability = RepeatabilityNotice(connection, lambda: bool(self.groups.communicators()))
        self._fabric = FabricTransfers(connection, self.groups.communicators)
        self.observer: Observer | None = None
        self.in_setup = True
        self.loops_of: Literal["library", "script"] | None = None
        """Whose loops are followed: whichever has come first."""
        self.audit_due = True
        self._snapshot_boundary: m.Boundary | None = None
        self._attempt = 0
        """Of the latest recovery."""
        self._is_audited = self._is_failure_told = self._is_pausing = False
        self._is_manual_loop = False

    def end_setup(self, is_manual_loop: bool, search: ScriptState, exemptions: Exemptions) -> None:
        self.in_setup, self._is_manual_loop = False, is_manual_loop
        self.optimizers.end_setup()
        self._layouts.end_setup()
        self.writes.end_setup()
        self.trackers.end_setup(self.replacement.snapshot if self.replacement else None)
        self.replay.end_setup(is_manual_loop)
        self.protection.refuse("files", guard.obstacle_to_setup())
        self.aborter.end_setup()
        self._warm_up.end_setup(is_manual_loop)
        self.step_digests.follows_inputs = not self._layouts.has_pipelines()
        self.state.begin_search(search, exemptions)
        self.search = search

    def obey(self, order: m.ToWorker, descriptors: list[int]) -> None:
        """What the script's thread has to act on waits for it in the mailbox."""
        self.snapshotter.obey(order)
        self._fabric.obey(order, descriptors)
        if self.small:
            self.small.obey(order)
        match order:
            case m.Connect():
                self.replicas.store_address = order.store
                self.reconnection.connect(order)
            case m.Commit(is_member=False):
                threading.Thread(target=self.aborter.shut_down_communicators, daemon=True).start()
            case m.Abort():
                self.connection.send(m.Aborting(order.attempt))
                self.aborter.obey(order)
            case m.AbortCommunicators():
                self.aborter.allow(order)
            case m.Cancel():
                self.mailbox.post(order, descriptors)
                self.reconnection.discard()
            case _:
                self.mailbox.post(order, descriptors)

    def reach(
        self, boundary: m.Boundary, step: int, may_stop: bool, is_first: bool
    ) -> tuple[m.SnapshotId, bool, m.StopAt | None]:
        """The boundary's mark, whether it is safe, and the order to stop there if there is one."""
        self.watchdog.note_iteration()
        self.checkpoints.tidy()
        self._warm_up.at_boundary()
        self._repeatability.at_boundary()
        ends_step = self.state.is_safe()
        safe, mark = ends_step and may_stop, m.SnapshotId(boundary, step, self.optimizers.finished)
        if self._autocast.is_stale():
            self.protection.refuse("autocast", STALE)
        every = self.snapshotter.every if self.protection.has_snapshots else 0
        is_due = self.snapshotter.arrive(mark, is_first, ends_step, safe) and bool(every)
        is_quiet = safe and self.writes.allows_snapshot(is_due, self._is_aborted, self.protection.is_starting)
        self.protection.refuse("writes", self.writes.refusal)
        is_quiet = is_quiet and not self.checkpoints.is_cut_short()
        if is_quiet and self.audit_due:
            self._audit(is_early=boundary == (0, 0))
        stop = self.mailbox.reach(boundary, lambda order: safe and not self.writes.delays(order.attempt))
        if stop:
            is_quiet = self.writes.wait(is_in_vain=lambda: self.mailbox.is_cancelled(stop))
            if not (is_quiet or self.mailbox.is_cancelled(stop)) and (stop.save or every):
                self.connection.refuse(stop.attempt, self.writes.obstacle())
                return mark, False, None
            is_quiet = is_quiet and not self.checkpoints.is_cut_short()
        return mark, is_quiet, stop

    @contextmanager
    def at_loop_edge(self) -> Iterator[None]:
        """Around a search between two step loops, which the snapshots' budget pays for."""
        began = time.monotonic()
        yield
        seconds = time.monotonic() - began
        self.progress.seconds_at_boundaries += seconds
        self.snapshotter.note_search(seconds)

    def wants_snapshot(self, stop: m.StopAt | None) -> bool:
        if self._layouts.has_uneven_inputs():
            self.snapshotter.stop("ranks inside DDP's join() have no common step to return to")
        if obstacle := guard.obstacle_to_steps():
            self.snapshotter.stop(obstacle)
        if stop and (stop.save or self.snapshotter.every):
            return True
        return not self.protection.is_refused and self.snapshotter.wants_one()

    def capture_registered(self, is_for_move: bool) -> Registered:
        states = rng.capture()
        return Registered(states, self.state.capture_registry(self._is_audited and not is_for_move, states))

    def begin_snapshot(self, stop: m.StopAt | None, fill: Fill) -> SnapshotWriter | None:
        """None if it failed, which has then been reported."""
        self._is_pausing = stop is not None
        try:
            return self.snapshotter.begin(lambda writer: self._fill(writer, fill, bool(stop and stop.save)))
        except Exception as error:
            self.report_unsaved(stop, error)
            return None

    def report_unsaved(self, stop: m.StopAt | None, error: Exception) -> None:
        if stop and stop.save:
            self.connection.refuse(stop.attempt, describe(error))
        if self.snapshotter.every:
            self.snapshotter.fail(describe(error))

    def finish_snapshot(self, writer: SnapshotWriter, mark: m.SnapshotId) -> None:
        self._add_surroundings(writer, mark, self._is_pausing)
        if self.small:
            self.small.note_full(writer, self._is_manual_loop)
        self.snapshotter.finish(mark, self._is_pausing)
        self._snapshot_boundary = mark.boundary

    def wants_small_snapshot(self) -> bool:
        return bool(self.small and self.small.is_due() and self.protection.has_snapshots)

    def take_small_snapshot(self, mark: m.SnapshotId, fill: Fill) -> bool:
        def fill_all(writer: SnapshotWriter) -> None:
            self._fill(writer, fill, is_for_move=False)
            self._add_surroundings(writer, mark, is_pausing=False)

        assert self.small
        if is_taken := self.small.take(mark, fill_all):
            self._snapshot_boundary = mark.boundary
        return is_taken

    def follow_files(self) -> None:
        """The script goes on. If it may have to return to the latest snapshot, so may its files."""
        retained = self.snapshotter.retained
        # The snapshot that the job keeps is good again as soon as this rank can take another.
        may_return = self.protection.has_snapshots or (self.snapshotter.rounds and retained)
        boundary = self._snapshot_boundary if may_return else None
        guard.mark(boundary, self.snapshotter.oldest, self.optimizers.finished)
        if reason := guard.unexplained_file():
            self.stop_for_mismatch(reason)
        if not self._is_failure_told and (failure := guard.journal_failure()):
            self._is_failure_told = True
            self._tell(
                f"changes to files cannot be noted in the state directory ({failure}). Until that is mended, "
                "a failure may stop the job"
            )

    @contextmanager
    def restoring_files(self, snapshot: SnapshotReader) -> Iterator[None]:
        """Around the restoring of the state, which may open them."""
        if self.replacement:  # What it has begun again must end while the guard is up.
            self.writes.wait(self._is_aborted)
        boundary, offsets = snapshot.get(_FILES, (None, {}))
        attempt = self.replacement.attempt if self.replacement else self._attempt
        latest = snapshot.get(_LATEST_WRITES)
        obstacle = boundary and guard.roll_back(boundary, attempt, self.mailbox.check, latest)
        for folder in guard.folders_set_aside():
            self._tell(f"files that are newer than the snapshot have been set aside in {folder}")
        if obstacle:
            self.stop_for_mismatch(obstacle)
        yield
        guard.go_on(offsets)
        self._snapshot_boundary = boundary

    def pause(self, stop: m.StopAt, mark: m.SnapshotId) -> None:
        """Returns when the script is to go on, with the old peers or with new ones."""
        self.snapshotter.wait_until_handed_over()
        self.mailbox.check()
        if rounds := self.snapshotter.rounds:
            rounds.go_to(mark)
        self.connection.send(m.Stopped(stop.attempt, mark))
        match self.mailbox.hold(stop.attempt, mark.boundary):
            case m.Commit():
                self._commit(stop.attempt, mark, reconnect=True)
            case m.Raise(signum=signum):
                signal.raise_signal(signum)
            case m.Leave():
                exit_without_cleanup()

    def report_if_fault(self, error: BaseException) -> bool:
        """True if the error comes from a failure elsewhere, or from hardware, and a recovery will follow."""
        if self.aborter.is_fenced:  # Garbage can cause any error, and a real one will come again.
            return True
        if (kind := classify(error)) == "device":
            self.aborter.note_device_fault()
        if kind == "device" or (kind and not self.mailbox.abort):
            self.connection.report(kind, describe(error))
        return kind is not None or (isinstance(error, Exception) and self.aborter.has_comm_error())

    def end_step(self, error: BaseException | None) -> bool:
        """Whether the step has been cut short or corrupted by a failure, and a recovery will follow."""
        try:
            is_aborted = self.report_if_fault(error) if error else self.aborter.is_step_aborted()
        except RuntimeError as late:
            if not (is_aborted := self.report_if_fault(late)):
                raise
        finally:
            self.aborter.end_step()
        return is_aborted

    def wait_for_peers(self, loop: int, can_repeat: bool) -> None:
        """A peer may yet fail in the last step, which this rank can repeat only from inside the loop."""
        self.mailbox.skip_to((loop + 1, 0))
        patience = _END_PATIENCE * self.connection.welcome.heartbeat_timeout if can_repeat else 0.0
        self.mailbox.wait_for_loop_end(loop, patience)

    def recover(
        self, earliest: m.Boundary | None, reason: str, restore: Callable[[SnapshotReader], m.SnapshotId]
    ) -> m.SnapshotId:
        """Parks until the job goes on. `restore` goes back to a snapshot no older than `earliest`."""
        finished = self.optimizers.finished
        while isinstance(order := self.mailbox.take_abort(), m.Abort):
            attempt = order.attempt
            self.aborter.wait_until_free()
            self.step_digests.drop_unread()
            if self.checkpoints.is_cut_short():
                earliest, reason = None, "its async_save has been cut short, and is abandoned"
            elif self.aborter.obstacle:
                earliest, reason = None, self.aborter.obstacle
            elif writer := self.writes.bring_to_rest():
                earliest, reason = None, writer
            guard.park()
            # A collective that cannot be aborted may block the GPU, and a writer may be changing the weights.
            can_read = not (self.aborter.obstacle or self.writes.obstacle())
            intact = self.small.park(can_read) if self.small else None
            self.connection.send(m.Parked(attempt, earliest, finished, shorten(reason), intact))
            try:
                if self.small:
                    self.small.donate_if_asked(attempt)
                attempt, descriptors = self.mailbox.wait_for_snapshot(attempt)
                self._attempt = attempt
                self.aborter.before_restore()
                with closing(SnapshotReader(descriptors)) as snapshot:
                    mark = restore(snapshot)
                    self.reconnection.inherited = snapshot.load("late groups")
            except Aborted:
                continue
            except Exception as error:
                earliest, reason = None, describe(error)
                self.connection.refuse(attempt, reason, restart_would_help=True)
                continue
            with suppress(Aborted):
                if self._await_commit(attempt, mark, reconnect=True):
                    return mark
        exit_without_cleanup()

    def wait_for_restart(self, reason: str) -> NoReturn:
        def refuse(_: SnapshotReader) -> NoReturn:
            raise Refusal(reason)

        while True:
            self.recover(None, reason, refuse)

    def stop_for_mismatch(self, difference: str) -> NoReturn:
        """No rung can be trusted to do better, so the job stores its snapshot and ends."""
        self.connection.report("mismatch", difference)
        self.wait_for_restart(difference)

    def finish_takeover(self, mark: m.SnapshotId) -> None:
        """The state is in place. Returns once the whole job has agreed to go on with this process."""
        replacement, self.replacement = self.replacement, None
        assert replacement
        with replacement.guarded(), rng.preserved():
            if replacement.is_live:
                self.reconnection.inherited = replacement.snapshot().load("late groups")
            else:
                self.groups.count_on_from(replacement.snapshot().load("late groups"))
            replacement.close()
            self.protection.enter("live")
            if not self._await_commit(replacement.attempt, mark, reconnect=replacement.is_live):
                raise Refusal("the move was cancelled")
        with rng.preserved():
            self.trackers.take_over()

    def _await_commit(self, attempt: int, mark: m.SnapshotId, reconnect: bool) -> bool:
        self.optimizers.go_to(mark.finished)
        self.mailbox.skip_to((mark.boundary[0], mark.boundary[1] + 1))
        if rounds := self.snapshotter.rounds:
            rounds.note_restored(mark)
        self.connection.send(m.Restored(attempt))
        if is_committed := isinstance(self.mailbox.hold(attempt), m.Commit):
            self._commit(attempt, mark, reconnect)
        return is_committed

    def _commit(self, attempt: int, mark: m.SnapshotId, reconnect: bool) -> None:
        if reconnect:
            try:
                self.reconnection.commit()
            except RuntimeError as error:
                # Some of its groups may be in the old generation and some in the new.
                if not self.report_if_fault(error):
                    self.connection.report("communication", describe(error))
                self.wait_for_restart("it has failed to connect")
            self._layouts.rejoin()
            self.checkpoints.forget_plans()
            self.replicas.begin()
        self.snapshotter.keep_only(mark.boundary)
        self.writes.start_monitors()
        self.watchdog.note_iteration(counts=False)
        self.connection.send(m.Resumed(attempt))

    def _fill(self, writer: SnapshotWriter, fill: Fill, is_for_move: bool) -> None:
        writer.add("plain loop", self._is_manual_loop)
        self.replicas.save(writer)
        self.trackers.save(writer)
        self.step_digests.save(writer)
        self.state.write(writer, fill(writer) or self.capture_registered(is_for_move))

    def _add_surroundings(self, writer: SnapshotWriter, mark: m.SnapshotId, is_pausing: bool) -> None:
        writer.add("late groups", self.groups.late())
        writer.add(_FILES, (mark.boundary, guard.flush()))
        writer.add(_LATEST_WRITES, guard.capture(is_pausing))

    def _audit(self, is_early: bool) -> None:
        """Before the first step a save function may well fail, for want of the loop's variables."""
        self.audit_due, self._is_audited = is_early, False
        try:
            trees = self.state.capture_registry()
        except Refusal as refusal:
            if not is_early:  # It may work later, so a move will try again.
                self.connection.send(m.Notice(shorten(f"a move would be cancelled: {refusal}")))
            return
        try:
            self.state.capture_layouts()
        except Exception as error:
            self.protection.refuse("state", "" if is_early else describe(error))
            return
        self._is_audited = True
        self.protection.refuse("state", "")
        self.snapshotter.check_room(self.state.tensors_in(trees), self.state.live_tensors(), is_early)

    @contextmanager
    def _without_trace(self) -> Iterator[None]:
        """For a pass through the model that a plain run would not make."""
        digests = self.step_digests.suspended()
        with digests, self.search.preserved(), self.registry.preserved(), rng.preserved():
            yield

    def _on_obstacle(self, reason: str) -> None:
        """The script has done something that rules a live swap out."""
        self.protection.needs_restart(reason)
        self.replay.give_up(reason)

    def _before_nccl(self, is_tracked: bool) -> None:
        self.replay.before_nccl()
        self.aborter.before_nccl(is_tracked)

    def _tell(self, text: str) -> None:
        self.connection.send(m.Notice(shorten(text)))

    def _is_aborted(self) -> bool:
        return self.mailbox.abort is not None

    def _on_unrepeatable(self, difference: str) -> None:
        text = (
            f"{difference}. That is to be expected if the script's kernels are not repeatable, or if it "
            "goes by the clock. Otherwise it has state outside Python, which no snapshot holds"
        )
        self.connection.send(m.Notice(text, topic="unrepeatable"))

    def _on_new_optimizer(self) -> None:
        self.audit_due = True
        self.replay.note_training()
