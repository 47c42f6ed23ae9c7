"""What workers need until the job has finished, and no longer. The launcher then deletes it.

setup/leftovers/NAME         any file
setup/leftovers/DIGEST.path  the path of a link, or of a folder for deleted files, outside the state directory
files/RANK                   the deleted files that are kept in the state directory
"""

import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path

from torchpass_hpc.wire import withdrawn

TRASH_PREFIX = ".torchpass-trash-"


def folder(setup: str | Path) -> Path:
    return Path(setup, "leftovers")


def trash(setup: str | Path) -> Path:
    return Path(setup).parent / "files"


def note(setup: str | Path, path: str | Path) -> None:
    folder(setup).mkdir(0o700, exist_ok=True)
    name = hashlib.blake2b(os.fsencode(path), digest_size=8).hexdigest()
    (folder(setup) / f"{name}.path").write_bytes(os.fsencode(path))


def noted(setup: str | Path) -> list[Path]:
    found = []
    with suppress(OSError):
        for each in folder(setup).glob("*.path"):
            found.append(Path(os.fsdecode(each.read_bytes())))
    return found


def delete(setup: str | Path) -> None:
    for listed in withdrawn.read(Path(setup)):
        withdrawn.drop(*listed)
    for path in noted(setup):
        with suppress(OSError):
            if path.is_symlink():
                path.unlink()
            elif path.name.startswith(TRASH_PREFIX):
                shutil.rmtree(path)
    for each in (folder(setup), trash(setup)):
        shutil.rmtree(each, ignore_errors=True)
