"""Which boundary survivors can complete, and which replica is named when they differ."""

import pytest

from support.formed_job import job_with
from torchpass_hpc.wire import messages as m
from torchpass_launcher.agent.snapshots.cache import BlobInfo, take_inventory
from torchpass_launcher.agent.snapshots.donations import share_out
from torchpass_launcher.coordinator import donation, replica_votes
from torchpass_launcher.coordinator.inventory import Inventory
from torchpass_launcher.protocol import messages as p


def held(rank, step, key=None):
    return BlobInfo(rank, m.SnapshotId((0, step), step, step), 1, (key,) if key else ())


def choose(small, intact, full=2, job=None):
    holdings = take_inventory([*(held(rank, full) for rank in range(3)), *(held(*each) for each in small)])
    parked = {rank: m.Parked(1, (0, 0), step, intact=(0, step)) for rank, step in intact.items()}
    return donation.choose(Inventory(job or job_with(slots=3), {"n1": holdings}), parked)


AT_7 = [(rank, 7, "a") for rank in range(3)]


@pytest.mark.parametrize(
    ("small", "intact", "chosen"),
    [
        (AT_7, {0: 7, 1: 7}, ((0, 7), [0, 1])),
        ([*AT_7, (0, 8, "b")], {0: 8, 1: 7}, ((0, 7), [1])),
        ([*AT_7, (0, 8, "b"), (1, 8, "b")], {0: 8, 1: 8}, None),
        ([*AT_7[:2], (2, 7, "other")], {0: 7, 1: 7}, None),
        (AT_7, {}, None),
    ],
    ids=["all intact", "one has stepped", "all have stepped", "the dead rank differed", "none intact"],
)
def test_the_latest_boundary_that_can_be_completed_is_chosen(small, intact, chosen):
    assert choose(small, intact) == chosen


def test_nothing_is_donated_if_a_full_snapshot_is_later_or_the_boundary_is_in_doubt():
    assert choose(AT_7, {0: 7}, full=8) is None
    job = job_with(slots=3)
    job.health.taints = [(job.generation, p.Taint((0, 2), "an uncorrected error"))]
    assert choose(AT_7, {0: 7}, job=job) is None and not donation.is_trusted(job, [])


def test_a_donor_copies_its_usual_slice_and_the_least_busy_one_that_of_a_dead_rank():
    needs = dict.fromkeys((0, 2), ("w:0of3#a", "w:1of3#a", "w:2of3#a"))
    assert share_out(needs, {0: {"w:0of3"}, 2: {"w:2of3"}}) == {0: ["w:0of3#a"], 2: ["w:1of3#a", "w:2of3#a"]}


@pytest.mark.parametrize(
    ("bits", "named"), [("aab", [2]), ("ab", []), ("abc", []), ("aabb", []), ("aaa", [])]
)
def test_only_a_majority_names_a_replica(bits, named):
    merged = replica_votes.merge({"weights": {each: [rank]}} for rank, each in enumerate(bits))
    assert list(replica_votes.outvoted(merged)) == named
    assert replica_votes.do_differ(merged) == (len(set(bits)) > 1)
