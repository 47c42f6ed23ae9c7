"""The folders in which a rank's large deleted files keep a second name, while a rollback may want them."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from torchpass_hpc.guard import changes, deadline
from torchpass_hpc.guard.library import Library
from torchpass_hpc.wire import leftovers


class Trash:
    """One folder is in the state directory. Other file systems get hidden ones. See native/journal.c."""

    def __init__(self, library: Library, setup_folder: Path, rank: str, launch: str) -> None:
        self._shared, self._setup = library.shared, setup_folder
        self._main = setup_folder.parent / "files" / rank
        self._name = f"{leftovers.TRASH_PREFIX}{launch}-{rank}"
        self._folders = {self._main}
        self._shared.trash, self._shared.trash_name = os.fsencode(self._main), f"{launch}-{rank}".encode()

    def inherit(self) -> None:
        """From the rank's earlier processes."""
        self._folders.update(each for each in leftovers.noted(self._setup) if each.name == self._name)
        self._shared.trashed = 1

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

    def prune(self, oldest: int) -> None:
        """Of what no snapshot from that one on needs."""
        if self._shared.trashed:
            self._shared.trashed = 0
            for folder in self._folders - {self._main}:
                self._prune(folder, oldest)
                with suppress(OSError):
                    folder.rmdir()
            if not deadline.attempt(lambda: self._prune(self._main, oldest)):
                self._shared.trashed = 1

    def empty(self) -> None:
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)

    def _prune(self, folder: Path, oldest: int) -> None:
        for name in changes.names_in(folder):
            if (snapshot := name.partition("-")[0]).isdecimal() and int(snapshot) >= oldest:
                self._shared.trashed = 1
            else:
                with suppress(OSError):
                    (folder / name).unlink()
