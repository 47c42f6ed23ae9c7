"""What must not grow with a job. The counts are those of benchmarks/scale, at sizes that take no time."""

import asyncio

import pytest

from benchmarks.scale.coordinator import UNHURRIED, faults
from benchmarks.scale.rig import Rig

SMALL, LARGE = 16, 128
LONGER_NUMBERS = 1.25


async def live(rig):
    costs = await faults(rig)
    assert [each["rung"] for each in rig.events("recovery_finished")] == ["live_swap"] * 3
    counts = [len(rig.events(each)) for each in ("move_finished", "node_released", "snapshot_stored")]
    assert counts == [2, 2, 1] and len(rig.events("coordinator_changed")) == 2
    return costs, rig.slurm.commands


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return [
        asyncio.run(live(Rig(size, tmp_path_factory.mktemp("scale"), UNHURRIED))) for size in (SMALL, LARGE)
    ]


def test_messages_and_bytes_grow_no_faster_than_the_nodes(jobs):
    (small, _), (large, _) = jobs
    for event in small:
        few, many = small[event].traffic, large[event].traffic
        assert LARGE < many.messages <= few.messages * LARGE / SMALL * LONGER_NUMBERS, event
        assert many.bytes <= few.bytes * LARGE / SMALL * LONGER_NUMBERS, event


def test_slurm_sees_the_same_requests_at_any_size(jobs):
    (_, small), (_, large) = jobs
    assert small == large and set(small) == {"sinfo", "squeue", "scontrol"}
