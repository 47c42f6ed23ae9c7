"""After a requeue or under --resume: whether the changes since the snapshot may still be undone.

Between two runs, anybody may have worked with the files.
"""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import PurePath

from torchpass_hpc.guard.changes import IS_READ, IS_SIGNAL, Change, Kind
from torchpass_hpc.guard.new_files import NewFiles
from torchpass_hpc.guard.undoing import is_at_end, is_update

_SECOND = 10**9
_LATENESS, _LATENESS_IF_SERVED = _SECOND, 60 * _SECOND
"""By how much a file's time may follow the run's last record. A server sets it when the data arrives."""


def touched(changes: list[Change], is_served: Callable[[str], bool]) -> list[str]:
    """The paths that something else has changed since. Not the logs, whose lines are told apart anyway."""
    segments, found = {each.segment.path for each in changes}, []
    ended = max(
        *(each.time for each in changes), *(each.stat().st_mtime_ns for each in segments if each.exists()), 0
    )
    appended = {each.path for each in changes if each.kind is Kind.APPEND}
    paths = {each.other for each in changes if each.kind is Kind.RENAME}
    paths |= {each.path for each in changes if each.path and not is_at_end(each)}
    made, vacated = NewFiles(changes, set(changes)).paths, _vacated(changes)
    for path in sorted((paths | made.keys()) - appended | vacated.keys()):
        with suppress(OSError):
            time = os.lstat(path).st_ctime_ns
            is_late = time - ended > (_LATENESS_IF_SERVED if is_served(path) else _LATENESS)
            if is_late or (path not in made and time > vacated.get(path, time)):
                found.append(path)
    return found


def _vacated(changes: list[Change]) -> dict[str, int]:
    """When the run has deleted or renamed each file whose name it has not used again."""
    found: dict[str, int] = {}
    for each in changes:
        found.pop(each.path, None)
        found.pop(each.other, None)
        if each.kind in (Kind.UNLINK, Kind.RENAME):
            found[each.path] = each.time
    return found


def strangers(changes: list[Change], paths: Collection[str]) -> Iterator[str]:
    """Of the paths that have been `touched`: the files, and what has been put into the folders."""
    known = NewFiles(changes, set(changes)).paths
    for path in paths:
        if not os.path.isdir(path):
            yield path
        elif path in known:
            inside = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
            yield from (each for each in inside if each not in known)


def bound_up_with(changes: list[Change], paths: Collection[str]) -> set[Change]:
    """The changes to those files and folders under any of their names, which must stay together."""

    def above(path: str) -> set[str]:
        return {path, *map(str, PurePath(path).parents)}

    if not (names := set(paths)):
        return set()
    renames = [{each.path, each.other} for each in changes if each.kind is Kind.RENAME]
    while True:
        holders = set().union(*map(above, names))
        near = (pair for pair in renames if pair & holders or any(above(each) & names for each in pair))
        if not (more := set().union(*near) - names):
            return {each for each in changes if each.path and above(each.path) & names}
        names |= more


def unrepeatable(changes: list[Change]) -> list[Change]:
    """If these stay, the replay would count, add rows or rotate files a second time."""
    found = [each for each in altered(changes) if each.kind is Kind.RENAME or each.flags & IS_READ]
    found += filter(is_update, changes)
    return [each for each in found if not each.path.endswith("-shm")]  # SQLite builds that again.


def altered(changes: list[Change]) -> list[Change]:
    """Those that have done more to a file from before the snapshot than add to it."""
    harmless, new = (Kind.CREATE, Kind.MKDIR, Kind.SNAPSHOT), NewFiles(changes, set(changes)).changes
    return [each for each in changes if not (each.kind in harmless or is_at_end(each) or each in new)]


def made_for_signal(changes: list[Change]) -> set[Change]:
    """New files that a signal has asked for, such as a last checkpoint. No replay would make them again."""
    signalled = min((each.time for each in changes if each.flags & IS_SIGNAL), default=None)
    later = [each for each in changes if signalled and each.time > signalled and each.path]
    if altered(later):  # The script's usual rotation, which must go back as a whole.
        return set()
    made = NewFiles(later, set(later)).changes | {each for each in later if each.kind >= Kind.CREATE}
    logs = {each.path for each in later if each.kind is Kind.APPEND}
    return {each for each in made if each.path not in logs}
