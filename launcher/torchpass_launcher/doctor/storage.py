"""Where snapshots and records go: shared memory, and the state directory."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from torchpass_hpc.wire import shared_memory
from torchpass_launcher.agent.snapshots.memory_limit import filesystem_of, memory_limit
from torchpass_launcher.doctor.findings import Finding, error, ok, warning
from torchpass_launcher.wording import size

_SHM = "/dev/shm"
_LITTLE = 2**30
_LOCAL = ("tmpfs", "ramfs", "overlay", "ext2", "ext3", "ext4", "xfs", "btrfs", "zfs")


def check_memory(env: Mapping[str, str]) -> Iterator[Finding]:
    try:
        os.close(shared_memory.create())
    except OSError as failure:
        text = f"snapshots cannot be kept: memfd_create fails ({failure.strerror})"
        yield error("memory", text, "Allow that call in the container's or the sandbox's policy.")
    else:
        limit = size(memory_limit(env))
        yield ok("memory", f"shared memory works; workers and snapshots have {limit} of memory between them")
    free = shutil.disk_usage(_SHM).free if os.access(_SHM, os.W_OK) else 0
    if free < _LITTLE:
        text = f"{_SHM} has {size(free)} free. Snapshots do not use it, but data loaders and NCCL do"
        yield warning("memory", text, "Clear it, or give the container more, as with --shm-size.")


def nearest_existing(directory: Path) -> Path:
    return next(each for each in (directory, *directory.parents) if os.path.lexists(each))


def check_directory(directory: Path, setting: str, guess_sharing: bool) -> Iterator[Finding]:
    """`setting` is what chooses the directory. Nothing is left in it, and it is not made."""
    existing = nearest_existing(directory)
    fix = f"Set {setting} to a directory that you can write to and that all nodes share"
    try:
        with tempfile.TemporaryDirectory(dir=existing, prefix=".torchpass-doctor-") as scratch:
            trial = Path(scratch, "trial")
            trial.touch(0o600)
            is_private, has_links = not trial.stat().st_mode & 0o077, _can_link(trial)
        free = shutil.disk_usage(existing).free
    except OSError as failure:
        yield error("storage", f"cannot write to {directory} ({failure.strerror})", f"{fix}.")
        return
    kind = filesystem_of(existing)
    if not has_links:
        yield error(
            "storage", f"{directory} is on {kind}, which has no hard links", f"{fix}, with POSIX links."
        )
    elif not is_private:
        text = f"{directory} is on {kind}, which ignores file modes, so others could read the job's secret"
        yield error("storage", text, f"{fix}, with POSIX modes.")
    elif guess_sharing and kind in _LOCAL:
        text = f"{directory} is on {kind}, which other nodes see only if this host exports it"
        yield warning("storage", text, f"{fix}. In an allocation, the doctor tries it.")
    elif free < _LITTLE:
        text = f"{directory} has {size(free)} free, and a requeue writes the whole state"
        yield warning("storage", text, "Make room, or set snapshots.directory.")
    else:
        yield ok("storage", f"{directory} can be written to: {kind}, {size(free)} free")


def _can_link(path: Path) -> bool:
    with suppress(OSError):
        os.link(path, path.with_name("link"))
        return True
    return False
