"""The limits on the job's memory on this node, and how near it is to them."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_MIB = 2**20
_CGROUPS = Path("/sys/fs/cgroup")
_UNRECLAIMABLE = ("active_anon", "inactive_anon", "unevictable")
"""Shared memory is on the first two lists. The kernel drops cached files before it kills anything."""
_LEAST_MARGIN = 256 * _MIB
_FIGURE = re.compile(r"^(\w+):?\s+(\d+)", re.MULTILINE)


@dataclass(frozen=True)
class Limit:
    """The machine's own memory."""

    size: int

    @property
    def margin(self) -> int:
        """What the job can grow into while snapshots are being freed."""
        return min(max(self.size // 32, _LEAST_MARGIN), self.size // 8)

    def free(self, ours: int, enough: int) -> int:
        """`ours` is the memory of snapshots and records. Above `enough`, the answer may be too low."""
        return psutil.virtual_memory().available


@dataclass(frozen=True)
class CgroupLimit(Limit):
    statistics: Path
    prefix: str

    def free(self, ours: int, enough: int) -> int:
        figures = _figures(self.statistics)
        return self.size - sum(figures.get(self.prefix + name, 0) for name in _UNRECLAIMABLE)


class SlurmLimit(Limit):
    """One that no cgroup enforces. Slurm may still add up the job's processes, and end it."""

    def free(self, ours: int, enough: int) -> int:
        machine = psutil.virtual_memory()
        if (least := self.size - (machine.total - machine.available)) >= enough:
            return least
        private = shared = 0
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            figures = _figures(Path(f"/proc/{process.pid}/smaps_rollup"))
            # Before Linux 5.3, `Anonymous` counts in full what a loader's workers share with their parent.
            private += figures.get("Pss_Anon", min(figures.get("Anonymous", 0), figures.get("Pss", 0)))
            shared += figures.get("Pss_Shmem", 0)
        return self.size - private * 1024 - max(shared * 1024, ours)


def limits(env: Mapping[str, str]) -> list[Limit]:
    machine = Limit(psutil.virtual_memory().total)
    found = [machine, *(each for each in _cgroup_limits() if each.size < machine.size)]
    least = least_of(found)
    return found + [SlurmLimit(size) for size in sorted(_slurm_limits(env))[:1] if 0 < size < least]


def least_of(found: Iterable[Limit]) -> int:
    return min(each.size for each in found)


def kills() -> int:
    """How many processes of this one's cgroup the kernel has killed for want of memory."""
    files = (group / ("memory.oom_control" if is_v1 else "memory.events") for _, group, is_v1 in cgroups())
    return sum(_figures(each).get("oom_kill", 0) for each in files)


def cgroups() -> Iterator[tuple[Path, Path, bool]]:
    """Those of this process that may limit memory: the root, the group, and whether it is of version 1."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if (is_v1 := "memory" in controllers.split(",")) or not controllers:
                root = _CGROUPS / "memory" if is_v1 else _CGROUPS
                yield root, root / path.lstrip("/"), is_v1


def shared_by(pids: Collection[int]) -> int:
    """The pages of all snapshots and records that those processes hold."""
    blocks = {}
    for pid in pids:
        with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
            for entry in entries:
                with suppress(OSError):
                    if os.readlink(entry).startswith("/memfd:torchpass"):
                        found = os.stat(entry)
                        blocks[found.st_ino] = found.st_blocks * 512
    return sum(blocks.values())


class StepPeak:
    """One worker's, from the kernel's high-water mark, which sees what falls between two looks."""

    def __init__(self, pid: int) -> None:
        self._status = Path(f"/proc/{pid}/status")
        self._mark = self._private = self._mapped = 0
        self.pass_over()

    def pass_over(self) -> None:
        """A peak that has come so far is the set-up's or a recovery's, and no step will repeat it."""
        self._mark, self._mapped = _figures(self._status).get("VmHWM", 0), 0

    def still_to_come(self) -> int:
        """How much more than now the worker takes at its peak."""
        figures = _figures(self._status)
        private, mark = figures.get("RssAnon", 0), figures.get("VmHWM", 0)
        # The mark also counts the pages of files and shared memory, which may have been unmapped since.
        self._mapped = max(self._mapped, figures.get("VmRSS", 0) - private)
        if mark > self._mark:
            self._mark, self._private = mark, max(self._private, mark - self._mapped)
        self._private = max(self._private, private)
        return (self._private - private) * 1024 if private else 0


def _figures(path: Path) -> dict[str, int]:
    """Empty for a process that has ended."""
    try:
        return {name: int(value) for name, value in _FIGURE.findall(path.read_text(errors="replace"))}
    except OSError:
        return {}


def _slurm_limits(env: Mapping[str, str]) -> Iterator[int]:
    """Slurm's 0 means all of it."""
    with suppress(KeyError, ValueError):
        yield int(env["SLURM_MEM_PER_NODE"]) * _MIB or 2**62
    with suppress(KeyError, ValueError):
        yield int(env["SLURM_MEM_PER_CPU"]) * int(env["SLURM_CPUS_ON_NODE"]) * _MIB or 2**62


def _cgroup_limits() -> Iterator[Limit]:
    for root, group, is_v1 in cgroups():
        name, prefix = ("memory.limit_in_bytes", "total_") if is_v1 else ("memory.max", "")
        for level in (each for each in (group, *group.parents) if each.is_relative_to(root)):
            with suppress(OSError, ValueError):
                yield CgroupLimit(int((level / name).read_text()), level / "memory.stat", prefix)
