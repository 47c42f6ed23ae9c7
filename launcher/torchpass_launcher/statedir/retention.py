"""Decides which stored snapshots are deleted: those beyond `snapshots.keep`, and old ones on a full disk."""

from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from torchpass_launcher.statedir import snapshot_folders as folders
from torchpass_launcher.statedir.launch_dir import LaunchDir
from torchpass_launcher.statedir.stored_snapshot import SnapshotError, kept, read_manifest


def prune(state_dir: Path, launches: Collection[str], keep: int, only_wanted: bool = False) -> None:
    """Leaves the last `keep` of those launches' snapshots, and always each launch's latest."""
    found = [each for each in kept(state_dir) if each.launch in launches]
    found = [each for each in found if each.is_wanted or not only_wanted]
    staying = [*found[::-1][:keep], *filter(None, (read_manifest(state_dir, each) for each in launches))]
    names = {Path(each.folder).name for each in staying}
    for entry in (entry for launch in launches for entry in folders.entries_of(state_dir, launch)):
        if entry.name not in names:
            with suppress(OSError):  # The next snapshot tries again.
                folders.remove(entry)


def abandon(folder: Path) -> None:
    """Never fails, and spares a published folder. What stays behind goes with `prune`."""
    with suppress(OSError, SnapshotError):
        if state_dir := folders.owner_of(folder):
            manifest = read_manifest(state_dir, folders.launch_of(folder))
            if not manifest or Path(manifest.folder).name != folder.name:
                folders.remove(folders.entry_of(state_dir, folder.name))


def make_room(state_dir: Path, launch: str, has_room: Callable[[], bool]) -> None:
    """What failed attempts have left goes first, then the oldest snapshots."""
    if has_room():
        return
    with suppress(OSError, SnapshotError):
        leftovers, older = _dispensable(state_dir, launch)
        for entry in (*leftovers, *older):
            if entry in leftovers or not has_room():
                folders.remove(entry)


def remove_oldest(folder: Path) -> bool:
    """Of the snapshots before the one in `folder`. False if there is none."""
    older: list[Path] = []
    with suppress(OSError, SnapshotError):  # Other writers may be removing the same one.
        if state_dir := folders.owner_of(folder):
            older = _dispensable(state_dir, folders.launch_of(folder))[1]
        for entry in older[:1]:
            folders.remove(entry)
    return bool(older)


def _dispensable(state_dir: Path, launch: str) -> tuple[list[Path], list[Path]]:
    """The training's unpublished folders, and its snapshots that no run goes on from, the oldest first."""
    launches, needed = [launch], set[str]()
    with suppress(FileNotFoundError):
        own = LaunchDir(state_dir, launch).read()
        launches, needed = [launch, *own.supersedes], {own.resumed_folder}
    needed |= {Path(latest.folder).name for each in launches if (latest := read_manifest(state_dir, each))}
    found = {entry.name: entry for each in launches for entry in folders.entries_of(state_dir, each)}
    found = {name: entry for name, entry in found.items() if name not in needed}
    older = [found.pop(name) for each in kept(state_dir) if (name := Path(each.folder).name) in found]
    return list(found.values()), older
