"""Tells a node's own disks from the file systems that all nodes share."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

_LOCAL = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "ramfs", "overlay")


class Disks:
    """The state directory's disk counts as shared, whatever its kind. Asks no file server anything."""

    def __init__(self, state_folder: Path) -> None:
        self._devices: dict[str, str] = {}
        kinds = {}
        for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).splitlines():
            fields = line.split(" ")
            mount = re.sub(r"\\(\d{3})", lambda match: chr(int(match[1], 8)), fields[4])
            self._devices[mount], kinds[mount] = fields[2], fields[fields.index("-") + 1]
        shared = self._devices.get(self.mount_of(os.path.realpath(state_folder)))
        self.local = {
            each for each, kind in kinds.items() if kind in _LOCAL and self._devices[each] != shared
        }
        self.mounts = set(kinds)
        self._served = {each for each, kind in kinds.items() if kind not in _LOCAL}

    def mount_of(self, path: str) -> str:
        return next(
            (str(each) for each in (Path(path), *Path(path).parents) if str(each) in self._devices), "/"
        )

    def is_served(self, path: str) -> bool:
        """Whether its content is kept on another machine."""
        return self.mount_of(path) in self._served

    def names(self) -> list[str]:
        """Of the local ones, for a later process to know them by."""
        return sorted({" ".join((*machine(), self._devices[each])) for each in self.local})

    def other_than(self, names: Collection[str]) -> set[str]:
        """The local mounts that are certainly none of those. A restarted machine numbers its disks anew."""
        (host, boot), known = machine(), [each.split(" ") for each in names]
        if any(each[0] == host and each[1] != boot for each in known):
            return set()
        devices = {each[2] for each in known if each[1] == boot}
        return {each for each in self.local if self._devices[each] not in devices}


def machine() -> tuple[str, str]:
    boot = "unknown"
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return os.uname().nodename, boot
