"""A section is code that a replacement runs again: the script's set-up, or the prologue of an epoch."""

import importlib
from collections.abc import Callable
from contextlib import closing
from typing import NoReturn

from torchpass_hpc.comms import replay
from torchpass_hpc.comms.broadcast_files import BroadcastFiles
from torchpass_hpc.comms.groups import Groups
from torchpass_hpc.setup import process
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.wire import leftovers
from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker.connection import AgentConnection, shorten
from torchpass_hpc.worker.protection import Protection
from torchpass_hpc.worker.replacement import Replacement, end_setup


class CollectiveReplay:
    """Records each one's collectives; in a replacement beside live peers, answers them from the record."""

    def __init__(
        self,
        connection: AgentConnection,
        protection: Protection,
        replacement: Replacement | None,
        groups: Groups,
    ) -> None:
        self.on_mismatch: Callable[[str], NoReturn] | None = None
        """Set while a survivor runs sections again, which are then answered from the record too."""
        self._connection = connection
        self._protection = protection
        self._replaying = replacement if replacement and replacement.is_live else None
        self._current: replay.Recorder | replay.Replayer | None = None
        self._groups = groups
        setup = None
        if replaying := self._replaying:
            setup = replaying.given.load("record")
            self._groups.detach(connection.welcome.rank, replaying.given.load("links"), replaying.mismatch)
            replay.receive_own_broadcasts(lambda: isinstance(self._current, replay.Replayer))
        folder = process.journal().folder
        self.begin("the set-up", setup, BroadcastFiles(leftovers.folder(folder)) if folder else None)

    @property
    def is_survivor_replaying(self) -> bool:
        return self.on_mismatch is not None

    def begin(
        self, name: str, recorded: replay.CollectiveLog | None, files: BroadcastFiles | None = None
    ) -> None:
        """Only the set-up has `files`, since a prologue would add to them in every epoch."""
        mismatch = self.on_mismatch or (self._replaying.mismatch if self._replaying else None)
        if recorded and mismatch is not None:
            self._current = replay.Replayer(recorded, name, mismatch, files)
        else:
            self._current = replay.Recorder(
                self._connection.welcome.record_limit, recorded, self._why_not_record, files
            )
            if self._protection.obstacle:
                self._current.give_up(self._protection.obstacle)

    def end(self) -> replay.CollectiveLog | None:
        section, self._current = self._current, None
        return section.finish() if section else None

    def end_setup(self, is_manual_loop: bool) -> None:
        end_setup()
        if edited := process.edited_files():
            text = f"{', '.join(edited)} changed after the job began, which goes on with the earlier text"
            self._connection.send(m.Notice(shorten(text)))
        setup = self.end()
        self._groups.end_setup()
        if setup and setup.gap:
            self._protection.needs_restart(f"the set-up cannot be replayed: {setup.gap}")
        if replaying := self._replaying:
            if self._groups.setup_specs != replaying.given.load("links"):
                replaying.mismatch("the set-up does not match its record: it makes other process groups")
            return
        try:
            with closing(SnapshotWriter()) as writer:
                writer.add("plain loop", is_manual_loop)
                writer.add("record", setup)
                writer.add("links", self._groups.setup_specs)
                self._connection.hand_over(writer)
        except OSError as error:
            self._protection.needs_restart(f"the set-up's record cannot be kept: {error}")

    def note_training(self) -> None:
        """Also what ends the recording in a script that imports the library and never uses it."""
        if self._connection.is_dormant:
            end_setup()
        if isinstance(self._current, replay.Recorder):
            self._current.give_up("it steps an optimizer")

    def give_up(self, reason: str) -> None:
        if self._current:
            self._current.give_up(reason)

    def before_nccl(self) -> None:
        """A live swap needs NCCL's watchdog switched off, which a script without the library must keep."""
        if self._connection.is_dormant and _may_use_library():
            importlib.import_module("torchpass_hpc")
        elif self._connection.is_dormant:
            reason = "an NCCL group was made before any file that imports torchpass_hpc had been read"
            self._protection.needs_restart(reason)
            self.give_up(reason)

    def _why_not_record(self) -> str:
        """Recording waits for each collective, which a script without the library must be spared."""
        if self._connection.is_dormant and not _may_use_library():
            return "a collective came before any file that imports torchpass_hpc had been read"
        return ""


def _may_use_library() -> bool:
    return process.sources().mention(b"import torchpass_hpc", b"from torchpass_hpc")
