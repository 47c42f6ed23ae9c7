"""Snapshots on disk: a folder with a file for each rank and each slice, and a manifest that joins them.

The state directory has a copy of the manifest of each launch's latest, which a later run goes on from. The
first launch to store one gets snapshot.json, and others snapshot.<launch>.json.
Any node may write parts. One caller for each launch makes folders, publishes and deletes. All calls block.
"""

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from torchpass_hpc.wire import shared_memory
from torchpass_launcher.files import sync_directory, writing
from torchpass_launcher.protocol.messages import Part
from torchpass_launcher.statedir import event_log
from torchpass_launcher.statedir import snapshot_folders as folders
from torchpass_launcher.statedir.launch_dir import Identity
from torchpass_launcher.statedir.snapshot_folders import MANIFEST_NAME

VERSION = 3

_CHUNK = 4 * 2**20
WRITE_ELSEWHERE = "Make room there, or set snapshots.directory to a writable directory that all nodes share."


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


def publish(state_dir: Path, manifest: Manifest) -> None:
    """An incomplete snapshot is refused, and the one before it stays the latest."""
    path = manifest_path(state_dir, manifest.launch)
    folder = folders.entry_of(state_dir, manifest.folder)
    with explaining(f"cannot write {state_dir / MANIFEST_NAME}", WRITE_ELSEWHERE):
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


def retire(state_dir: Path, launch: str) -> None:
    """No run is to go on from that launch's snapshots, unless it names a folder."""
    if (manifest := read_manifest(state_dir, launch)) and manifest.launch == launch:
        manifest_path(state_dir, launch).unlink()


def kept(state_dir: Path) -> list[Manifest]:
    """All whose manifests are sound, the oldest first. Before version 3 a folder had no copy of its own."""
    found = {}
    for path in (*state_dir.glob("snapshot*.json"), *state_dir.glob(f"{folders.ENTRIES}/*/{MANIFEST_NAME}")):
        with suppress(SnapshotError):
            if manifest := _read(path):
                found[Path(manifest.folder).name] = manifest
    return sorted(found.values(), key=lambda each: each.time)


def read_kept(state_dir: Path, folder: str) -> Manifest:
    """By the name of its folder."""
    manifest = _read(folders.entry_of(state_dir, folder) / MANIFEST_NAME)
    manifest = manifest or next((each for each in kept(state_dir) if Path(each.folder).name == folder), None)
    if manifest is None:
        raise SnapshotError(
            f"{folders.entry_of(state_dir, folder)} holds no whole snapshot. It may have been deleted "
            f"(snapshots.keep). `torchpass snapshot {state_dir} --list` shows those that are left."
        )
    return manifest


def locate(path: Path) -> tuple[Path, str]:
    """A state directory, and the name of a snapshot's folder if `path` is one."""
    path = path.absolute()
    if not folders.is_folder_name(path):
        return path, ""
    is_inside = path.parent.name == folders.ENTRIES and (path.parent.parent / event_log.FILE_NAME).exists()
    return (None if is_inside else folders.owner_of(path)) or path.parent.parent, path.name


def folder_of(state_dir: Path, manifest: Manifest) -> Path:
    return folders.entry_of(state_dir, manifest.folder)


def take_first_name(state_dir: Path, launch: str) -> None:
    """Raises an OSError unless snapshot.json has become free."""
    own = manifest_path(state_dir, launch)
    os.link(own, state_dir / MANIFEST_NAME)
    own.unlink()


def manifest_path(state_dir: Path, launch: str) -> Path:
    """A snapshot.json that is too damaged to name its launch counts as that of the launch with parts."""
    first, own = state_dir / MANIFEST_NAME, state_dir / f"snapshot.{launch}.json"
    if not launch:
        return first
    try:
        manifest = read_manifest(state_dir)
    except SnapshotError:
        return first if folders.entries_of(state_dir, launch) and not own.exists() else own
    return first if manifest and manifest.launch == launch else own


def exists(state_dir: Path, launch: str) -> bool:
    return manifest_path(state_dir, launch).exists()


def read_manifest(state_dir: Path, launch: str = "") -> Manifest | None:
    """With no launch: snapshot.json, whichever launch that is from."""
    return _read(manifest_path(state_dir, launch))


def _read(path: Path) -> Manifest | None:
    with explaining(f"cannot use the snapshot {path}", _start_afresh(path)):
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
    folder = folders.entry_of(state_dir, manifest.folder)
    path = folders.part_file(Path(os.path.realpath(folder)), piece)
    with explaining(f"cannot use {path}", _start_afresh(manifest_path(state_dir, manifest.launch))):
        part = next((part for part in manifest.parts if part.piece == piece), None)
        if part is None:
            raise OSError(f"the snapshot has no {path.name.replace('-', ' ')}")
        with _open_part(folder, part) as file, open(shared_memory.create(), "wb") as memory:
            if copy_with_checksum(file.fileno(), memory, part.size) != part.checksum:
                raise OSError("it is damaged (its checksum does not match)")
            memory.seek(0)
            return os.dup(memory.fileno()), part.size


def check_part(state_dir: Path, manifest: Manifest, part: Part) -> Path:
    """Its file, for a reader that needs no copy in memory."""
    folder = folders.entry_of(state_dir, manifest.folder)
    path = folders.part_file(folder, part.piece)
    with explaining(f"cannot use {path}", "Restore a good copy, or take another snapshot."):
        with _open_part(folder, part) as file, open(os.devnull, "wb") as nowhere:
            if copy_with_checksum(file.fileno(), nowhere, part.size) != part.checksum:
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
    if not folders.is_folder_name(Path(manifest.folder)):
        raise OSError(f"{manifest.folder!r} is not a snapshot's folder")


def _start_afresh(manifest: Path) -> str:
    return f"Restore a good copy, or delete {manifest} and start without it."


@contextmanager
def explaining(what: str, way_out: str) -> Iterator[None]:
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
    path = folders.part_file(folder, part.piece)
    try:
        with _open_trusted(path) as file:
            if (size := os.fstat(file.fileno()).st_size) != part.size:
                raise OSError(f"{path.name} is damaged (it has {size:,} bytes, not {part.size:,})")
            yield file
    except FileNotFoundError:
        raise OSError(f"{path.name} is missing") from None


def copy_with_checksum(source: int, target: BinaryIO, size: int) -> str:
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
