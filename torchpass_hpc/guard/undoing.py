"""Takes files back to a snapshot. What cannot safely be undone stays, and the replay is told to expect it."""

import itertools
import mmap
import os
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from torchpass_hpc.guard.changes import IS_LINK, IS_MAPPED, IS_READ, IS_WHOLE, Change, Kind, markers
from torchpass_hpc.guard.new_files import NewFiles

Reach = Literal["all", "logs", "rows and deletions", "nothing"]
Span = tuple[int, int]
MayCut = Callable[[str, int], bool]
"""Asked before a file from before the snapshot is cut to that size."""

LARGEST_REWRITTEN = 1 << 20
"""A larger file with a second name is replaced, not overwritten, since that name may be keeping it."""

_OF_CONTENT = (Kind.APPEND, Kind.WRITE, Kind.RESIZE)
_BESIDE_DATABASE = ("-journal", "-wal", "-shm")
_INDEX_HEADER = 96
_PAGE = 4096
_IN_USE = "another process or thread has written to it meanwhile"
_OLDER = "a thread or process that is older than the snapshot has made them"


@dataclass
class Outcome:
    kept: set[Change] = field(default_factory=set)
    lines: dict[Change, Span] = field(default_factory=dict)
    """Where the text of a kept change stands."""
    markers: set[Change] = field(default_factory=set)
    """These stay for good."""
    removed_folders: list[str] = field(default_factory=list)
    obstacles: dict[str, str] = field(default_factory=dict)
    """By path: why a change stays that the replay cannot be told to expect."""


def undo(changes: list[Change], snapshot: int, reach: Reach, left: set[Change], may_cut: MayCut) -> Outcome:
    """`changes` are in the order of time, and may begin before the snapshot. Those in `left` must stay."""
    return _Undoing(changes, snapshot, reach, left, may_cut).run()


def is_done_again(change: Change, snapshot: int) -> bool:
    """An older thread or process may have been busy with something from before the snapshot."""
    return change.snapshot >= snapshot and change.born >= snapshot


def can_stay(change: Change, snapshot: int) -> bool:
    """Whether the replay comes out right although the change is not undone."""
    return change.kind is Kind.SNAPSHOT or is_at_end(change) or not is_done_again(change, snapshot)


class _Undoing:
    def __init__(
        self, changes: list[Change], snapshot: int, reach: Reach, left: set[Change], may_cut: MayCut
    ) -> None:
        changes = [each for each in changes if each.kind is not Kind.SNAPSHOT]
        self._due = [each for each in changes if each.snapshot >= snapshot]
        self._outcome = Outcome(markers=markers(self._due))
        self._due = [each for each in self._due if each not in self._outcome.markers]
        self._chosen = {each for each in self._due if is_done_again(each, snapshot) and reach != "nothing"}
        self._chosen -= left
        self._name_older_writers([each for each in self._due if not is_done_again(each, snapshot)], left)
        if reach == "rows and deletions":
            paths = database_files(self._due)
            paths |= {each.path for each in self._due} - {
                path
                for each in self._due
                if each.kind not in (Kind.UNLINK, Kind.RMDIR) or each.is_lost
                for path in (each.path, each.other)
            }
            self._chosen = {each for each in self._chosen if each.path in paths}
        lost = self._lost()
        for each in lost if reach == "all" else ():
            self._outcome.obstacles[each.path] = "its earlier content could not be kept"
        # Or a new checkpoint would go while the old one cannot come back.
        if reach == "logs" or lost:
            logs = _logs(self._due)
            self._chosen = {each for each in self._chosen if each.path in logs}
            while lost := self._lost():
                self._chosen -= lost
        self._new, self._may_cut = NewFiles(self._due, self._chosen), may_cut
        self._due = [each for each in self._due if each not in self._new.void]
        self._with_kept_writes: set[str] = set()
        self._staying = [each for each in changes if each not in self._chosen]
        self._last_kept = {each.path: each.time for each in self._staying}
        self._appended = {each.path for each in changes if each.kind is Kind.APPEND}

    def run(self) -> Outcome:
        databases = self._choose_databases()
        waiting: dict[str, list[Change]] = defaultdict(list)
        for change in reversed(self._due):
            if change.kind in _OF_CONTENT:
                waiting[change.path].append(change)
                continue
            for path in list(waiting) if change.kind is Kind.RENAME else waiting.keys() & {change.path}:
                self._undo_content(path, writes := waiting.pop(path))
                if not self._outcome.kept.isdisjoint(writes):
                    self._with_kept_writes.add(path)
            try:
                is_undone = change in self._chosen and self._undo_name(change)
            except OSError:
                is_undone = False
            if not is_undone:
                self._outcome.kept.add(change)
            elif change.kind is Kind.CREATE:
                self._outcome.obstacles.pop(change.path, None)
        for path, writes in waiting.items():
            self._undo_content(path, writes)
        for path in databases:
            # It is written through a mapping. With no header, SQLite builds it again.
            with suppress(OSError), open(f"{path}-shm", "r+b") as index:
                index.write(bytes(_INDEX_HEADER))
        return self._outcome

    def _lost(self) -> set[Change]:
        return {each for each in self._chosen if each.is_lost} - NewFiles(self._due, self._chosen).changes

    def _name_older_writers(self, theirs: list[Change], left: set[Change]) -> None:
        """Their changes stay. The replay would add rows, count or rotate files a second time."""
        new = NewFiles(self._due, set(self._due)).changes if theirs else set()
        for each in (each for each in theirs if each not in left):
            if is_update(each) or (each.kind is Kind.RENAME and each not in new):
                self._outcome.obstacles[each.path] = _OLDER

    def _choose_databases(self) -> list[str]:
        """An SQLite database and the files beside it go back together, or not at all."""
        families: dict[str, list[Change]] = defaultdict(list)
        bases = _databases(self._due)
        for each in self._due:
            base = each.path.rpartition("-")[0] if each.path.endswith(_BESIDE_DATABASE) else each.path
            if base in bases:
                families[base].append(each)
        chosen = []
        for base, family in families.items():
            paths = [base, f"{base}-journal", f"{base}-wal"]
            is_ours = self._chosen.issuperset(family) and all(
                self._last_kept.get(path, 0) < family[0].time
                and _can_rewind(path, _last_writes(path, family))
                for path in paths
            )
            if not is_ours and any(each.kind is Kind.WRITE and each in self._chosen for each in family):
                self._outcome.obstacles[base] = _IN_USE
            self._chosen -= {each for each in family if not is_ours or each.path not in paths}
            chosen += [base] if is_ours else []
        return chosen

    def _undo_content(self, path: str, writes: list[Change]) -> None:
        """`writes` are the newest first."""
        if all(each.flags & IS_MAPPED for each in writes):
            self._undo_mapped(path, writes)
            return
        runs = [list(run) for _, run in itertools.groupby(writes, is_at_end)]
        if len(runs) > 1 and any(each.kind is Kind.APPEND for each in writes):  # A log that has been cut.
            for run in runs:
                if self._outcome.kept.isdisjoint(writes):
                    self._undo_content(path, run)
                else:
                    self._outcome.kept.update(run)
            return
        is_ours = self._chosen.issuperset(writes)
        try:
            if all(map(is_at_end, writes)):
                spans, size = _locate(path, writes)
                start = min((start for start, _ in spans.values()), default=size)
                is_ours = is_ours and _are_the_end(list(spans.values()), size)
                if is_ours and (
                    start == size or writes[0] in self._new.changes or self._may_cut(path, start)
                ):
                    os.truncate(path, start)
                else:
                    self._outcome.lines.update(spans)
                    self._outcome.kept.update(spans)
                return
            if is_ours and self._last_kept.get(path, 0) < writes[-1].time and _can_rewind(path, writes):
                _rewind(path, writes)
                return
        except OSError:
            pass
        self._keep(path, writes)

    def _undo_mapped(self, path: str, writes: list[Change]) -> None:
        """Ranks often share such a file, so only writes to the same bytes are in each other's way."""
        own = [each for each in writes if each in self._chosen and each.old]
        later = [each for each in self._staying if each.path == path and own and each.time > own[-1].time]
        with suppress(OSError):
            is_clear = not any(_is_on_top(other, each) for other in later for each in own)
            if own and is_clear and _can_rewind(path, own):
                _rewind(path, own)
                writes = [each for each in writes if each not in self._chosen]
        self._keep(path, writes)

    def _keep(self, path: str, writes: list[Change]) -> None:
        """A step that only writes puts the same bytes there again. One that also reads may not."""
        self._outcome.kept.update(writes)
        if os.path.exists(path) and any(
            each.flags & IS_READ and each.old and each in self._chosen for each in writes
        ):
            self._outcome.obstacles[path] = _IN_USE

    def _undo_name(self, change: Change) -> bool:
        path, is_there = change.path, os.path.lexists(change.path)
        if change.kind in (Kind.CREATE, Kind.REPLACE) and is_there:
            if change.flags & IS_WHOLE:
                has_others_lines = path in self._with_kept_writes
            else:
                has_others_lines = path in self._appended and os.lstat(path).st_size > 0
            if has_others_lines or self._last_kept.get(path, 0) > change.time:
                return False
        match change.kind:
            case Kind.CREATE if is_there:
                os.unlink(path)
            case Kind.MKDIR if is_there:
                os.rmdir(path)
                self._outcome.removed_folders.append(path)
            case Kind.RMDIR if not is_there:
                os.mkdir(path)
                os.chmod(path, stat.S_IMODE(change.mode))
            case Kind.RENAME if not is_there:
                os.rename(change.other, path)
            case Kind.RENAME:
                return False
            case Kind.REPLACE:
                if is_there and (found := os.lstat(path)).st_nlink > 1 and found.st_size > LARGEST_REWRITTEN:
                    os.unlink(path)
                put_back(change, path)
            case Kind.UNLINK if not is_there:
                put_back(change, path)
        return True


def put_back(change: Change, path: str) -> None:
    if change.flags & IS_LINK:
        os.symlink(change.other, path)
    elif change.other and not change.is_lost:
        os.replace(change.other, path)
    else:  # If it is lost, an empty file stands in until its creation is undone.
        Path(path).write_bytes(change.old)
        os.chmod(path, stat.S_IMODE(change.mode))


def database_files(changes: list[Change]) -> set[str]:
    return {base + ending for base in _databases(changes) for ending in ("", *_BESIDE_DATABASE)}


def _databases(changes: list[Change]) -> set[str]:
    return {each.path.rpartition("-")[0] for each in changes if each.path.endswith(_BESIDE_DATABASE)}


def _logs(changes: list[Change]) -> set[str]:
    """The files that are added to, and the names that they are rotated through."""
    new = {each for each in NewFiles(changes, set(changes)).changes if each.kind is not Kind.APPEND}
    paths = {each.path for each in changes if each.kind in _OF_CONTENT and each not in new}
    renames = [{each.path, each.other} for each in changes if each.kind is Kind.RENAME]
    while more := {path for pair in renames if pair & paths for path in pair} - paths:
        paths |= more
    return paths | {path + ending for path in paths for ending in _BESIDE_DATABASE}


def _last_writes(path: str, changes: list[Change]) -> list[Change]:
    """To the file that has that name now, newest first."""
    writes = []
    for each in (each for each in reversed(changes) if each.path == path):
        if each.kind not in _OF_CONTENT:
            break
        writes.append(each)
    return writes


def _is_on_top(later: Change, change: Change) -> bool:
    overlaps = later.offset < change.offset + change.length and change.offset < later.offset + later.length
    return later.time > change.time and (overlaps or not later.flags & IS_MAPPED)


def is_update(change: Change) -> bool:
    """Whether what it writes may follow from what it overwrites."""
    has_read = change.flags & (IS_READ | IS_MAPPED) == IS_READ
    return has_read and bool(change.old or change.kind > Kind.CREATE)


def is_at_end(change: Change) -> bool:
    return change.kind is Kind.APPEND or (change.kind is Kind.WRITE and change.offset == change.file_size)


@contextmanager
def _content(path: str) -> Iterator[bytes | mmap.mmap]:
    with open(path, "rb") as file:
        if not os.fstat(file.fileno()).st_size:
            yield b""
            return
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            yield content


def _locate(path: str, writes: list[Change]) -> tuple[dict[Change, Span], int]:
    """Where each stands in the file, if it has arrived there, and the file's size."""
    spans, taken = {}, set()
    with _content(path) as content:
        for each in reversed(writes):
            limit = len(content) if each.kind is Kind.APPEND else each.offset + len(each.new)
            start = content.find(each.new, each.offset, limit)
            while start in taken:
                start = content.find(each.new, start + each.length, limit)
            if 0 <= start < len(content):
                taken.add(start)
                spans[each] = (start, min(start + each.length, len(content)))
        return spans, len(content)


def _are_the_end(spans: list[Span], size: int) -> bool:
    """Whether nothing else stands between or after them."""
    spans.sort()
    return [end for _, end in spans] == [*(start for start, _ in spans[1:]), size][: len(spans)]


def _can_rewind(path: str, writes: list[Change]) -> bool:
    """Goes through the undoing in memory. Each write must find what it left, or somebody else has written."""
    if not writes:
        return True
    pages: dict[int, bytearray] = {}

    def pieces(offset: int, length: int) -> Iterator[memoryview]:
        for number in range(offset // _PAGE, (offset + length + _PAGE - 1) // _PAGE):
            if number not in pages:
                pages[number] = bytearray(content[number * _PAGE : (number + 1) * _PAGE].ljust(_PAGE, b"\0"))
            start = number * _PAGE
            yield memoryview(pages[number])[max(offset - start, 0) : offset + length - start]

    with suppress(OSError), _content(path) as content:
        size = len(content)
        for each in writes:
            expected = (
                each.offset if each.kind is Kind.RESIZE else max(each.file_size, each.offset + each.length)
            )
            has_arrived = size == expected and b"".join(pieces(each.offset, len(each.new))) == each.new
            was_cut_short = each is writes[0] and min(each.file_size, expected) <= size <= max(
                each.file_size, expected
            )
            if each.kind is Kind.APPEND or each.is_lost or not (has_arrived or was_cut_short):
                return False
            size, done = each.file_size, 0
            for piece in pieces(each.offset, len(each.old)):
                piece[:] = each.old[done : (done := done + len(piece))]
        return True
    return False


def _rewind(path: str, writes: list[Change]) -> None:
    with open(path, "r+b") as file:
        for each in writes:
            file.seek(each.offset)
            file.write(each.old)
        file.truncate(writes[-1].file_size)
