"""Which protection a node gives up for want of memory, and how it reads its limits."""

import mmap
import os

import pytest

from torchpass_hpc.wire import shared_memory
from torchpass_launcher.agent import memory_use
from torchpass_launcher.agent.workers.memory_watch import Level, Reading, level_for

GIB = 2**30
NEEDS = dict(zip(Level, (9 * GIB, 5 * GIB, GIB, 0), strict=True))


@pytest.mark.parametrize(
    ("free", "to_come", "level"),
    [(10, 0, Level.NOTHING), (10, 1, Level.COPIES), (10, 5, Level.SNAPSHOTS), (1, 0, Level.RECORDS)],
)
def test_the_peak_of_a_step_decides(free, to_come, level):
    assert level_for(NEEDS, Reading(32 * GIB, GIB, free * GIB, 0, to_come * GIB)) is level


def test_what_snapshots_have_taken_already_counts_once():
    assert level_for(NEEDS, Reading(32 * GIB, GIB, GIB, 9 * GIB, 0)) is Level.NOTHING


def test_nothing_is_given_up_in_vain():
    trifles = dict(zip(Level, (3 << 20, 2 << 20, 1 << 20, 0), strict=True))
    assert level_for(trifles, Reading(32 * GIB, GIB, 0, 0, 0)) is Level.NOTHING
    assert level_for(NEEDS, Reading(32 * GIB, GIB, -GIB, 0, 0)) is Level.SNAPSHOTS


@pytest.mark.parametrize("prefix", ["", "total_"], ids=["cgroup v2", "cgroup v1"])
def test_cached_files_do_not_count_against_a_cgroup(tmp_path, prefix):
    figures = {"active_anon": 300, "inactive_anon": 200, "unevictable": 10, "active_file": 400, "shmem": 100}
    (tmp_path / "memory.stat").write_text(
        "".join(f"{prefix}{name} {size}\n" for name, size in figures.items())
    )
    assert memory_use.CgroupLimit(1000, tmp_path / "memory.stat", prefix).free(100, 0) == 490


def test_a_buffer_counts_once_however_often_it_is_open():
    before, descriptor = memory_use.shared_by([os.getpid()]), shared_memory.create()
    with shared_memory.touch(descriptor, 256 * mmap.PAGESIZE):
        assert memory_use.shared_by([os.getpid()]) - before == 256 * mmap.PAGESIZE
    os.close(descriptor)


def test_a_file_that_was_mapped_is_no_part_of_a_steps_peak(monkeypatch):
    figures = {"VmHWM": 100, "VmRSS": 100, "RssAnon": 90}
    monkeypatch.setattr(memory_use, "_figures", lambda _: figures)
    peak = memory_use.StepPeak(0)
    figures.update(VmHWM=5000, VmRSS=5000)
    assert peak.still_to_come() == 0
    figures.update(VmHWM=5010, VmRSS=100)
    assert peak.still_to_come() == 10 * 1024
    figures.update(VmHWM=7000)
    assert peak.still_to_come() == 2000 * 1024


def test_an_old_kernels_forked_pages_count_once(monkeypatch):
    monkeypatch.setattr(memory_use, "_figures", lambda _: {"Anonymous": GIB, "Pss": 0})
    assert memory_use.SlurmLimit(GIB).free(0, 2 * GIB) == GIB
