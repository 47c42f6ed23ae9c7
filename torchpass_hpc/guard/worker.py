"""The write guard of one worker, from its start to its end."""

import atexit
import functools
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchpass_hpc.guard import (
    changes,
    deadline,
    memmaps,
    open_files,
    safetensors_files,
    setup_record,
    twins,
    view,
)
from torchpass_hpc.guard.disks import Disks
from torchpass_hpc.guard.journal import ChangeJournal, Saved
from torchpass_hpc.guard.library import NO_SNAPSHOT, Flag, Library, Mode
from torchpass_hpc.imports import when_imported
from torchpass_hpc.setup.journal import Journal, digest
from torchpass_hpc.wire.guard_library import VARIABLE

_RECORD, _REMOVED, _DISK = "files", "removed ", "disk "
_LONG_ROLLBACK = 0.05


class Guard:
    """Used on the script's thread."""

    def __init__(self, journal: Journal, environment: Mapping[str, str], unguarded: list[str]) -> None:
        self.library = library = Library()
        self.obstacle = ""
        self._disks = Disks(Path(journal.folder))
        self.files = open_files.OpenFiles(library, self._disks)
        origin, _, run = environment.get("TORCHPASS_START", "fresh").partition(" ")
        self.changes = ChangeJournal(library, self._disks, Path(journal.folder), journal.rank, run)
        self._journal = journal
        self._record: setup_record.Record | None = journal.earlier.get(_RECORD)
        self._noted = 0
        self._has_just_taken_over = False
        self._pid = os.getpid()
        first = int(journal.rank) - int(environment.get("LOCAL_RANK", 0))
        self._ranks_on_node = range(first, first + int(environment.get("LOCAL_WORLD_SIZE", 1)))
        if not library.is_inherited:
            self._begin(origin == "fresh", environment, unguarded)
        os.putenv(VARIABLE, os.fsdecode(library.shared.address))
        when_imported("numpy", functools.partial(memmaps.follow, library))
        when_imported("safetensors", safetensors_files.follow)
        when_imported("secrets", twins.follow_secrets)
        atexit.register(self._at_exit)

    @property
    def is_up(self) -> bool:
        return bool(self.library.shared.mode & Mode.UP)

    def show_products(self) -> None:
        if self._record and self.library.shared.mode & Mode.HIDING:
            setup_record.show_products(self._record, self.library)

    def end_setup(self) -> None:
        shared = self.library.shared
        if shared.mode & Mode.RECORDING:
            shared.mode &= ~Mode.RECORDING.value
            notes = list(self.library.notes())
            record = setup_record.summarise(notes)
            words = twins.own_words(record["created"])
            self._journal.add(_RECORD, record | {"words": words, "launch": self._journal.folder})
            self._read_notes()
            self._note_disks()
            if program := setup_record.static_program(notes):
                self.obstacle = (
                    f"the set-up runs {program}, which is statically linked, so a replacement could not be "
                    "kept from changing the job's files; run it in the batch script"
                )
        elif shared.mode & Mode.HIDING:
            view.end_setup(self.library)

    def mark(self, boundary: tuple[int, int] | None) -> None:
        if boundary and self._has_just_taken_over:  # By now the other new processes have made their links.
            self._has_just_taken_over = False
            open_files.follow_links()
        if self.library.shared.noted != self._noted:
            self._read_notes()
        self.changes.mark(changes.number(boundary) if boundary else NO_SNAPSHOT)

    def park(self) -> None:
        self.files.note_paths()
        self.mark(None)
        self.changes.flush()

    def roll_back(
        self, boundary: tuple[int, int], attempt: int, check: Callable[[], None], saved: Saved | None
    ) -> str:
        shared = self.library.shared
        mode, shared.mode, began = shared.mode, 0, time.thread_time()
        try:
            return self.changes.roll_back(changes.number(boundary), attempt, check, saved)
        finally:
            shared.mode = mode
            if time.thread_time() > began + _LONG_ROLLBACK:  # The heap would keep the room of its records.
                self.library.native.malloc_trim(0)

    def lower(self, continued: list[tuple[Any, str]]) -> None:
        """`continued` are files that the set-up has named anew, each with the path of the job's."""
        library = self.library
        open_files.flush_all()
        strays = {
            open_files.path_of(file.fileno()): (file, path) for file, path in continued if not file.closed
        }
        strays = {own: each for own, each in strays.items() if own != each[1]}
        made = [own for own in strays if Flag.OWN in library.flags(own)]
        self._mark_removed()
        pairs = self._twins()
        view.lower(library)
        for file, path in strays.values():
            open_files.switch(file.fileno(), path)
        for path in (each for each in made if each not in pairs):
            open_files.unlink_unless_behind_link(path)
        twins.link(pairs, self._journal.folder, lambda path: path in self._made_on_node)
        open_files.follow_links()
        self._has_just_taken_over = True
        self._noted = library.shared.noted
        for path in self._record["created"] if self._record else ():
            library.set(path, Flag.CREATED)
        self.files.note_paths()
        self._note_disks()

    def return_to(self, offsets: dict[str, int]) -> None:
        self.files.return_to(offsets, self.changes.repeats.texts)
        open_files.lock_databases(self.library)
        self.library.shared.generation += 1

    def keep_changes(self) -> None:
        open_files.flush_all()
        view.publish(self.library)
        self.lower([])
        open_files.lock_databases(self.library)
        self.changes.forget_earlier()

    def _begin(self, is_fresh: bool, environment: Mapping[str, str], unguarded: list[str]) -> None:
        library, is_trial = self.library, environment.get("TORCHPASS_TRIAL") == "1"
        for folder in unguarded:
            library.set(folder, Flag.UNGUARDED)
        library.shared.library = os.environb[b"LD_PRELOAD"].partition(b":")[0]
        for stream in (1, 2):
            with suppress(OSError):
                found = os.fstat(stream)
                library.shared.streams[2 * stream - 2 : 2 * stream] = (found.st_dev, found.st_ino)
        if is_fresh:
            self.changes.start_over()
        if is_fresh and not is_trial:
            self.changes.forget_earlier()
            library.shared.mode = Mode.RECORDING
            return
        disks, earlier = self._disks, self._journal.earlier
        known = [each.removeprefix(_DISK) for each in earlier if each.startswith(_DISK)]
        # Elsewhere a disk may have been taken from one machine to the next, with the job's files on it.
        new = disks.other_than(known) if self._record and "SLURM_JOB_ID" in environment else set()
        name = f"{digest(os.fsencode(self._journal.folder))[:8]}.{environment.get('LOCAL_RANK')}"
        view.make_folder(library, name, lambda path: disks.mount_of(path) in new)
        view.open_new_disks(library, disks, new)
        if self._record:
            setup_record.apply(self._record, library)
        # After a restart nothing trains, and ranks may signal to each other through such a file.
        if environment.get("TORCHPASS_START", "").startswith("live"):
            self._mark_removed()
        if not is_trial:
            unfinished = changes.unfinished(self.changes.folder)
            unfinished = [each for each in unfinished if disks.mount_of(each.path) not in new]
            view.hide_unfinished(library, unfinished, self.changes.trash)
            self.changes.trash.inherit()
        library.shared.mode = Mode.UP | (Mode.NOTING_READS | Mode.RECORDING if is_trial else Mode.HIDING)

    def _twins(self) -> dict[str, str]:
        """A job that resumes another may have been given other names on purpose."""
        library, record = self.library, self._record
        if not record or record.get("launch") != self._journal.folder:
            return {}
        created = set(record["created"])
        made = [path for kind, path, _ in library.notes() if kind == "C" and path not in created]
        if not (made := [each for each in made if Flag.OWN in library.flags(each)]):
            return {}
        # The view drops this flag from what the set-up makes again.
        originals = [
            each
            for each in record["created"]
            if library.flags(each) & (Flag.CREATED | Flag.OWN) == Flag.CREATED
        ]
        # Whichever rank comes first makes a folder that is named after the host.
        host, made = record["words"][1], [each for each in made if each not in self._made_on_node]
        originals += (each for each in self._made_on_node - created if host in os.path.basename(each))
        return twins.pair(made, originals, record["words"])

    @functools.cached_property
    def _made_on_node(self) -> set[str]:
        """By the set-ups of the originals that shared this rank's node."""
        journals = [Journal(self._journal.folder, str(rank)) for rank in self._ranks_on_node]
        for each in journals:
            each.read()
        return {path for each in journals for path in each.earlier.get(_RECORD, {}).get("created", ())}

    def _mark_removed(self) -> None:
        """What the original's set-up made, and the job has deleted since."""
        for key in self._journal.earlier:
            if key.startswith(_REMOVED):
                self.library.set(key.removeprefix(_REMOVED), Flag.REMOVED)

    def _note_disks(self) -> None:
        """From now on they may hold files of the job's."""
        for name in self._disks.names():
            self._journal.add(_DISK + name, True)

    def _read_notes(self) -> None:
        notes = list(self.library.notes(self._noted))
        self._noted = self.library.shared.noted
        for kind, path, _ in notes:
            if kind == "R":
                deadline.attempt(functools.partial(self._journal.add, _REMOVED + path, True))
            elif kind == "T":
                self.changes.trash.add(Path(path))
            elif kind == "U":
                self.changes.note_unexplained(path)

    def _at_exit(self) -> None:
        if os.getpid() == self._pid and not self.is_up:
            self.mark(None)
            self.changes.set_aside.drop_rewritten()
