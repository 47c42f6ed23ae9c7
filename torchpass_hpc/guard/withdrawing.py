"""Keeps the files that a rollback takes from the present run, in case the job ends before they come again."""

import functools
import os
import shutil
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
        self, library: Library, setup_folder: Path, rank: str, is_local: Callable[[str], bool]
    ) -> None:
        self._library, self._setup, self._rank, self._is_local = library, setup_folder, rank, is_local
        self._kept: dict[Path, withdrawn.Rollback] = {}
        self.touched: set[str] = set()
        """The files and folders whose times `take_away` has changed."""
        deadline.attempt(self._read)

    @contextmanager
    def around_undoing(self, due: list[Change]) -> Iterator[None]:
        made = NewFiles(due, set(due)).paths
        sizes = {path: found[0] for path in made if (found := withdrawn.version(path))}
        name = f"{self._rank}-{time.time_ns()}"
        aside = SetAside(
            self._library,
            self._setup.parent / "withdrawn" / name,
            f"{leftovers.TRASH_PREFIX}withdrawn/{name}",
        )
        with suppress(OSError):  # The replay needs room to write them again.
            if sizes and shutil.disk_usage(max(sizes, key=sizes.__getitem__)).free > sum(sizes.values()):
                aside.keep({path: bool(made[path]) for path in sizes})
        yield
        aside.note_rollback(last_step := max((each.step for each in due), default=0))
        if not (copies := aside.copies()):
            return
        # A rank's last step may have been cut short in the middle of a file.
        ends = {each.segment.rank: each.step for each in due}
        late = [each for each in due if each.step == ends[each.segment.rank]]
        doubtful = {each.path for each in late if each.kind in (Kind.CREATE, Kind.REPLACE)}
        rotated = {each.path for each in due if each.kind is Kind.RENAME}
        files = []
        for path, copy in copies.items():
            older = None if made[path] or path in rotated else withdrawn.version(path)
            files.append(withdrawn.File(os.fsencode(path), os.fsencode(copy), path not in doubtful, older))
        gone = {str(each) for path in copies for each in Path(path).parents if not each.exists()}
        host = os.uname().nodename if any(map(self._is_local, copies)) else ""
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

    def _read(self) -> None:
        self._kept = dict(withdrawn.read(self._setup, self._rank))
