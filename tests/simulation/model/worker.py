"""One rank's process: a single step loop with one collective in each step. See torchpass_hpc/loop."""

import functools
import signal
from enum import Enum, auto

from simulation.model.weights import Weights
from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker.rounds import SnapshotRounds

_LOOP_END_PATIENCE = 20.0
_SETUP_SECONDS = 1.0
_SLOW_OPTIMIZERS = 5
"""With replicas, one in so many lasts until the rank's next turn, so that a halt can find it running."""


class Phase(Enum):
    SETUP = auto()
    BOUNDARY = auto()
    STEP = auto()
    OPTIMIZER = auto()
    LOOP_END = auto()
    EPILOGUE = auto()
    HELD = auto()
    """Stopped at a boundary, or restored: it waits for a verdict."""
    BROKEN = auto()
    PARKED = auto()
    TRIED = auto()
    DEAD = auto()


ACTIVE = (Phase.BOUNDARY, Phase.STEP, Phase.OPTIMIZER, Phase.LOOP_END, Phase.EPILOGUE)


def mark(step):
    return m.SnapshotId((0, step), step, step)


class Worker:
    def __init__(self, world, supervisor, rank, start):
        self.rank = rank
        self.start = start
        self.supervisor = supervisor
        self.phase = Phase.SETUP
        self.is_tentative = start.origin != "fresh"
        self.is_dismissed = False
        self.is_on_trial = start.is_trial
        self.status = None
        self.protection = m.ProtectionReport("absent")
        self.step = 0
        self.origin = 0
        """Stands for the state's bits: the generation that has computed it."""
        self.group = self.attempt = start.attempt
        self.is_copied = False
        self.weights = Weights(world.shape, rank)
        self.weights.go_to(0, 0)
        self.dies_in = ""
        self.has_communicators = False
        self._world = world
        self._is_protected = world.shape.script != "unprotected"
        self._earliest = (0, 0)
        self._is_promised = False
        self._stop = None
        self._can_go_back = False
        self._restored_at = (0, 0)
        self._loop_closes_at = 0.0
        self.rounds = None
        if self._is_protected:
            self.protection = m.ProtectionReport("starting", "", True)
        if self._is_protected and world.shape.budget:
            tell = functools.partial(supervisor.rounds.hear, self)
            self.rounds = SnapshotRounds(tell, start.origin == "fresh", lambda: world.now)
            self.rounds.pins = lambda: [(0, supervisor.memory.pinned)]

    @property
    def is_active(self):
        return self.phase in ACTIVE and not self.supervisor.is_frozen

    def turn(self):
        if self.phase is Phase.SETUP:
            self._finish_setup()
        elif self.phase in ACTIVE:
            self._world.invariants.on_run(self)
            if self.phase is Phase.STEP:
                self._run_collective()
            elif self.phase is Phase.OPTIMIZER:
                self._finish_step()
            elif self.phase is Phase.EPILOGUE:
                self.exit(0)
            if self.phase is Phase.BOUNDARY and not self._is_promised:
                self._reach_boundary()
            if self.phase is Phase.LOOP_END and self._world.now >= self._loop_closes_at:
                self.phase = Phase.EPILOGUE
                self._cover("over")

    def exit(self, status):
        if self.phase is not Phase.DEAD:
            self.phase, self.status = Phase.DEAD, status
            self.supervisor.on_exit(self)

    def die(self):
        self.exit(-signal.SIGKILL)

    def fail(self, kind):
        if self._is_protected:
            self.phase = Phase.BROKEN
            self.supervisor.fail(self, kind, f"a {kind} error")
        else:
            self.exit(1)

    def park(self, attempt):
        if not self._is_protected:
            return m.Parked(attempt, None, 0, "it does not use the library")
        self.phase, self._is_promised, self._stop = Phase.PARKED, False, None
        earliest = (0, max(0, self.step - 1)) if self._can_go_back else None
        if self.rounds:
            self.rounds.obey(m.Abort(attempt))
            earliest = earliest and self.rounds.oldest and max(self.rounds.oldest, self._restored_at)
        reason = "" if earliest else "it is outside its step loop"
        return m.Parked(attempt, earliest, self.step, reason, self.weights.park())

    def restore(self, attempt, boundary):
        if self.supervisor.takes_refusal():
            self._say(m.Refused(attempt, f"rank {self.rank} cannot load its state", True))
            return
        self.origin = self.supervisor.memory.origin(self.rank, boundary[1])
        self.phase, self.attempt, self.step = Phase.HELD, attempt, boundary[1]
        self._earliest, self._can_go_back, self._restored_at = (0, self.step + 1), True, boundary
        self.weights.go_to(self.step, self.origin)
        self.weights.note_full()
        self._world.invariants.on_restore(self)
        self._cover(self._world.shape.script)
        if self.rounds:
            self.rounds.note_restored(mark(self.step))
        self._say(m.Restored(attempt))

    def post(self, order):
        if isinstance(order, m.Admit):
            self.is_on_trial = False
            self.phase = Phase.BOUNDARY if self.phase is Phase.TRIED else self.phase
        if not self._is_protected:
            return
        if self.rounds:
            self.rounds.obey(order)
        if getattr(order, "takes_small", None) is not None:
            self.weights.is_on = order.takes_small and self._world.shape.replicas
        match order:
            case m.Connect():
                self._say(m.Connected(order.attempt))
            case m.ProposeStop():
                self._is_promised, self._stop = True, None
                self._say(m.EarliestStop(order.attempt, self._earliest))
            case m.StopAt():
                self._is_promised, self._stop = False, order
                if self.phase is Phase.HELD and order.boundary > (0, self.step):
                    self.phase = Phase.STEP
            case m.LoopEnded():
                self._loop_closes_at = 0.0
            case m.Leave():
                self.is_dismissed = True
                self.exit(0)
            case m.Commit() | m.Cancel() | m.Raise():
                self._is_promised, self._stop = False, None
                if self.phase is Phase.HELD and order.attempt >= self.attempt:
                    self._take_verdict(order)

    def _take_verdict(self, order):
        if isinstance(order, m.Commit) and order.attempt == self.attempt:
            self.phase, self.group, self.is_copied = Phase.STEP, order.attempt, bool(self.rounds)
            self._world.join_group(self)
            self._say(m.Resumed(order.attempt))
        elif self.is_tentative or self.supervisor.generation is None:
            self.phase = Phase.PARKED
        elif isinstance(order, m.Raise) and order.signum == signal.SIGTERM:
            self.exit(-order.signum)
        else:
            self.phase = Phase.STEP

    def _finish_setup(self):
        if self.start.origin == "live" and self._world.shape.setup == "waits":
            return
        if self._is_protected:
            self.supervisor.memory.records.add(self.rank)
        if self.start.origin == "fresh":
            self.phase = Phase.BOUNDARY
            self._world.join_group(self)
            if self.is_on_trial:
                self._report_trial()
        elif self.start.origin == "warm":
            self.phase = Phase.PARKED
            self.restore(self.attempt, self.start.boundary)
        else:
            self.phase = Phase.PARKED
            refusal = m.Refused(self.attempt, "the set-up does not match its record", True)
            self._say(refusal if self.supervisor.takes_refusal() else m.Prepared(self.attempt))

    def _report_trial(self):
        world = self._world
        has_loaded = world.shape.resumes and self.rank == 0
        self.phase = Phase.TRIED
        self.supervisor.report(m.Tried(self.attempt, self.rank, "last.pt" if has_loaded else ""))

    def _reach_boundary(self):
        stop, world = self._stop, self._world
        if self.step == world.shape.steps:
            self.phase, self._earliest = Phase.LOOP_END, (1, 0)
            self._loop_closes_at = world.now + _LOOP_END_PATIENCE if self._is_protected else 0.0
            if stop and stop.boundary < self._earliest:
                self._say(m.StopMissed(stop.attempt, self._earliest))
            self._say(m.LoopEnded(0))
            return
        self.phase, self._earliest, self.is_copied = Phase.STEP, (0, self.step + 1), not self._is_protected
        if self._is_protected:
            self._can_go_back = True
            self._cover(world.shape.script)
        is_stopping = bool(stop and stop.boundary <= (0, self.step))
        if self.rounds:
            self._take_if_due(is_stopping)
        elif self._is_protected:
            self.supervisor.memory.keep(self.rank, self.step, self.origin)
        if is_stopping:
            self.phase, self.attempt = Phase.HELD, stop.attempt
            self._say(m.Stopped(stop.attempt, mark(self.step)))
        else:
            self._enter_collective()

    def _take_if_due(self, is_stopping):
        rounds, here, self.is_copied = self.rounds, mark(self.step), True
        if is_taken := rounds.arrive(here, ends_step=True, is_safe=True) or is_stopping:
            rounds.make_room()
            rounds.note_taken(here, is_stopping)
            self.supervisor.rounds.take(self)
            self.weights.note_full()
        elif key := self.weights.name(self.step):
            self.supervisor.replicas.take(self, key)
        rounds.leave(is_taken, is_quiet=True)
        if is_stopping:
            rounds.go_to(here)

    def _enter_collective(self):
        self.weights.begin_step(self.step)
        self.is_copied = self.is_copied or self.supervisor.copy(self)
        if self.is_copied:
            self._world.entered.setdefault((self.group, self.step), set()).add(self.rank)

    def _run_collective(self):
        world = self._world
        self._enter_collective()
        if not self.is_copied:
            return
        name, peers = self.supervisor.name, world.groups[self.group]
        near = [peer for peer in peers if world.network.reaches(name, peer.supervisor.name)]
        if len(world.entered[self.group, self.step]) == len(near) == self.start.slot.world_size:
            self.phase = Phase.OPTIMIZER
            self.weights.begin_optimizer()
            if self.dies_in == "optimizer":
                self.die()
            elif not (world.shape.replicas and (self.rank + self.step) % _SLOW_OPTIMIZERS == 0):
                self._finish_step()
        elif any(peer.phase is Phase.DEAD and peer.step < world.shape.steps for peer in near):
            self.fail("communication")

    def _finish_step(self):
        self.phase, self.step, self.origin = Phase.BOUNDARY, self.step + 1, self.group
        self.weights.go_to(self.step, self.origin)
        self._world.invariants.on_step(self)
        if not self.supervisor.agent_status.has_trained:
            self.supervisor.update(has_trained=True)
        if self._world.is_cursed(self):
            self.exit(-signal.SIGSEGV)

    def _cover(self, level):
        if self._is_protected and level != self.protection.level:
            self.protection = m.ProtectionReport(
                level, "it cannot be rewound" if level == "restart" else "", True
            )
            self._can_go_back = level != "over"
            self.supervisor.update(setup_seconds=self.supervisor.agent_status.setup_seconds or _SETUP_SECONDS)

    def _say(self, reply):
        if self._is_protected:
            self.supervisor.on_reply(self, reply)
