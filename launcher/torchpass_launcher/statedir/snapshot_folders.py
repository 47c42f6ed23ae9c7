"""Names, makes and deletes the folders of stored snapshots.

Each snapshot has an entry in `snapshots/`: its folder, or a link to that in the site's directory. Folders are
found through these entries alone, so a state directory can be moved.
"""

import hashlib
import os
import re
import secrets
from pathlib import Path

MANIFEST_NAME = "snapshot.json"
ENTRIES = "snapshots"
_OWNER = "state-directory"
_FOLDER_NAME = re.compile(r"snapshot-[\w.-]*-[0-9a-f]{16}")
_FILE_NAME = re.compile(rf"rank-\d+|share-[0-9a-f]+|\.draft-[0-9a-f]+|{_OWNER}")


def parent_of_folders(state_dir: Path, site_directory: str | None) -> Path:
    """Where new folders go. Makes it if need be."""
    (state_dir / ENTRIES).mkdir(mode=0o700, parents=True, exist_ok=True)
    if site_directory is None:
        return state_dir.absolute() / ENTRIES
    # Not its parents: if they are missing, the filesystem is probably not mounted.
    Path(site_directory).mkdir(exist_ok=True)
    return Path(site_directory).absolute()


def create(state_dir: Path, under: Path, job_id: str, launch: str) -> Path:
    label = re.sub(r"[^\w.-]", "_", job_id, flags=re.ASCII)[:64] + (f"-launch.{launch}" if launch else "")
    folder = under / f"snapshot-{label}-{secrets.token_hex(8)}"
    if not under.samefile(state_dir / ENTRIES):
        # The link comes first, so that a crash leaves no folder that nothing knows of.
        entry_of(state_dir, folder.name).symlink_to(folder)
    folder.mkdir(mode=0o700)
    with open(os.open(folder / _OWNER, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(os.fsencode(state_dir.resolve()))
    return folder


def entry_of(state_dir: Path, folder: str) -> Path:
    return state_dir / ENTRIES / Path(folder).name


def entries_of(state_dir: Path, launch: str) -> list[Path]:
    paths = (state_dir / ENTRIES).glob("*")
    return [path for path in paths if is_folder_name(path) and launch_of(path) == launch]


def launch_of(folder: Path) -> str:
    match = re.search(r"-launch\.(\w+)-\w+$", folder.name)
    return match[1] if match else ""


def is_folder_name(folder: Path) -> bool:
    return bool(_FOLDER_NAME.fullmatch(folder.name))


def part_file(folder: Path, piece: int | str) -> Path:
    """Of a rank, or of the slice with that key."""
    if isinstance(piece, int):
        return folder / f"rank-{piece}"
    return folder / f"share-{hashlib.sha256(piece.encode()).hexdigest()[:32]}"


def owner_of(folder: Path) -> Path | None:
    """The state directory that the folder was made for."""
    try:
        return Path(os.fsdecode((folder / _OWNER).read_bytes()))
    except FileNotFoundError:
        return None


def remove(path: Path) -> None:
    if not path.is_symlink():
        _remove_folder(path)
        return
    folder = path.readlink()
    if folder.name == path.name and not _is_kept_elsewhere(folder, path.parent):
        _remove_folder(folder)
    path.unlink(missing_ok=True)


def _remove_folder(folder: Path) -> None:
    """Goes by names and follows no link, so that nothing else can be deleted by mistake."""
    if not is_folder_name(folder) or folder.is_symlink() or not folder.is_dir():
        return
    (folder / MANIFEST_NAME).unlink(missing_ok=True)  # First, so that what is left passes for no snapshot.
    for file in folder.iterdir():
        if _FILE_NAME.fullmatch(file.name):
            file.unlink(missing_ok=True)
    folder.rmdir()


def _is_kept_elsewhere(folder: Path, own_entries: Path) -> bool:
    """A copy of a state directory shares the site's folders with the original, which still needs them."""
    original = owner_of(folder)
    if original is None:
        return False
    link = entry_of(original, folder.name)
    return link.exists() and not link.parent.samefile(own_entries)
