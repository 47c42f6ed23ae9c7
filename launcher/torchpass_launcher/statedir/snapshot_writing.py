"""Makes a new snapshot's folder and writes its parts. On a full disk, older snapshots make room."""

import errno
import shutil
from pathlib import Path

from torchpass_launcher.files import writing
from torchpass_launcher.protocol.messages import Part
from torchpass_launcher.statedir import retention
from torchpass_launcher.statedir import snapshot_folders as folders
from torchpass_launcher.statedir.stored_snapshot import WRITE_ELSEWHERE, copy_with_checksum, explaining

_MARGIN = 16 * 2**20
"""For the manifests, and for the files' last blocks."""
_MOST_TRIES = 8
"""To write one part on a full disk."""


def new_folder(
    state_dir: Path, site_directory: str | None, job_id: str, total_bytes: int, launch: str = ""
) -> Path:
    with explaining(f"cannot make a snapshot's folder in {site_directory or state_dir}", WRITE_ELSEWHERE):
        parent = folders.parent_of_folders(state_dir, site_directory)
        if shutil.disk_usage(parent).total:  # Some network filesystems report no size at all.
            retention.make_room(
                state_dir, launch, lambda: shutil.disk_usage(parent).free >= total_bytes + _MARGIN
            )
            if (free := shutil.disk_usage(parent).free) < total_bytes:
                raise OSError(f"it needs {total_bytes:,} bytes, and {free:,} are free")
        return folders.create(state_dir, parent, job_id, launch)


def write_part(folder: Path, piece: int | str, descriptor: int, size: int) -> Part:
    """A quota does not show in the free space, so older snapshots may have to go here too."""
    path, tries = folders.part_file(folder, piece), 0
    with explaining(f"cannot write {path}", WRITE_ELSEWHERE):
        while True:
            try:
                with writing(path, 0o600, is_durable=True) as file:
                    return Part(piece, size, copy_with_checksum(descriptor, file, size))
            except OSError as error:
                tries += 1
                if error.errno not in (errno.ENOSPC, errno.EDQUOT) or tries > _MOST_TRIES:
                    raise
                # Another writer may have removed the last one since the first try began.
                if not retention.remove_oldest(folder) and tries > 1:
                    raise
