"""What the step machine does with its rank: snapshot it, pause it, park it, and take it over."""

import signal
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import ClassVar, Literal, NoReturn

from torchpass_hpc import guard
from torchpass_hpc.comms.errors import classify
from torchpass_hpc.loop.agent_link import AgentLink, shorten
from torchpass_hpc.loop.coverage import Coverage
from torchpass_hpc.loop.freeing import Freeing
from torchpass_hpc.loop.gate import Aborted, Gate
from torchpass_hpc.loop.keeper import Keeper
from torchpass_hpc.loop.leaving import leave
from torchpass_hpc.loop.pace import Pace
from torchpass_hpc.loop.progress import ProgressReporter
from torchpass_hpc.loop.rank_state import RankState, Registered
from torchpass_hpc.loop.reconnect import Reconnection
from torchpass_hpc.loop.replica_check import ReplicaCheck
from torchpass_hpc.loop.step_digests import StepDigests
from torchpass_hpc.loop.stretches import Stretches
from torchpass_hpc.loop.takeover import Takeover
from torchpass_hpc.loop.warm_up import WarmUp
from torchpass_hpc.loop.watch import Watch
from torchpass_hpc.parallel.checkpoints import Checkpoints
from torchpass_hpc.refusal import Refusal, describe
from torchpass_hpc.state import generators
from torchpass_hpc.state.reader import Reader
from torchpass_hpc.state.writer import Writer
from torchpass_hpc.trackers.trackers import Trackers
from torchpass_hpc.transparent.graph.exemptions import Exemptions
from torchpass_hpc.transparent.program import Program
from torchpass_hpc.wire import messages as m
from torchpass_hpc.writes.in_flight import Writes

Fill = Callable[[Writer], Registered | None]

_FILES = "files"
_END_PATIENCE = 3
"""In heartbeat timeouts. A rank that gives up waiting for its peers only forgoes a live swap."""


class Rank:
    current: "ClassVar[Rank | None]" = None
    """This process's, if an agent has started it."""

    def __init__(self, link: AgentLink) -> None:
        Rank.current = self
        self.link = link
        self.gate = Gate(link.send)
        self.watch = Watch(link, self.gate)
        self.coverage = Coverage(link)
        self.keeper = Keeper(link, self.gate, self.coverage)
        self.pace = Pace(link)  # After the keeper, whose wait before a backward pass it must leave out.
        self.progress = ProgressReporter(link)
        if not link.welcome.may_swap:
            self.coverage.needs_restart("the site has set recovery.live_swap to false")
        self.freeing = Freeing(link, self.gate, self.coverage, lambda: self.stretches.groups.communicators())
        self.takeover = Takeover(link, self.gate) if link.welcome.origin != "fresh" else None
        self.stretches = Stretches(link, self.coverage, self.takeover, self.freeing.before_nccl)
        self.state = RankState(
            self._on_new_optimizer,
            self.stretches.on_obstacle,
            self.keeper.wait,
            lambda: self.step_digests.suspended(),
        )
        self.step_digests = StepDigests(
            link.step_digests,
            self.state.trainers,
            self._is_aborted,
            self.stop_for_mismatch,
            self._on_unrepeatable,
        )
        self.replicas = ReplicaCheck(
            link.welcome.rank, self.state, self._is_aborted, link.welcome.heartbeat_timeout
        )
        self.writes = Writes(self.keeper.retention, self._tell)
        self.writes.install()
        self.trackers = Trackers(self.takeover is not None, self._tell)
        if self.takeover:
            self.trackers.expect(self.takeover.given)
        self.trackers.install()
        self.checkpoints = Checkpoints(
            lambda: self.takeover is not None, self.stretches.on_obstacle, self.writes.add
        )
        self.reconnection = Reconnection(link, self.stretches.groups, self.freeing)
        self._warm_up = WarmUp(link, self.state)
        self.in_setup = True
        self.loops_of: Literal["library", "script"] | None = None
        """Whose loops are followed: whichever has come first."""
        self.audit_due = True
        self._snapshot_boundary: m.Boundary | None = None
        self._attempt = 0
        """Of the latest recovery."""
        self._is_vetted = self._is_failure_told = False
        self._plain_loop = False

    def end_setup(self, plain_loop: bool, search: Program, exemptions: Exemptions) -> None:
        self.in_setup, self._plain_loop = False, plain_loop
        self.state.end_setup()
        self.writes.end_setup()
        self.trackers.end_setup(self.takeover.snapshot if self.takeover else None)
        self.stretches.end_setup(plain_loop)
        self.coverage.refuse("files", guard.obstacle_to_setup())
        self.freeing.end_setup()
        self._warm_up.end_setup(plain_loop)
        self.step_digests.follows_inputs = not self.state.layouts.has_pipelines()
        self.state.begin_search(search, exemptions)

    def reach(self, boundary: m.Boundary, may_stop: bool, is_first: bool) -> tuple[bool, m.StopAt | None]:
        """Whether the boundary is safe, and the order to stop there if there is one."""
        self.watch.note_turn()
        self.freeing.abandoning.tidy()
        self.checkpoints.tidy()
        self._warm_up.at_boundary()
        safe = self.state.is_safe() and may_stop
        every = self.keeper.every if self.coverage.has_snapshots else 0
        is_due = bool(every) and (is_first or self.state.trainers.finished % every == 0)
        is_quiet = safe and self.writes.allows_snapshot(is_due, self._is_aborted)
        self.coverage.refuse("writes", self.writes.refusal)
        is_quiet = is_quiet and not self.checkpoints.is_cut_short()
        if is_quiet and self.audit_due:
            self._audit(is_early=boundary == (0, 0))
        stop = self.gate.reach(boundary, lambda order: safe and not self.writes.delays(order.attempt))
        if stop:
            is_quiet = self.writes.wait(is_in_vain=lambda: self.gate.is_cancelled(stop))
            if not (is_quiet or self.gate.is_cancelled(stop)) and (stop.save or every):
                self.link.refuse(stop.attempt, self.writes.obstacle())
                return False, None
            is_quiet = is_quiet and not self.checkpoints.is_cut_short()
        return is_quiet, stop

    def wants_snapshot(self, stop: m.StopAt | None, is_first: bool) -> bool:
        if self.state.layouts.ddp.has_uneven_inputs():
            self.keeper.stop("ranks inside DDP's join() have no common step to return to")
        if obstacle := guard.obstacle_to_steps():
            self.keeper.stop(obstacle)
        if stop and (stop.save or self.keeper.every):
            return True
        return not self.coverage.is_refused and self.keeper.is_due(self.state.trainers.finished, is_first)

    def capture_registered(self, is_for_move: bool) -> Registered:
        return Registered(generators.capture(), self.state.capture_parts(self._is_vetted and not is_for_move))

    def begin_snapshot(self, stop: m.StopAt | None, fill: Fill) -> Writer | None:
        """None if it failed, which has then been reported."""

        def fill_all(writer: Writer) -> None:
            writer.add("plain loop", self._plain_loop)
            self.replicas.save(writer)
            self.trackers.save(writer)
            self.state.write(writer, fill(writer) or self.capture_registered(bool(stop and stop.save)))

        try:
            return self.keeper.begin(fill_all)
        except Exception as error:
            self.report_unsaved(stop, error)
            return None

    def report_unsaved(self, stop: m.StopAt | None, error: Exception) -> None:
        if stop and stop.save:
            self.link.refuse(stop.attempt, describe(error))
        if self.keeper.every:
            self.keeper.fail(describe(error))

    def finish_snapshot(self, writer: Writer, mark: m.Mark) -> None:
        writer.add("late groups", self.stretches.groups.late())
        writer.add(_FILES, (mark.boundary, guard.flush()))
        self.keeper.finish(mark)
        self._snapshot_boundary = mark.boundary

    def follow_files(self) -> None:
        """The script goes on. If it may have to return to the latest snapshot, so may its files."""
        guard.mark(self._snapshot_boundary if self.coverage.has_snapshots else None, self.keeper.retained)
        if not self._is_failure_told and (failure := guard.journal_failure()):
            self._is_failure_told = True
            self._tell(
                f"changes to files cannot be noted in the state directory ({failure}). Until that is mended, "
                "a step that runs again may write its lines again"
            )

    @contextmanager
    def restoring_files(self, snapshot: Reader) -> Iterator[None]:
        """Around the restoring of the state, which may open them."""
        if self.takeover:  # What it has begun again must end while the guard is up.
            self.writes.wait(self._is_aborted)
        boundary, offsets = snapshot.get(_FILES, (None, {}))
        if boundary:
            guard.roll_back(
                boundary, self.takeover.attempt if self.takeover else self._attempt, self.gate.check
            )
        yield
        guard.go_on(offsets)
        self._snapshot_boundary = boundary

    def pause(self, stop: m.StopAt, mark: m.Mark) -> None:
        """Returns when the script is to go on, with the old peers or with new ones."""
        self.keeper.wait_until_handed_over()
        self.gate.check()
        self.link.send(m.Stopped(stop.attempt, mark))
        match self.gate.hold(stop.attempt, mark.boundary):
            case m.Commit():
                self._commit(stop.attempt, mark, reconnect=True)
            case m.Raise(signum=signum):
                signal.raise_signal(signum)
            case m.Leave():
                leave()

    def report_if_fault(self, error: BaseException) -> bool:
        """True if the error comes from a failure elsewhere, or from hardware, and a recovery will follow."""
        kind = classify(error)
        if kind == "device" or (kind and not self.gate.abort):
            self.link.report(kind, describe(error))
        return kind is not None

    def end_step(self, error: BaseException | None) -> bool:
        """Whether the step has been cut short or spoilt by a failure, and a recovery will follow."""
        try:
            is_spoilt = self.report_if_fault(error) if error else self.freeing.is_step_spoilt()
        except RuntimeError as late:
            if not (is_spoilt := self.report_if_fault(late)):
                raise
        if not is_spoilt:
            self.freeing.is_covered.clear()
        return is_spoilt

    def wait_for_peers(self, loop: int, can_repeat: bool) -> None:
        """A peer may yet fail in the last step, which this rank can repeat only from inside the loop."""
        self.gate.skip_to((loop + 1, 0))
        patience = _END_PATIENCE * self.link.welcome.heartbeat_timeout if can_repeat else 0.0
        self.gate.wait_for_loop_end(loop, patience)

    def recover(
        self, earliest: m.Boundary | None, reason: str, restore: Callable[[Reader], m.Mark]
    ) -> m.Mark:
        """Parks until the job goes on. `restore` goes back to a snapshot no older than `earliest`."""
        finished = self.state.trainers.finished
        while isinstance(order := self.gate.take_abort(), m.Abort):
            attempt = order.attempt
            self.freeing.wait_until_free()
            if self.checkpoints.is_cut_short():
                earliest, reason = None, "its async_save has been cut short, and is abandoned"
            elif self.freeing.obstacle:
                earliest, reason = None, self.freeing.obstacle
            elif writer := self.writes.bring_to_rest():
                earliest, reason = None, writer
            guard.park()
            self.link.send(m.Parked(attempt, earliest, finished, shorten(reason)))
            try:
                attempt, descriptors = self.gate.wait_for_snapshot(attempt)
                self._attempt = attempt
                with closing(Reader(descriptors)) as snapshot:
                    mark = restore(snapshot)
                    self.reconnection.inherited = snapshot.load("late groups")
            except Aborted:
                continue
            except Exception as error:
                earliest, reason = None, describe(error)
                self.link.refuse(attempt, reason, restart_would_help=True)
                continue
            with suppress(Aborted):
                if self._await_commit(attempt, mark, reconnect=True):
                    return mark
        leave()

    def wait_for_restart(self, reason: str) -> NoReturn:
        def refuse(_: Reader) -> NoReturn:
            raise Refusal(reason)

        while True:
            self.recover(None, reason, refuse)

    def stop_for_mismatch(self, difference: str) -> NoReturn:
        """No rung can be trusted to do better, so the job stores its snapshot and ends."""
        self.link.report("mismatch", difference)
        self.wait_for_restart(difference)

    def finish_takeover(self, mark: m.Mark) -> None:
        """The state is in place. Returns once the whole job has agreed to go on with this process."""
        takeover, self.takeover = self.takeover, None
        assert takeover
        with takeover.guarded(), generators.preserved():
            if takeover.is_live:
                self.reconnection.inherited = takeover.snapshot().load("late groups")
            else:
                self.stretches.groups.count_on_from(takeover.snapshot().load("late groups"))
            takeover.close()
            self.coverage.enter("live")
            if not self._await_commit(takeover.attempt, mark, reconnect=takeover.is_live):
                raise Refusal("the move was cancelled")
        with generators.preserved():
            self.trackers.take_over()

    def _await_commit(self, attempt: int, mark: m.Mark, reconnect: bool) -> bool:
        self.state.trainers.go_to(mark.finished)
        self.gate.skip_to((mark.boundary[0], mark.boundary[1] + 1))
        self.link.send(m.Restored(attempt))
        if is_committed := isinstance(self.gate.hold(attempt), m.Commit):
            self._commit(attempt, mark, reconnect)
        return is_committed

    def _commit(self, attempt: int, mark: m.Mark, reconnect: bool) -> None:
        if reconnect:
            try:
                self.reconnection.commit()
            except RuntimeError as error:
                # Some of its groups may be in the old generation and some in the new.
                if not self.report_if_fault(error):
                    self.link.report("communication", describe(error))
                self.wait_for_restart("it has failed to connect")
            self.state.layouts.rejoin()
            self.checkpoints.forget_plans()
            self.replicas.begin()
        self.keeper.keep_only(mark.boundary)
        self.writes.start_monitors()
        self.watch.note_turn(counts=False)
        self.link.send(m.Resumed(attempt))

    def _audit(self, is_early: bool) -> None:
        """Before the first step a save function may well fail, for want of the loop's variables."""
        self.audit_due, self._is_vetted = is_early, False
        try:
            trees = self.state.capture_parts()
        except Refusal as refusal:
            if not is_early:  # It may work later, so a move will try again.
                self.link.send(m.Notice(shorten(f"a move would be cancelled: {refusal}")))
            return
        try:
            self.state.capture_layouts()
        except Exception as error:
            self.coverage.refuse("state", "" if is_early else describe(error))
            return
        self._is_vetted = True
        self.coverage.refuse("state", "")
        self.keeper.check_room(self.state.tensors_in(trees), self.state.residents())

    def _tell(self, text: str) -> None:
        self.link.send(m.Notice(shorten(text)))

    def _is_aborted(self) -> bool:
        return self.gate.abort is not None

    def _on_unrepeatable(self, difference: str) -> None:
        text = (
            f"{difference}. That is to be expected if the script's kernels are not repeatable, or if it "
            "goes by the clock. Otherwise it has state outside Python, which no snapshot holds"
        )
        self.link.send(m.Notice(text, topic="unrepeatable"))

    def _on_new_optimizer(self) -> None:
        self.audit_due = True
        self.stretches.note_training()
