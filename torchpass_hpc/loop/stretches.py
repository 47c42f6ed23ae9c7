"""A stretch is code that a replacement runs again: the script's set-up, or the head of an epoch."""

import importlib
from collections.abc import Callable
from contextlib import closing

from torchpass_hpc.comms import record
from torchpass_hpc.comms.groups import Groups
from torchpass_hpc.loop.agent_link import AgentLink, shorten
from torchpass_hpc.loop.coverage import Coverage
from torchpass_hpc.loop.takeover import Takeover, end_setup
from torchpass_hpc.setup import process
from torchpass_hpc.state.writer import Writer
from torchpass_hpc.wire import messages as m


class Stretches:
    """Records each one's collectives; in a replacement beside live peers, answers them from the record."""

    def __init__(
        self, link: AgentLink, coverage: Coverage, takeover: Takeover | None, before_nccl: Callable[[], None]
    ) -> None:
        self._link = link
        self._coverage = coverage
        self._replaying = takeover if takeover and takeover.is_live else None
        self._current: record.Recorder | record.Replayer | None = None
        self._before_nccl = before_nccl
        self.groups = Groups(self.on_obstacle, self._on_nccl)
        setup = None
        if replaying := self._replaying:
            setup = replaying.given.load("record")
            self.groups.detach(link.welcome.rank, replaying.given.load("links"), replaying.mismatch)
            record.receive_own_broadcasts(lambda: isinstance(self._current, record.Replayer))
        self.begin("the set-up", setup)

    def begin(self, name: str, recorded: record.Record | None) -> None:
        if recorded and self._replaying:
            self._current = record.Replayer(recorded, name, self._replaying.mismatch)
        else:
            self._current = record.Recorder(self._link.welcome.record_limit, recorded, self._why_not_record)
            if self._coverage.obstacle:
                self._current.give_up(self._coverage.obstacle)

    def end(self) -> record.Record | None:
        stretch, self._current = self._current, None
        return stretch.finish() if stretch else None

    def end_setup(self, plain_loop: bool) -> None:
        end_setup()
        if edited := process.edited_files():
            text = f"{', '.join(edited)} changed after the job began, which goes on with the earlier text"
            self._link.send(m.Notice(shorten(text)))
        setup = self.end()
        self.groups.end_setup()
        if setup and setup.gap:
            self._coverage.needs_restart(f"the set-up cannot be replayed: {setup.gap}")
        if replaying := self._replaying:
            if self.groups.setup_links != replaying.given.load("links"):
                replaying.mismatch("the set-up does not match its record: it makes other process groups")
            return
        try:
            with closing(Writer()) as writer:
                writer.add("plain loop", plain_loop)
                writer.add("record", setup)
                writer.add("links", self.groups.setup_links)
                self._link.hand_over(writer)
        except OSError as error:
            self._coverage.needs_restart(f"the set-up's record cannot be kept: {error}")

    def note_training(self) -> None:
        """Also what ends the recording in a script that imports the library and never uses it."""
        if self._link.is_dormant:
            end_setup()
        if isinstance(self._current, record.Recorder):
            self._current.give_up("it steps an optimizer")

    def on_obstacle(self, reason: str) -> None:
        self._coverage.needs_restart(reason)
        if self._current:
            self._current.give_up(reason)

    def _why_not_record(self) -> str:
        """Recording waits for each collective, which a script without the library must be spared."""
        if self._link.is_dormant and not _may_use_library():
            return "a collective came before any file that imports torchpass_hpc had been read"
        return ""

    def _on_nccl(self) -> None:
        """A live swap needs NCCL's watchdog switched off, which a script without the library must keep."""
        if self._link.is_dormant and _may_use_library():
            importlib.import_module("torchpass_hpc")
        elif self._link.is_dormant:
            self.on_obstacle(
                "an NCCL group was made before any file that imports torchpass_hpc had been read"
            )
        self._before_nccl()


def _may_use_library() -> bool:
    return process.sources().mention(b"import torchpass_hpc", b"from torchpass_hpc")
