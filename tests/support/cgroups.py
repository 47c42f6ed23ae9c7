"""A memory cgroup of the test's own, below the one that it runs in, so that every limit above still holds."""

import os
import re
import signal
import uuid
from contextlib import suppress

import pytest

from support.waiting import wait_until
from torchpass_launcher.agent import memory_use


class MemoryCgroup:
    def __init__(self):
        for _, parent, self._is_v1 in memory_use.cgroups():
            self._path = parent / f"torchpass-test-{uuid.uuid4().hex}"
            with suppress(OSError):
                self._path.mkdir()
                if (self._path / "memory.stat").exists():
                    return
                self._path.rmdir()
        pytest.skip("needs a memory cgroup that this user may divide")

    def enter(self):
        (self._path / "cgroup.procs").write_text(str(os.getpid()))

    def limit(self, mebibytes):
        size = int(mebibytes) << 20
        v1, v2 = {"limit_in_bytes": size, "swappiness": 0}, {"max": size, "swap.max": 0}
        for name, value in (v1 if self._is_v1 else v2).items():
            if (file := self._path / f"memory.{name}").exists():
                file.write_text(str(value))

    def used(self):
        """In MiB, without cached files."""
        return -memory_use.CgroupLimit(0, self._path / "memory.stat", "").free(0, 0) / 2**20

    def shared(self):
        """In MiB."""
        return int(re.search(r"^shmem (\d+)", (self._path / "memory.stat").read_text(), re.M)[1]) / 2**20

    def kills(self):
        text = (self._path / ("memory.oom_control" if self._is_v1 else "memory.events")).read_text()
        return int(re.search(r"oom_kill (\d+)", text)[1])

    def close(self):
        def is_empty():
            pids = (self._path / "cgroup.procs").read_text().split()
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            return not pids

        wait_until(is_empty, "the cgroup's processes to end")
        self._path.rmdir()
