"""What both forms of loop do with their rank: end the set-up, stop at a boundary, leave, and take over."""

import signal
from collections.abc import Callable
from contextlib import closing

from torchpass_hpc.comms import record
from torchpass_hpc.comms.groups import Groups
from torchpass_hpc.loop.agent_link import AgentLink, shorten
from torchpass_hpc.loop.coverage import Coverage
from torchpass_hpc.loop.gate import Gate
from torchpass_hpc.loop.leaving import leave
from torchpass_hpc.loop.rank_state import RankState
from torchpass_hpc.loop.reconnect import Reconnection
from torchpass_hpc.loop.takeover import Takeover
from torchpass_hpc.parallel import layouts
from torchpass_hpc.refusal import Refusal, describe
from torchpass_hpc.state import generators
from torchpass_hpc.state.archive import Writer
from torchpass_hpc.wire import messages as m


class Rank:
    def __init__(self, link: AgentLink) -> None:
        self.link = link
        self.gate = Gate(link.send)
        self.coverage = Coverage(link)
        self.state = RankState(self._on_new_optimizer)
        self.takeover = Takeover(link) if link.welcome.origin != "fresh" else None
        self.in_setup = True
        self.audit_due = False
        self._plain_loop = False
        self._stretch: record.Recorder | record.Replayer | None = None
        self._groups = Groups(self._on_obstacle)
        self.reconnection = Reconnection(link, self._groups)
        setup = None
        if self.takeover and self.takeover.is_live:
            setup = self.takeover.given.load("record")
            self._groups.detach(link.welcome.rank, self.takeover.given.load("links"), self.takeover.mismatch)
            record.receive_own_broadcasts(lambda: isinstance(self._stretch, record.Replayer))
        self.begin_stretch("the set-up", setup)

    def begin_stretch(self, name: str, recorded: record.Record | None) -> None:
        """A stretch is code that a replacement runs again: the set-up, or the head of an epoch."""
        if recorded and self.takeover and self.takeover.is_live:
            self._stretch = record.Replayer(recorded, name, self.takeover.mismatch)
        else:
            self._stretch = record.Recorder(self.link.welcome.record_limit)
            if self.coverage.obstacle:
                self._stretch.give_up(self.coverage.obstacle)

    def end_stretch(self) -> record.Record | None:
        stretch, self._stretch = self._stretch, None
        return stretch.finish() if stretch else None

    def end_setup(self, plain_loop: bool) -> None:
        self.in_setup, self._plain_loop = False, plain_loop
        setup = self.end_stretch()
        self._groups.end_setup()
        self.state.end_setup()
        if setup and setup.gap:
            self.coverage.needs_restart(f"the set-up cannot be replayed: {setup.gap}")
        if obstacle := self.state.ddp.obstacle() or layouts.obstacle():
            self.coverage.needs_restart(obstacle)
        if self.takeover and self.takeover.is_live:
            if self._groups.setup_links != self.takeover.given.load("links"):
                self.takeover.mismatch("the set-up does not match its record: it makes other process groups")
            return
        try:
            with closing(Writer()) as writer:
                writer.add("plain loop", plain_loop)
                writer.add("record", setup)
                writer.add("links", self._groups.setup_links)
                self.link.hand_over("record", writer)
        except OSError as error:
            self.coverage.needs_restart(f"the set-up's record cannot be kept: {error}")

    def reach(self, boundary: m.Boundary) -> m.StopAt | None:
        """The order to stop at this boundary, if there is one."""
        safe = self.state.is_safe()
        if self.audit_due and safe and boundary != (0, 0):
            self._audit()
        return self.gate.reach(boundary, safe)

    def snapshot(self, source: object, place: object) -> Writer:
        writer = Writer()
        try:
            writer.add("plain loop", self._plain_loop)
            writer.add("place", place)
            self.state.write(writer, source)
        except BaseException:
            writer.close()
            raise
        return writer

    def pause(self, stop: m.StopAt, boundary: m.Boundary, step: int, snapshot: Callable[[], Writer]) -> None:
        """Returns when the script is to go on, with the old peers or with new ones."""
        try:
            if stop.save:
                with closing(snapshot()) as writer:
                    writer.add("late groups", self._groups.late())
                    self.link.hand_over("snapshot", writer)
        except Exception as error:
            self.link.refuse(stop.attempt, describe(error))
            return
        self.link.send(m.Stopped(stop.attempt, boundary, step))
        match self.gate.hold(stop.attempt, boundary):
            case m.Commit():
                self.reconnection.commit()
                self.link.send(m.Resumed(stop.attempt))
            case m.Raise(signum=signum):
                signal.raise_signal(signum)
            case m.Leave():
                leave()

    def finish_takeover(self, boundary: m.Boundary) -> None:
        """The state is in place. Returns once the whole job has agreed to go on with this process."""
        takeover, self.takeover = self.takeover, None
        assert takeover
        with takeover.guarded(), generators.preserved():
            if takeover.is_live:
                self.reconnection.inherited = takeover.snapshot().load("late groups")
            takeover.close()
        self.gate.skip_to((boundary[0], boundary[1] + 1))
        self.coverage.enter("live")
        self.link.send(m.Restored(takeover.attempt))
        if not isinstance(self.gate.hold(takeover.attempt, None), m.Commit):
            takeover.give_up("the move was cancelled")
        if takeover.is_live:
            self.reconnection.commit()
        self.link.send(m.Resumed(takeover.attempt))

    def _audit(self) -> None:
        self.audit_due = False
        try:
            trees = self.state.capture_parts()
        except Refusal as refusal:
            # It may work later, so a move will try again.
            self.link.send(m.Notice(shorten(f"a move would be cancelled: {refusal}")))
            return
        try:
            if advice := self.state.check_complete(trees):
                self.link.send(m.Notice(advice))
            self.coverage.refuse("state", "")
        except Exception as error:
            self.coverage.refuse("state", describe(error))

    def _on_new_optimizer(self) -> None:
        self.audit_due = True
        if isinstance(self._stretch, record.Recorder):
            # Also what ends the recording in a script that imports the library and never uses it.
            self._stretch.give_up("it steps an optimizer")

    def _on_obstacle(self, reason: str) -> None:
        self.coverage.needs_restart(reason)
        if self._stretch:
            self._stretch.give_up(reason)
