"""Keeps what a rollback takes from an earlier run. No replay makes a crash dump, and this run may end too."""

import _thread
import filecmp
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from torchpass_hpc.guard.library import Flag, Library
from torchpass_hpc.guard.undoing import LARGEST_REWRITTEN

_LARGEST_COPIED = 16 << 20
_LARGEST_COMPARED_IN_STEP = 256 << 20

_Version = tuple[int, int, int] | None


class SetAside:
    """A file keeps its whole path under a folder of this run's, until the replay has made it again."""

    def __init__(self, library: Library, main: Path, hidden: str) -> None:
        """`hidden` is the folder's path on another file system, from the user's highest folder there."""
        self._library, self._main, self._hidden = library, main, hidden
        self._kept: dict[str, tuple[Path, _Version]] = {}
        """By path: the folder that has the file, and what had that name when it was last looked at."""
        self._folders_for_good: set[Path] = set()
        self._last_step = self._steps_since = 0

    def keep(self, files: Mapping[str, bool]) -> set[str]:
        """Before the rollback. True marks a file that may change in place. Returns those with no room."""
        failed = set()
        for path, changes_in_place in files.items():
            if version := _version(path):
                if folder := self._keep(path, changes_in_place):
                    self._kept[path] = folder, version
                else:
                    failed.add(path)
        return failed

    def keep_for_good(self, paths: Iterable[str]) -> None:
        """What is not the job's own work, and lies where the replay writes."""
        self._folders_for_good.update(filter(None, (self._keep(each, True) for each in paths)))

    def keep_end(self, path: str, start: int) -> bool:
        """What is about to be cut from a log, for good. False if there is no room."""
        place = self.place_of_end(path)
        try:
            self._main.parent.mkdir(0o700, exist_ok=True)
            place.parent.mkdir(parents=True, exist_ok=True)
            with open(path, "rb") as log, place.open("ab") as copy:
                log.seek(start)
                shutil.copyfileobj(log, copy)
        except OSError:
            return False
        self._folders_for_good.add(self._main)
        return True

    def place_of_end(self, path: str) -> Path:
        return self._main / f"{path.lstrip('/')}.cut"

    def note_rollback(self, last_step: int) -> None:
        """After it. The earlier run has changed no file beyond that step."""
        self._last_step = last_step
        for path, (folder, version) in list(self._kept.items()):
            if (now := _version(path)) == version:
                self._drop(path)
            else:
                self._kept[path] = folder, now

    def copies(self) -> dict[str, Path]:
        return {path: folder / path.lstrip("/") for path, (folder, _) in self._kept.items()}

    def folders(self) -> list[str]:
        return sorted(map(str, {folder for folder, _ in list(self._kept.values())} | self._folders_for_good))

    def mark(self, step: int) -> None:
        """Looks ever less often, since some files never come again."""
        if self._kept and not 0 < step <= self._last_step:
            self._steps_since += 1
            if self._steps_since.bit_count() == 1:
                self.drop_rewritten()

    def drop_rewritten(self) -> None:
        """Only the same bytes show that nobody else had a hand in the copy. Its time may hide that."""
        for path, (folder, version) in list(self._kept.items()):
            if (now := _version(path)) not in (None, version):
                self._kept[path] = folder, now
                if now and now[2] > _LARGEST_COMPARED_IN_STEP:
                    with suppress(RuntimeError):  # Not a `Thread`, which could count as a write in flight.
                        _thread.start_new_thread(self._drop_if_same, (path, folder))
                else:
                    self._drop_if_same(path, folder)

    def _drop_if_same(self, path: str, folder: Path) -> None:
        if _are_same(path, folder / path.lstrip("/")):
            self._kept.pop(path, None)
            _remove(folder, path)

    def _keep(self, path: str, changes_in_place: bool) -> Path | None:
        """A second name costs nothing, so a large file stays on its file system if it can."""
        ways: list[tuple[Path, Callable[..., object]]] = []
        with suppress(OSError):
            if not changes_in_place and (size := os.lstat(path).st_size) > LARGEST_REWRITTEN:
                beside = _own_folders_above(path) if size > _LARGEST_COPIED else []
                ways = [(each, os.link) for each in (self._main, *(up / self._hidden for up in beside))]
        ways.append((self._main, shutil.copy2))
        for folder, make in ways:
            place = folder / path.lstrip("/")
            if os.path.lexists(place):  # Another node has the same path on its own disk.
                continue
            try:
                folder.parent.mkdir(0o700, exist_ok=True)
                place.parent.mkdir(parents=True, exist_ok=True)
                make(path, place, follow_symlinks=False)
            except OSError:
                _remove(folder, path)
            else:
                self._library.set(str(folder.parent), Flag.UNGUARDED)
                return folder
        return None

    def _drop(self, path: str) -> None:
        _remove(self._kept.pop(path)[0], path)


def _version(path: str) -> _Version:
    """None unless it is a file or a link."""
    with suppress(OSError):
        if stat.S_ISREG((found := os.lstat(path)).st_mode) or stat.S_ISLNK(found.st_mode):
            return found.st_ino, found.st_mtime_ns, found.st_size
    return None


def _are_same(path: str, copy: Path) -> bool:
    with suppress(OSError):
        if copy.is_symlink():
            return os.readlink(path) == os.readlink(copy)
        return filecmp.cmp(path, copy, shallow=False)
    return False


def _own_folders_above(path: str) -> list[Path]:
    """On the same file system, the highest first."""
    wanted = os.lstat(path).st_dev, os.geteuid()
    above = ((each, each.stat()) for each in reversed(Path(path).parents))
    return [each for each, found in above if (found.st_dev, found.st_uid) == wanted]


def _remove(folder: Path, path: str) -> None:
    place = folder / path.lstrip("/")
    with suppress(OSError):
        place.unlink()
    with suppress(OSError):
        for each in (each for each in place.parents if each.is_relative_to(folder.parent)):
            each.rmdir()
