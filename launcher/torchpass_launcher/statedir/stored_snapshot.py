"""Snapshots on disk: a folder with a file for each rank and each slice, and a manifest that joins them.

The state directory has a copy of the manifest of each launch's latest, which a later run goes on from. The
first launch to store one gets snapshot.json, and others snapshot.<launch>.json.
Any node may write parts. One caller for each launch makes folders, publishes and deletes. All calls block.

Each snapshot has an entry in `snapshots/`: its folder, or a link to that in the site's directory. Folders are
found through these entries alone, so a state directory can be moved.
"""

import errno
import hashlib
import os
import re
import secrets
import shutil
import stat
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from torchpass_hpc.wire import shared_memory
from torchpass_launcher.files import sync_directory, writing
from torchpass_launcher.protocol.messages import Part
from torchpass_launcher.statedir import event_log
from torchpass_launcher.statedir.launch_dir import Identity, LaunchDir

VERSION = 3
MANIFEST_NAME = "snapshot.json"

_CHUNK = 4 * 2**20
_MARGIN = 16 * 2**20
"""For the manifests, and for the files' last blocks."""
_MOST_TRIES = 8
"""To write one part on a full disk."""
_WRITE_ELSEWHERE = "Make room there, or set snapshots.directory to a writable directory that all nodes share."

_ENTRIES = "snapshots"
_OWNER = "state-directory"
_FOLDER_NAME = re.compile(r"snapshot-[\w.-]*-[0-9a-f]{16}")
_FILE_NAME = re.compile(rf"rank-\d+|share-[0-9a-f]+|\.draft-[0-9a-f]+|{_OWNER}")


class SnapshotError(Exception):
    """The text is one line that names the file, the cause and the way out."""


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    folder: str
    identity: Identity
    world_size: int
    step: int
    boundary: tuple[int, int]
    finished: int
    parts: tuple[Part, ...]
    launch: str = ""
    """Empty in version 1."""
    time: float = 0.0
    """When it was stored. This and the next came with version 3."""
    is_wanted: bool = False
    """Whether the user has asked to have it."""


def new_folder(
    state_dir: Path, site_directory: str | None, job_id: str, total_bytes: int, launch: str = ""
) -> Path:
    with _explaining(f"cannot make a snapshot's folder in {site_directory or state_dir}", _WRITE_ELSEWHERE):
        parent = _parent_of_folders(state_dir, site_directory)
        if shutil.disk_usage(parent).total:  # Some network filesystems report no size at all.
            _make_room(state_dir, launch, lambda: shutil.disk_usage(parent).free >= total_bytes + _MARGIN)
            if (free := shutil.disk_usage(parent).free) < total_bytes:
                raise OSError(f"it needs {total_bytes:,} bytes, and {free:,} are free")
        return _create_folder(state_dir, parent, job_id, launch)


def write_part(folder: Path, piece: int | str, descriptor: int, size: int) -> Part:
    """A quota does not show in the free space, so older snapshots may have to go here too."""
    path, tries = _part_file(folder, piece), 0
    with _explaining(f"cannot write {path}", _WRITE_ELSEWHERE):
        while True:
            try:
                with writing(path, 0o600, is_durable=True) as file:
                    return Part(piece, size, _copy(descriptor, file, size))
            except OSError as error:
                tries += 1
                if error.errno not in (errno.ENOSPC, errno.EDQUOT) or tries > _MOST_TRIES:
                    raise
                # Another writer may have removed the last one since the first try began.
                if not _remove_oldest(folder) and tries > 1:
                    raise


def publish(state_dir: Path, manifest: Manifest) -> None:
    """An incomplete snapshot is refused, and the one before it stays the latest."""
    path = manifest_path(state_dir, manifest.launch)
    folder = _entry(state_dir, manifest.folder)
    with _explaining(f"cannot write {state_dir / MANIFEST_NAME}", _WRITE_ELSEWHERE):
        _check_consistent(manifest)
        for part in manifest.parts:
            with _open_part(folder, part):
                pass
        for directory in (folder.resolve().parent, folder.parent):
            sync_directory(directory)
        fields = msgspec.to_builtins(manifest)
        content = msgspec.json.encode(fields | {"checksum": _checksum(fields)}) + b"\n"
        if path.exists() or not _write_unless_taken(state_dir / MANIFEST_NAME, content):
            with writing(path, 0o600, is_durable=True) as file:
                file.write(content)
    # Without this copy it is lost only once there is a later one.
    with suppress(OSError), writing(folder / MANIFEST_NAME, 0o600, is_durable=True) as file:
        file.write(content)


def prune(state_dir: Path, launches: Collection[str], keep: int, only_wanted: bool = False) -> None:
    """Leaves the last `keep` of those launches' snapshots, and always each launch's latest."""
    found = [each for each in kept(state_dir) if each.launch in launches]
    found = [each for each in found if each.is_wanted or not only_wanted]
    staying = [*found[::-1][:keep], *filter(None, (read_manifest(state_dir, each) for each in launches))]
    names = {Path(each.folder).name for each in staying}
    for entry in (entry for launch in launches for entry in _entries(state_dir, launch)):
        if entry.name not in names:
            with suppress(OSError):  # The next snapshot tries again.
                _remove_entry(entry)


def retire(state_dir: Path, launch: str) -> None:
    """No run is to go on from that launch's snapshots, unless it names a folder."""
    if (manifest := read_manifest(state_dir, launch)) and manifest.launch == launch:
        manifest_path(state_dir, launch).unlink()


def kept(state_dir: Path) -> list[Manifest]:
    """All whose manifests are sound, the oldest first. Before version 3 a folder had no copy of its own."""
    found = {}
    for path in (*state_dir.glob("snapshot*.json"), *state_dir.glob(f"{_ENTRIES}/*/{MANIFEST_NAME}")):
        with suppress(SnapshotError):
            if manifest := _read(path):
                found[Path(manifest.folder).name] = manifest
    return sorted(found.values(), key=lambda each: each.time)


def read_kept(state_dir: Path, folder: str) -> Manifest:
    """By the name of its folder."""
    manifest = _read(_entry(state_dir, folder) / MANIFEST_NAME)
    manifest = manifest or next((each for each in kept(state_dir) if Path(each.folder).name == folder), None)
    if manifest is None:
        raise SnapshotError(
            f"{_entry(state_dir, folder)} holds no whole snapshot. It may have been deleted "
            f"(snapshots.keep). `torchpass snapshot {state_dir} --list` shows those that are left."
        )
    return manifest


def locate(path: Path) -> tuple[Path, str]:
    """A state directory, and the name of a snapshot's folder if `path` is one."""
    path = path.absolute()
    if not _is_folder_name(path):
        return path, ""
    is_inside = path.parent.name == _ENTRIES and (path.parent.parent / event_log.FILE_NAME).exists()
    return (None if is_inside else _owner(path)) or path.parent.parent, path.name


def folder_of(state_dir: Path, manifest: Manifest) -> Path:
    return _entry(state_dir, manifest.folder)


def take_first_name(state_dir: Path, launch: str) -> None:
    """Raises an OSError unless snapshot.json has become free."""
    own = manifest_path(state_dir, launch)
    os.link(own, state_dir / MANIFEST_NAME)
    own.unlink()


def abandon(folder: Path) -> None:
    """Never fails, and spares a published folder. What stays behind goes with `prune`."""
    with suppress(OSError, SnapshotError):
        if state_dir := _owner(folder):
            manifest = read_manifest(state_dir, _launch_of(folder))
            if not manifest or Path(manifest.folder).name != folder.name:
                _remove_entry(_entry(state_dir, folder.name))


def manifest_path(state_dir: Path, launch: str) -> Path:
    """A snapshot.json that is too damaged to name its launch counts as that of the launch with parts."""
    first, own = state_dir / MANIFEST_NAME, state_dir / f"snapshot.{launch}.json"
    if not launch:
        return first
    try:
        manifest = read_manifest(state_dir)
    except SnapshotError:
        return first if _entries(state_dir, launch) and not own.exists() else own
    return first if manifest and manifest.launch == launch else own


def exists(state_dir: Path, launch: str) -> bool:
    return manifest_path(state_dir, launch).exists()


def read_manifest(state_dir: Path, launch: str = "") -> Manifest | None:
    """With no launch: snapshot.json, whichever launch that is from."""
    return _read(manifest_path(state_dir, launch))


def _read(path: Path) -> Manifest | None:
    with _explaining(f"cannot use the snapshot {path}", _start_afresh(path)):
        try:
            with _open_trusted(path) as file:
                content = file.read()
        except FileNotFoundError:
            return None
        try:
            fields = msgspec.json.decode(content, type=dict[str, Any])
            _refuse_newer(path, fields.get("version"))
            manifest = msgspec.convert(fields, Manifest)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise OSError(f"it is damaged ({error})") from None
        if fields.pop("checksum", None) != _checksum(fields):
            raise OSError("it is damaged (its checksum does not match)")
        _check_consistent(manifest)
        return manifest


def check_fits(manifest: Manifest, identity: Identity, world_size: int) -> None:
    snapshot, saved = f"the snapshot {manifest.folder}", manifest.identity
    or_afresh = "or start afresh: without --resume, and in a new state directory."
    if not saved.is_same_script(identity):
        if saved.script == identity.script:
            cause = f"is from another version of the script {saved.script}. Undo the changes to it"
        else:
            cause = f"is from another script: {saved.script}, not {identity.script}. Run that one"
        raise SnapshotError(f"{snapshot} {cause}, {or_afresh}")
    if manifest.world_size != world_size:
        raise SnapshotError(
            f"{snapshot} is from world size {manifest.world_size}, and this job has {world_size}. "
            f"Run it with world size {manifest.world_size}, {or_afresh}"
        )


def read_part(state_dir: Path, manifest: Manifest, piece: int | str) -> tuple[int, int]:
    """A descriptor of shared memory, which the caller closes, and its size."""
    folder = _entry(state_dir, manifest.folder)
    path = _part_file(Path(os.path.realpath(folder)), piece)
    with _explaining(f"cannot use {path}", _start_afresh(manifest_path(state_dir, manifest.launch))):
        part = next((part for part in manifest.parts if part.piece == piece), None)
        if part is None:
            raise OSError(f"the snapshot has no {path.name.replace('-', ' ')}")
        with _open_part(folder, part) as file, open(shared_memory.create(), "wb") as memory:
            if _copy(file.fileno(), memory, part.size) != part.checksum:
                raise OSError("it is damaged (its checksum does not match)")
            memory.seek(0)
            return os.dup(memory.fileno()), part.size


def check_part(state_dir: Path, manifest: Manifest, part: Part) -> Path:
    """Its file, for a reader that needs no copy in memory."""
    folder = _entry(state_dir, manifest.folder)
    path = _part_file(folder, part.piece)
    with _explaining(f"cannot use {path}", "Restore a good copy, or take another snapshot."):
        with _open_part(folder, part) as file, open(os.devnull, "wb") as nowhere:
            if _copy(file.fileno(), nowhere, part.size) != part.checksum:
                raise OSError("it is damaged (its checksum does not match)")
        return path


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(msgspec.json.encode(fields)).hexdigest()


def _refuse_newer(path: Path, version: object) -> None:
    if isinstance(version, int) and version > VERSION:
        raise SnapshotError(
            f"the snapshot {path} has format version {version}, and this torchpass reads version {VERSION}. "
            "Resume with the release that wrote it, or a later one."
        )


def _check_consistent(manifest: Manifest) -> None:
    ranks = sorted(part.piece for part in manifest.parts if isinstance(part.piece, int))
    if len(ranks) != manifest.world_size or ranks != list(range(len(ranks))):
        raise OSError(f"it does not have one part for each of {manifest.world_size} ranks")
    if not _is_folder_name(Path(manifest.folder)):
        raise OSError(f"{manifest.folder!r} is not a snapshot's folder")


def _make_room(state_dir: Path, launch: str, has_room: Callable[[], bool]) -> None:
    """What failed attempts have left goes first, then the oldest snapshots."""
    if has_room():
        return
    with suppress(OSError, SnapshotError):
        leftovers, older = _dispensable(state_dir, launch)
        for entry in (*leftovers, *older):
            if entry in leftovers or not has_room():
                _remove_entry(entry)


def _remove_oldest(folder: Path) -> bool:
    """Of the snapshots before the one in `folder`. False if there is none."""
    older: list[Path] = []
    with suppress(OSError, SnapshotError):  # Other writers may be removing the same one.
        if state_dir := _owner(folder):
            older = _dispensable(state_dir, _launch_of(folder))[1]
        for entry in older[:1]:
            _remove_entry(entry)
    return bool(older)


def _dispensable(state_dir: Path, launch: str) -> tuple[list[Path], list[Path]]:
    """The training's unpublished folders, and its snapshots that no run goes on from, the oldest first."""
    launches, needed = [launch], set[str]()
    with suppress(FileNotFoundError):
        own = LaunchDir(state_dir, launch).read()
        launches, needed = [launch, *own.supersedes], {own.resumed_folder}
    needed |= {Path(latest.folder).name for each in launches if (latest := read_manifest(state_dir, each))}
    found = {entry.name: entry for each in launches for entry in _entries(state_dir, each)}
    found = {name: entry for name, entry in found.items() if name not in needed}
    older = [found.pop(name) for each in kept(state_dir) if (name := Path(each.folder).name) in found]
    return list(found.values()), older


def _start_afresh(manifest: Path) -> str:
    return f"Restore a good copy, or delete {manifest} and start without it."


@contextmanager
def _explaining(what: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SnapshotError(f"{what}: {error.strerror or error}. {way_out}") from None


@contextmanager
def _open_trusted(path: Path) -> Iterator[BinaryIO]:
    """What is read here gets unpickled, or vouches for what does."""
    os.close(os.open(path.parent, os.O_DIRECTORY))  # Makes NFS forget that the name was missing.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise OSError("it is not a regular file")
        if status.st_uid != os.geteuid():
            raise SnapshotError(
                f"{path} belongs to another user (id {status.st_uid}), and loading a snapshot can run code. "
                "If you trust it, resume from a copy of your own, made with cp -rL."
            )
        if status.st_mode & 0o022:
            raise SnapshotError(
                f"other users can write to {path}, and loading a snapshot can run code. "
                "If you trust it, run chmod 600 on it."
            )
        yield file


@contextmanager
def _open_part(folder: Path, part: Part) -> Iterator[BinaryIO]:
    path = _part_file(folder, part.piece)
    try:
        with _open_trusted(path) as file:
            if (size := os.fstat(file.fileno()).st_size) != part.size:
                raise OSError(f"{path.name} is damaged (it has {size:,} bytes, not {part.size:,})")
            yield file
    except FileNotFoundError:
        raise OSError(f"{path.name} is missing") from None


def _copy(source: int, target: BinaryIO, size: int) -> str:
    """Returns the checksum of the very bytes that were copied."""
    digest, offset = hashlib.sha256(), 0
    while offset < size:
        chunk = os.pread(source, min(_CHUNK, size - offset), offset)
        if not chunk:
            raise OSError(f"the data ends after {offset:,} of {size:,} bytes")
        digest.update(chunk)
        target.write(chunk)
        offset += len(chunk)
    return digest.hexdigest()


def _write_unless_taken(path: Path, content: bytes) -> bool:
    with suppress(OSError):  # Not every filesystem has links.
        with writing(path, 0o600, is_exclusive=True, is_durable=True) as file:
            file.write(content)
        return True
    return False


def _parent_of_folders(state_dir: Path, site_directory: str | None) -> Path:
    """Where new folders go. Makes it if need be."""
    (state_dir / _ENTRIES).mkdir(mode=0o700, parents=True, exist_ok=True)
    if site_directory is None:
        return state_dir.absolute() / _ENTRIES
    # Not its parents: if they are missing, the filesystem is probably not mounted.
    Path(site_directory).mkdir(exist_ok=True)
    return Path(site_directory).absolute()


def _create_folder(state_dir: Path, under: Path, job_id: str, launch: str) -> Path:
    label = re.sub(r"[^\w.-]", "_", job_id, flags=re.ASCII)[:64] + (f"-launch.{launch}" if launch else "")
    folder = under / f"snapshot-{label}-{secrets.token_hex(8)}"
    if not under.samefile(state_dir / _ENTRIES):
        # The link comes first, so that a crash leaves no folder that nothing knows of.
        _entry(state_dir, folder.name).symlink_to(folder)
    folder.mkdir(mode=0o700)
    with open(os.open(folder / _OWNER, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(os.fsencode(state_dir.resolve()))
    return folder


def _entry(state_dir: Path, folder: str) -> Path:
    return state_dir / _ENTRIES / Path(folder).name


def _entries(state_dir: Path, launch: str) -> list[Path]:
    paths = (state_dir / _ENTRIES).glob("*")
    return [path for path in paths if _is_folder_name(path) and _launch_of(path) == launch]


def _launch_of(folder: Path) -> str:
    match = re.search(r"-launch\.(\w+)-\w+$", folder.name)
    return match[1] if match else ""


def _is_folder_name(folder: Path) -> bool:
    return bool(_FOLDER_NAME.fullmatch(folder.name))


def _part_file(folder: Path, piece: int | str) -> Path:
    """Of a rank, or of the slice with that key."""
    if isinstance(piece, int):
        return folder / f"rank-{piece}"
    return folder / f"share-{hashlib.sha256(piece.encode()).hexdigest()[:32]}"


def _owner(folder: Path) -> Path | None:
    """The state directory that the folder was made for."""
    try:
        return Path(os.fsdecode((folder / _OWNER).read_bytes()))
    except FileNotFoundError:
        return None


def _remove_entry(path: Path) -> None:
    if not path.is_symlink():
        _remove_folder(path)
        return
    folder = path.readlink()
    if folder.name == path.name and not _is_kept_elsewhere(folder, path.parent):
        _remove_folder(folder)
    path.unlink(missing_ok=True)


def _remove_folder(folder: Path) -> None:
    """Goes by names and follows no link, so that nothing else can be deleted by mistake."""
    if not _is_folder_name(folder) or folder.is_symlink() or not folder.is_dir():
        return
    (folder / MANIFEST_NAME).unlink(missing_ok=True)  # First, so that what is left passes for no snapshot.
    for file in folder.iterdir():
        if _FILE_NAME.fullmatch(file.name):
            file.unlink(missing_ok=True)
    folder.rmdir()


def _is_kept_elsewhere(folder: Path, own_entries: Path) -> bool:
    """A copy of a state directory shares the site's folders with the original, which still needs them."""
    original = _owner(folder)
    if original is None:
        return False
    link = _entry(original, folder.name)
    return link.exists() and not link.parent.samefile(own_entries)
