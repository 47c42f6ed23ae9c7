"""The folders in which a rank's large deleted files keep a second name, while a rollback may want them."""

import functools
import os
import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from torchpass_hpc.guard import changes, deadline
from torchpass_hpc.guard.library import Library
from torchpass_hpc.wire import leftovers

_SPARE_CHECKPOINTS, _SPARE_BYTES = 2, 1 << 30


class _File(NamedTuple):
    path: Path
    snapshot: int
    """The latest before it was deleted."""
    made: int
    size: int


class Trash:
    """One folder is in the state directory. Other file systems get hidden ones. See native/journal.c."""

    def __init__(self, library: Library, setup_folder: Path, rank: str, launch: str) -> None:
        self._shared, self._setup = library.shared, setup_folder
        self._main = leftovers.trash(setup_folder) / rank
        self._name = f"{leftovers.TRASH_PREFIX}{launch}-{rank}"
        self._folders = {self._main}
        self._age = library.native.tp_age
        self._snapshot: int | None = None
        self._passed: dict[int, int] = {}
        """When the step after each snapshot ended. By then the other ranks had taken theirs too."""
        self._files: dict[Path, list[_File]] = {}
        self._listed: dict[Path, int] = {}
        """How many files the rank had deleted when each folder was last listed."""
        self._shared.trash, self._shared.trash_name = os.fsencode(self._main), f"{launch}-{rank}".encode()

    def inherit(self) -> None:
        """From the rank's earlier processes."""
        self._folders.update(self._noted())
        self._shared.trashed += 1

    def add(self, folder: Path) -> None:
        if folder not in self._folders:
            self._folders.add(folder)
            deadline.attempt(lambda: leftovers.note(self._setup, folder))

    def beside(self, path: str) -> Path:
        """This rank's folder on the file system of a file in any rank's."""
        other = Path(path).parent
        self.add(
            own := other.with_name(self._name)
            if other.name.startswith(leftovers.TRASH_PREFIX)
            else self._main
        )
        own.mkdir(0o700, parents=True, exist_ok=True)
        return own

    def prune(self, snapshot: int, wanted: Collection[int]) -> None:
        """Before each step. `wanted` are the oldest snapshot that the job may go back to, and the latest."""
        if self._snapshot is not None:
            self._passed.setdefault(self._snapshot, time.time_ns())
        if (oldest := min(wanted)) > next(iter(self._passed), oldest):
            self._passed = {each: when for each, when in self._passed.items() if each >= oldest}
        self._snapshot, count = snapshot, self._shared.trashed
        for folder in list(self._folders) if count else ():
            if self._listed.get(folder) != count or self._unneeded(self._files[folder], wanted):
                work = functools.partial(self._prune, folder, wanted, count)
                deadline.attempt(work) if folder == self._main else work()

    def forget_snapshots(self) -> None:
        """At a rollback, which also takes files out."""
        self._snapshot, self._passed, self._listed = None, {}, {}

    def empty(self) -> None:
        for folder in (self._main, *self._noted()):
            shutil.rmtree(folder, ignore_errors=True)

    def _noted(self) -> list[Path]:
        return [each for each in leftovers.noted(self._setup) if each.name == self._name]

    def _prune(self, folder: Path, wanted: Collection[int], count: int) -> None:
        known = {each.path: each for each in self._files.get(folder, ())}
        paths = (folder / name for name in changes.names_in(folder))
        files = [known.get(each) or self._describe(each) for each in paths]
        unneeded = self._unneeded(files, wanted)
        for each in unneeded:
            with suppress(OSError):
                each.path.unlink()
        self._files[folder], self._listed[folder] = [each for each in files if each not in unneeded], count
        if folder != self._main:
            with suppress(OSError):
                folder.rmdir()

    def _describe(self, path: Path) -> _File:
        with suppress(OSError, ValueError):
            snapshot, deleted, _ = map(int, path.name.split("-"))
            age = self._age(os.fsencode(path))
            return _File(path, snapshot, deleted - age if age >= 0 else 0, path.stat().st_size)
        return _File(path, -1, 0, 0)

    def _unneeded(self, files: list[_File], wanted: Collection[int]) -> set[_File]:
        """A wrong guess makes a recovery stop, since the rollback itself judges what it needs."""

        def existed_at(snapshot: int, file: _File) -> bool:
            is_older = file.made <= self._passed.get(snapshot, file.made)
            return is_older and min(wanted) <= snapshot <= file.snapshot

        rest = {file for file in files if not any(existed_at(each, file) for each in wanted)}
        # A snapshot in between may yet become the oldest, and will then want what was deleted soon after it.
        spare = [each for each in rest if existed_at(each.snapshot, each)]
        latest, size = sorted({each.snapshot for each in spare})[-_SPARE_CHECKPOINTS:], 0
        for each in sorted(spare, key=lambda each: -each.snapshot):
            if (size := size + each.size) <= _SPARE_BYTES or each.snapshot in latest:
                rest.remove(each)
        return rest
