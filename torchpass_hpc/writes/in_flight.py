"""Decides at each boundary whether a write in flight rules a snapshot out, and whether to wait for it."""

import time
from collections.abc import Callable, Collection

from torchpass_hpc.writes import monitors, queues
from torchpass_hpc.writes.databases import Databases
from torchpass_hpc.writes.retention import Retention
from torchpass_hpc.writes.starts import Starts
from torchpass_hpc.writes.work import PATIENCE, Call, Child, Work

_LOOK_INTERVAL = 0.002
_PATIENCE_WHILE_BLOCKED = 1.0
"""A thread that waits for an event may well be waiting for the script."""
_PATIENCE_WITH_SETUP = 5.0
_PATIENCE_AT_FAILURE = 20.0
_PATIENCE_WITH_TURN = 0.05
"""Most turns of a monitor are over so soon that a wait costs less than a skipped snapshot."""
_LONGEST_STALL = 600.0
"""Beyond this the retained snapshot is worse than the script's own checkpoints are likely to be."""
_WAY_OUT = "end it within the step, or begin it before the training loop"
_MANY = 256


class Writes:
    """The work of one rank that may be writing a file. Called on the script's thread.

    The rank skips its snapshots while there is any, and the job retains the one before. A failure then goes
    back to that one, and the script begins the write again.
    """

    def __init__(self, retention: Retention, tell: Callable[[str], None]) -> None:
        self._retention = retention
        self._tell = tell
        self._databases = Databases()
        self._work: dict[Work, int] = {}
        """With the number of due snapshots before it began."""
        self._due = 0
        self._last_begun = self._begun_before = -2
        self._in_setup = True
        self._blocked: set[Work] = set()
        self._flew_last: set[Work] = set()
        self._awaited: tuple[int, float, list[Work]] = (-1, 0.0, [])
        self._is_told = False
        self._starts = Starts(self.add)
        self.is_quiet = True
        """Whether nothing that would outlast a short wait was in flight at the latest safe boundary."""
        self.refusal = ""
        """Why the rank was not protected at the latest boundary."""

    def install(self) -> None:
        self._starts.install()
        queues.follow(self._starts, self.add)
        self._databases.install()

    def add(self, work: Work) -> None:
        """Called on any thread. The set-up's children are servers, and a replacement starts its own."""
        if self._in_setup and isinstance(work, Child):
            return
        if self._in_setup and isinstance(work, Call):
            work.patience, work.is_from_setup = _PATIENCE_WITH_SETUP, True
        if len(self._work) % _MANY == _MANY - 1:
            self._forget([each for each in list(self._work) if each.is_done()])
        self._work[work] = self._due

    def end_setup(self) -> None:
        self._in_setup = False

    def start_monitors(self) -> None:
        """After a restore, once their writes reach the job's files."""
        monitors.start_missing(self._starts.start_thread)

    def allows_snapshot(
        self, is_due: bool, is_aborted: Callable[[], bool], is_starting: bool = False
    ) -> bool:
        """At a boundary where the job does not stop. A rank `is_starting` until it is protected."""
        flying = self._in_flight()
        # Protection begins at a boundary with no write in flight, and overlapping writes would leave none.
        if is_starting and self._flew_last and set(flying) - self._flew_last and self.wait(is_aborted):
            flying = []
        self._flew_last = {each for each in flying if is_starting and not each.is_periodic}
        self.is_quiet = all(each.is_periodic for each in flying)
        if is_due and flying and all(each.is_periodic for each in flying):
            deadline = time.monotonic() + _PATIENCE_WITH_TURN
            flying = [] if self.wait(lambda: time.monotonic() > deadline) else flying
        stalled = next((each for each in flying if each.stalled_for() > _LONGEST_STALL), None)
        self.refusal = (
            f"{stalled.name} does not end, and a new process would lack it; {_WAY_OUT}" if stalled else ""
        )
        if not is_due or stalled:
            return not flying
        if any(self._work.get(each) == self._due and not each.is_periodic for each in flying):
            self._begun_before, self._last_begun = self._last_begun, self._due
        is_new, self._due = self._last_begun == self._due, self._due + 1
        # Writes that follow on each other, on any ranks, must leave room for a snapshot.
        is_crowded = is_new and self._last_begun == self._begun_before + 1
        is_overdue = self._retention.age > PATIENCE and (is_new or all(each.is_periodic for each in flying))
        if not flying or ((is_crowded or is_overdue) and self.wait(is_aborted)):
            return True
        if not self._retention.skip() and self.wait(is_aborted):
            return True
        if not self._is_told and (self._retention.last is None or self._retention.age > PATIENCE):
            self._is_told = True
            self._tell(f"no snapshot can be taken until {flying[0].name} has ended")
        return False

    def delays(self, attempt: int) -> bool:
        """Whether training is to go on although the attempt asks for a pause, which would only be longer."""
        flying = self._in_flight()
        if attempt != self._awaited[0]:
            self._awaited = (attempt, time.monotonic() + PATIENCE, flying)
        _, deadline, earlier = self._awaited
        return any(
            (each in earlier or each in self._blocked)
            if each.can_be_awaited()
            else time.monotonic() < deadline
            for each in flying
        )

    def obstacle(self) -> str:
        return next((f"{each.name} does not end" for each in self._in_flight()), "")

    def wait(self, is_in_vain: Callable[[], bool]) -> bool:
        """Whether nothing is in flight any longer. Each piece of work has its own deadline."""
        active = time.monotonic()
        while flying := self._in_flight():
            if is_in_vain() or not all(
                each.can_be_awaited() and each not in self._blocked for each in flying
            ):
                return False
            if not all(each.waits_for_script() for each in flying):
                active = time.monotonic()
            elif time.monotonic() > active + _PATIENCE_WHILE_BLOCKED:
                self._blocked.update(flying)
            time.sleep(_LOOK_INTERVAL)
        return True

    def has_busy_threads(self) -> bool:
        """Called on any thread, while the script's stands still."""
        own = (each for each in list(self._work) if not (isinstance(each, Child) or each.is_from_setup))
        return any(not each.is_done() and each.is_in_flight() and not each.waits_for_script() for each in own)

    def bring_to_rest(self) -> str:
        """Before files go back to a snapshot. Returns what may still write to them, if anything."""
        for transaction in self._databases.all():
            try:
                transaction.roll_back()
            except Exception:
                return f"{transaction.name} belongs to another thread"
        deadline = time.monotonic() + _PATIENCE_AT_FAILURE
        self.wait(lambda: time.monotonic() > deadline)
        return self.obstacle()

    def _in_flight(self) -> list[Work]:
        flying = []
        for work in (*self._databases.all(), *list(self._work)):
            if work.is_done():
                self._forget([work])
            elif not work.is_in_flight():
                work.note_rest()
                self._blocked.discard(work)
            elif work.is_from_setup and not work.can_be_awaited():
                self._forget([work])
            else:
                flying.append(work)
        return flying

    def _forget(self, ended: Collection[Work]) -> None:
        for work in ended:
            self._work.pop(work, None)
            self._blocked.discard(work)
