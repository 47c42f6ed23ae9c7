"""Keeps the files that a rollback takes from the present run, in case the job ends before they come again."""

import functools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchpass_hpc.guard import deadline
from torchpass_hpc.guard.changes import Change, Kind
from torchpass_hpc.guard.library import Library
from torchpass_hpc.guard.new_files import NewFiles
from torchpass_hpc.guard.set_aside import SetAside
from torchpass_hpc.setup import process
from torchpass_hpc.wire import leftovers, withdrawn


class Withdrawing:
    """One rank's part. It keeps what its own rollbacks remove, until all ranks are past those steps."""

    def __init__(
        self, library: Library, setup_folder: Path, rank: str, launch: str, is_local: Callable[[str], bool]
    ) -> None:
        self._hidden = f"{leftovers.TRASH_PREFIX}{launch}-withdrawn"
        self._library, self._setup, self._rank, self._is_local = library, setup_folder, rank, is_local
        self._kept: dict[Path, withdrawn.Rollback] = {}
        self.touched: set[str] = set()
        """The files and folders whose times `take_away` has changed."""
        deadline.attempt(self._read)

    @contextmanager
    def around_undoing(self, due: list[Change]) -> Iterator[Callable[[str, int], None]]:
        """Gives the function to call before a log is cut."""
        made = NewFiles(due, set(due)).paths
        name = f"{self._rank}-{time.time_ns()}"
        aside = SetAside(self._library, self._setup.parent / "withdrawn" / name, f"{self._hidden}/{name}")
        unkept = aside.keep({path: bool(writes) for path, writes in made.items()})
        ends: dict[str, Path] = {}

        def keep_end(path: str, start: int) -> None:
            if aside.keep_end(path, start):
                ends[path] = aside.place_of_end(path)

        yield keep_end
        aside.note_rollback(last_step := max((each.step for each in due), default=0))
        copies = aside.copies()
        files = [withdrawn.File(os.fsencode(path), b"", False, withdrawn.version(path)) for path in unkept]
        files += (
            withdrawn.File(os.fsencode(path), os.fsencode(end), False, None) for path, end in ends.items()
        )
        if not (files or copies):
            return
        # A rank's last step may have been cut short in the middle of a file.
        last = {each.segment.rank: each.step for each in due}
        late = [each for each in due if each.step == last[each.segment.rank]]
        doubtful = {each.path for each in late if each.kind in (Kind.CREATE, Kind.REPLACE)}
        rotated = {each.path for each in due if each.kind is Kind.RENAME}
        for path, copy in copies.items():
            older = None if made[path] or path in rotated else withdrawn.version(path)
            files.append(withdrawn.File(os.fsencode(path), os.fsencode(copy), path not in doubtful, older))
        gone = {str(each) for path in copies for each in Path(path).parents if not each.exists()}
        host = os.uname().nodename if any(map(self._is_local, (*copies, *ends, *unkept))) else ""
        folders, holders = (
            [*map(os.fsencode, each)] for each in (sorted(gone, reverse=True), aside.folders())
        )
        with suppress(OSError):
            for folder in aside.folders():
                leftovers.note(self._setup, Path(folder).parent)
            withdrawn.write(
                self._setup, self._rank, withdrawn.Rollback(last_step, host, files, folders, holders)
            )
            self._read()

    def take_away(self, is_shared: bool) -> None:
        """An earlier run may have put files back as it ended. One rank does this, just before it undoes."""
        host, rank = ("", "*") if is_shared else (os.uname().nodename, self._rank)
        found: list[tuple[Path, withdrawn.Rollback]] = []
        deadline.attempt(lambda: found.extend(withdrawn.read(self._setup, rank)))
        for note, rollback in found:
            placed = {os.fsdecode(each.path) for each in rollback.files if each.placed}
            if rollback.host == host and placed:
                is_elsewhere = process.may_write_elsewhere(placed)
                with suppress(OSError):
                    taken = [
                        Path(os.fsdecode(each)) for each in withdrawn.take_away(note, rollback, is_elsewhere)
                    ]
                    self.touched.update(str(each) for path in taken for each in (path, *path.parents))
                    if is_elsewhere:  # No replay will make them again, so their copies stay.
                        note.unlink()

    def mark(self, step: int) -> None:
        """Another rank may be a step behind."""
        for note in [note for note, rollback in self._kept.items() if step > rollback.step + 1]:
            deadline.attempt(functools.partial(withdrawn.drop, note, self._kept.pop(note)))

    def forget(self) -> None:
        """For a start from the top, after which no rollback may take away what has been put back."""
        while self._kept:
            deadline.attempt(functools.partial(withdrawn.forget, *self._kept.popitem()))

    def _read(self) -> None:
        self._kept = dict(withdrawn.read(self._setup, self._rank))
