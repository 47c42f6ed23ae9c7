"""Puts the user's files back after a run, from what the write guard has kept. See guard/native/originals.c.

Each step can be taken again, so a restore that was cut short is simply repeated.
"""

import filecmp
import os
import shutil
import stat
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from torchpass_hpc.wire.leftovers import TRASH_PREFIX
from torchpass_launcher.files import temporary_in
from torchpass_launcher.verify import other_versions

SHARED = ""
"""In place of a node's name."""

_FORMAT = 1
_LONGEST_TEXT = 1 << 16


class File(NamedTuple):
    """What stood at a path."""

    mode: int = 0
    """0 if nothing did."""
    inode: int = 0
    group: int = 0
    modified: int = 0
    link: Path | None = None
    copy: Path = Path()
    """Where there is a link, it is there only if the file has been written to."""
    target: str = ""


class Original(NamedTuple):
    entry: Path
    node: str
    path: Path
    is_guarded: bool
    file: File
    intruder: Path | None = None
    """Has what the guard has found at the path, though the run had made its folder."""


class Output(msgspec.Struct, frozen=True):
    """A file as the run has left it."""

    checksum: str
    lines: int | None = None
    """Of a text."""
    text: str = ""
    """If it is short."""


def read(folder: Path, nodes: Collection[str] | None = None) -> list[Original]:
    """Of those nodes, or of all. Folders come before what is in them."""
    entries = []
    for entry in folder.glob("*.name"):
        with suppress(FileNotFoundError):  # Another node's, and restored by now.
            head, *texts = entry.read_bytes().split(b"\0")
            entries.append((list(map(int, head.split())), entry, list(map(os.fsdecode, texts))))
    found, files = [], dict[tuple[str, int, int], File]()
    for (version, *numbers), entry, (node, path, target, _) in sorted(entries):
        if version != _FORMAT:
            raise OSError(f"{entry} is from another version of torchpass")
        _, device, inode, mode, group, modified, is_linked, is_guarded = numbers
        link = folder / f"{inode:016x}.link" if is_linked else None
        copy = (link or entry).with_suffix(".copy")
        if link and link.is_symlink():  # The second name is on the file's own disk.
            link = link.readlink()
        file = File(mode, inode, group, modified, link, copy, target)
        if stat.S_ISREG(mode):  # By its second name, a file may have been changed through its first.
            file = files.setdefault((node, device, inode), file)
        if nodes is None or node in nodes:
            found.append(Original(entry, node, Path(path), bool(is_guarded), file))
    # A folder that the run has made held nothing before, though the guard may not have seen all being made.
    made = {(each.node, each.path) for each in found if not each.file.mode}
    for number, each in enumerate(found):
        if any((each.node, parent) in made for parent in each.path.parents):
            kept = [one for one in (each.file.copy, each.file.link) if one and stat.S_ISREG(each.file.mode)]
            found[number] = each._replace(file=File(), intruder=next(filter(Path.exists, kept), None))
    return sorted(found, key=lambda each: len(each.path.parts))


def outputs(originals: Iterable[Original]) -> dict[str, Output]:
    """Before the restore. By path, with bytes that are not UTF-8 spelled out."""
    found = {}
    for each in originals:
        if each.is_guarded:
            with suppress(OSError):
                if output := _output(each):
                    found[os.fsencode(each.path).decode(errors="backslashreplace")] = output
    return found


def restore(originals: list[Original]) -> list[str]:
    """Forgets each original that is back in its place. Returns what is wrong with the others."""
    troubles: dict[Original, str] = {}
    stamps = other_versions.read_stamps(originals[0].entry.parent) if originals else set()
    for work, order in ((_open_up, 1), (_clear, -1), (_put_back, 1), (_set_rights, -1)):
        for each in originals[::order]:
            try:
                if each.path.parent != each.path.parent.resolve():  # Behind a new link lie other files.
                    if each.file.mode and work is _put_back:
                        troubles[each] = f"{each.path}: its folder is now a link"
                elif each not in troubles:
                    if work in (_clear, _put_back):
                        _set_aside(each, stamps)
                    work(each)
            except OSError as error:
                troubles[each] = f"{each.path}: {error.strerror}"
    for each in originals:
        if each not in troubles:
            each.entry.unlink()
    if originals and not troubles:
        _remove_far_links(originals[0].entry.parent)
    return list(troubles.values())


def _remove_far_links(folder: Path) -> None:
    """Those that this node can reach, unless an original that is left may need them."""
    needed = {each.file.link for each in read(folder)}
    for link in filter(Path.is_symlink, folder.glob("*.link")):
        with suppress(OSError):
            if link.readlink() not in needed:
                link.readlink().unlink()


def _mode_now(path: Path) -> int:
    try:
        return path.lstat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _output(original: Original) -> Output | None:
    path, mode = original.path, _mode_now(original.path)
    if stat.S_ISLNK(mode):
        return Output(f"a link to {os.readlink(path)!a}")
    if not stat.S_ISREG(mode):
        return Output("deleted") if original.file.mode and not mode else None
    checksum, lines, is_text = xxhash.xxh3_64(), 0, True
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            checksum.update(piece)
            is_text = is_text and b"\0" not in piece
            lines += piece.count(b"\n") if is_text else 0
        is_short = is_text and file.tell() <= _LONGEST_TEXT
    text = path.read_bytes().decode(errors="replace") if is_short else ""
    return Output(checksum.hexdigest(), lines if is_text else None, text)


def _open_up(original: Original) -> None:
    """A script may make a finished checkpoint's folder read-only."""
    mode = _mode_now(original.path)
    if stat.S_ISDIR(mode) and not os.access(original.path, os.W_OK | os.X_OK):
        with suppress(PermissionError):
            original.path.chmod(mode | stat.S_IRWXU)


def _set_aside(original: Original, stamps: set[other_versions.Stamp]) -> None:
    """Saves whatever the restore would destroy and the run is not known to have written."""
    folder, path, file = original.entry.parent, original.path, original.file
    if original.intruder:
        other_versions.add(folder, path, original.intruder, may_move=False)
    for source in (path, *([file.link] if file.link and file.copy.exists() else [])):
        if not stat.S_ISREG(_mode_now(source)):
            continue
        status = source.lstat()
        is_original = bool(file.mode) and status.st_ino == file.inode
        if not status.st_size or other_versions.stamp_of(status) in stamps:
            continue
        if is_original and (not file.copy.exists() or _is_equal(file.copy, source)):
            continue
        # Moved, it also gets what is still written to it. But the original keeps its owner and other names.
        is_bound = is_original and (file.link or status.st_nlink > 1 or status.st_uid != os.geteuid())
        other_versions.add(folder, path, source, may_move=not is_bound)


def _clear(original: Original) -> None:
    """Removes what stands in the original's way. A folder stays if something else has put files in it."""
    path, mode = original.path, _mode_now(original.path)
    if not mode or (stat.S_IFMT(mode) == stat.S_IFMT(original.file.mode) and not stat.S_ISLNK(mode)):
        return
    if not stat.S_ISDIR(mode):
        path.unlink()
    elif path.name.startswith(TRASH_PREFIX):
        shutil.rmtree(path)
    else:
        shutil.rmtree(path / "__pycache__", ignore_errors=True)
        try:
            path.rmdir()
        except OSError:
            if original.file.mode:
                raise


def _put_back(original: Original) -> None:
    path, file = original.path, original.file
    if stat.S_ISDIR(file.mode):
        path.mkdir(exist_ok=True)
    elif stat.S_ISLNK(file.mode):
        path.symlink_to(file.target)
    elif stat.S_ISFIFO(file.mode) and not _mode_now(path):
        os.mkfifo(path)
    elif stat.S_ISREG(file.mode):
        _put_file_back(path, file)


def _put_file_back(path: Path, file: File) -> None:
    if file.link and file.copy.exists():
        _rewrite(file.copy, file.link)
    if not (_mode_now(path) and path.lstat().st_ino == file.inode):
        with temporary_in(path.parent) as draft:
            if file.link:
                os.link(file.link, draft)
            else:
                shutil.copy(file.copy, draft)
            draft.replace(path)
    elif not file.link:
        _rewrite(file.copy, path)
    if (status := path.stat()).st_mtime_ns != file.modified:
        with suppress(PermissionError):  # Another user's file.
            os.utime(path, ns=(status.st_atime_ns, file.modified))


def _rewrite(copy: Path, path: Path) -> None:
    """In place, so that the file keeps its owner and its other names."""
    if not _is_equal(copy, path):
        if not os.access(path, os.W_OK):
            path.chmod(0o600)
        shutil.copyfile(copy, path)


def _is_equal(one: Path, other: Path) -> bool:
    filecmp.clear_cache()
    return filecmp.cmp(one, other, shallow=False)


def _set_rights(original: Original) -> None:
    path, file = original.path, original.file
    if stat.S_ISREG(file.mode) or stat.S_ISDIR(file.mode):
        with suppress(PermissionError):
            if path.stat().st_gid != file.group:
                os.chown(path, -1, file.group)
        if path.stat().st_mode != file.mode:
            path.chmod(stat.S_IMODE(file.mode))
