"""A replacement's private view of the files, from its start to the takeover. native/view.c keeps it."""

import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from torchpass_hpc.guard import open_files, undoing
from torchpass_hpc.guard.changes import IS_LINK, Change, Kind, markers
from torchpass_hpc.guard.disks import Disks
from torchpass_hpc.guard.library import Flag, Library, Mode
from torchpass_hpc.guard.trash import Trash

_PREFIX = "torchpass-view-"
_CHANGED = Flag.GONE | Flag.PRIVATE | Flag.ALIAS | Flag.UNLISTED


def open_new_disks(library: Library, disks: Disks, new: set[str]) -> None:
    """There the set-up does what it would on any node that it comes to."""
    for mount in disks.mounts if new else ():
        library.set(mount, Flag.MOUNT | (Flag.NEW_DISK if mount in new else Flag(0)))
    for name in os.listdir("/") if "/" in new else ():
        if f"/{name}" not in disks.mounts:
            library.set(f"/{name}", Flag.NEW_DISK)


def make_folder(library: Library, name: str, is_on_new_disk: Callable[[str], bool]) -> None:
    """Also clears up after an earlier replacement of that name, which was killed before it took over."""
    parent, tempfile.tempdir = Path(tempfile.gettempdir()).resolve(), None
    prefix = f"{_PREFIX}{os.uname().nodename}-{name}-"
    for each in parent.glob(f"{prefix}*"):
        owner = each.name.removeprefix(prefix).partition("-")[0]
        if os.path.exists(f"/proc/{owner}") or not _is_users(each):
            continue
        made = os.fsdecode((each / ".made").read_bytes()) if (each / ".made").exists() else ""
        for path in filter(is_on_new_disk, made.split("\0")[:-1]):
            _remove(path, with_content=True)
        shutil.rmtree(each, ignore_errors=True)
    folder = tempfile.mkdtemp(prefix=f"{prefix}{os.getpid()}-", dir=parent)
    library.shared.private_folder = os.fsencode(folder)
    library.set(folder, Flag.UNGUARDED)


def hide_unfinished(library: Library, unfinished: list[Change], trash: Trash) -> None:
    """Shows files as they were at the last snapshot, so that resume code meets none that is half written."""
    renamed = {path for each in unfinished if each.kind is Kind.RENAME for path in (each.path, each.other)}
    # An empty file may be a checkpoint that has only just been opened, so only folders count as markers here.
    shown = {each for each in markers(unfinished) if each.kind is Kind.MKDIR}
    first = {
        each.path: each for each in reversed(unfinished) if each.kind >= Kind.CREATE and each not in shown
    }
    for number, (path, change) in enumerate(first.items()):
        if path in renamed or change.kind not in (Kind.CREATE, Kind.MKDIR, Kind.REPLACE, Kind.UNLINK):
            continue
        library.set(path, Flag.GONE)
        if change.kind in (Kind.CREATE, Kind.MKDIR) or change.is_lost:
            continue
        private = Path(_folder(library) + path)
        with suppress(OSError):
            private.parent.mkdir(parents=True, exist_ok=True)
            flags = Flag.PRIVATE
            if change.other and not change.flags & IS_LINK:
                name = trash.beside(change.other) / f"held-{os.getpid()}-{number}"
                os.link(change.other, name)  # Its owner may go on.
                private.symlink_to(name)
                flags |= Flag.ALIAS
            else:
                undoing.put_back(change, str(private))
            library.entry(path).flags = (library.flags(path) & ~Flag.GONE) | flags


def end_setup(library: Library) -> None:
    """The prologue of an epoch that runs again finds the files as they are now."""
    library.shared.mode &= ~Mode.HIDING.value
    library.clear_all(_CHANGED)


def lower(library: Library) -> None:
    """Drops the private copies, and what the set-up has made again though the job had deleted it."""
    library.shared.mode = 0
    notes = list(library.notes())
    for_links = {path for kind, path, _ in notes if kind == "D"}
    for path in (path for kind, path, _ in reversed(notes) if kind == "C"):
        flags = library.flags(path)
        if Flag.OWN in flags and (Flag.REMOVED in flags or path in for_links):
            _remove(path, with_content=True)
    library.shared.generation += 1
    library.native.tp_leave_view()
    open_files.map_real_files(library, _folder(library), {path for kind, path, _ in notes if kind == "P"})
    library.clear_all(_CHANGED | Flag.OWN | Flag.NEW_DISK)
    shutil.rmtree(_folder(library), ignore_errors=True)


def publish(library: Library) -> None:
    """Does to the real files what has been done in the view."""
    library.shared.mode = 0
    notes, private = list(library.notes()), _folder(library)
    copies = [
        Path(folder, name) for folder, folders, files in os.walk(private) for name in (*folders, *files)
    ]
    copies = [each for each in copies if Flag.PRIVATE in library.flags(str(each).removeprefix(private))]
    # The files that were only renamed come first, before anything takes their old names.
    staged: dict[str, str] = {}
    for copy in sorted(
        copies, key=lambda each: Flag.ALIAS not in library.flags(str(each).removeprefix(private))
    ):
        path = str(copy).removeprefix(private)
        if Flag.ALIAS in library.flags(path):
            shutil.move(os.readlink(copy), staged.setdefault(path, f"{path}.{os.getpid()}.partial"))
        elif Flag.APPENDED in library.flags(path):
            with copy.open("rb") as source, open(path, "ab") as target:
                source.seek(library.entry(path).listings)
                shutil.copyfileobj(source, target)
        else:
            shutil.copy2(
                copy, staged.setdefault(path, f"{path}.{os.getpid()}.partial"), follow_symlinks=False
            )
    for path, partial in staged.items():
        os.replace(partial, path)
    for path in sorted({path for kind, path, _ in notes if kind == "G"}, reverse=True):
        if Flag.GONE in library.flags(path):
            _remove(path, with_content=False)
    library.clear_all(Flag.OWN)


def _is_users(path: Path) -> bool:
    with suppress(OSError):
        return path.lstat().st_uid == os.geteuid()
    return False


def discard(library: Library) -> None:
    """Removes what has been made under new names, one by one: a new folder may hold another's files.

    The guard stays up, since the script may still be running.
    """
    for path in [path for kind, path, _ in library.notes() if kind == "C"][::-1]:
        if Flag.OWN in library.flags(path):
            _remove(path, with_content=False)
    shutil.rmtree(_folder(library), ignore_errors=True)


def _remove(path: str, with_content: bool) -> None:
    with suppress(OSError):
        if os.path.islink(path) or not os.path.isdir(path):
            os.unlink(path)
        elif with_content:
            shutil.rmtree(path, ignore_errors=True)
        else:
            os.rmdir(path)


def _folder(library: Library) -> str:
    return os.fsdecode(library.shared.private_folder)
