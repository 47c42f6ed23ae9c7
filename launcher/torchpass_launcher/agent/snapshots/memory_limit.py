"""How much memory the job may use on this node."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

_MIB = 2**20
_CGROUPS = Path("/sys/fs/cgroup")


def memory_limit(env: Mapping[str, str]) -> int:
    return min(psutil.virtual_memory().total, *_cgroup_limits(), *_slurm_limits(env), 2**62)


def _slurm_limits(env: Mapping[str, str]) -> Iterator[int]:
    """Slurm's 0 means all of it."""
    with suppress(KeyError, ValueError):
        yield int(env["SLURM_MEM_PER_NODE"]) * _MIB or 2**62
    with suppress(KeyError, ValueError):
        yield int(env["SLURM_MEM_PER_CPU"]) * int(env["SLURM_CPUS_ON_NODE"]) * _MIB or 2**62


def _cgroup_limits() -> Iterator[int]:
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            is_unified = not controllers
            if is_unified or "memory" in controllers.split(","):
                group = Path(path.lstrip("/"))
                for level in (group, *group.parents):
                    name = level / "memory.max" if is_unified else "memory" / level / "memory.limit_in_bytes"
                    with suppress(OSError, ValueError):
                        yield int((_CGROUPS / name).read_text())


def filesystem_of(path: Path) -> str:
    """A later mount covers an earlier one at the same place."""
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    real = path.resolve()
    return next((kinds[each] for each in (real, *real.parents) if each in kinds), "an unknown filesystem")
