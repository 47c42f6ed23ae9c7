"""A quick share of `make simulate`, and proof that the simulation finds what it looks for."""

import pytest

from simulation import campaign
from simulation.model.weights import Weights
from simulation.schedules import WITH_BUDGET, WITH_FABRIC, WITH_NCCL, WITH_REPLICAS
from torchpass_hpc.worker.rounds import SnapshotRounds
from torchpass_launcher.coordinator import budget, election, membership, recovery
from torchpass_launcher.coordinator.inventory import Inventory
from torchpass_launcher.coordinator.job import Job, Phase
from torchpass_launcher.coordinator.node import Node

SEEDS = range(1500)
BUDGET_SEEDS = range(WITH_BUDGET, WITH_BUDGET + 800)
REPLICA_SEEDS = range(WITH_REPLICAS, WITH_REPLICAS + 800)
NCCL_SEEDS = range(WITH_NCCL, WITH_NCCL + 500)
ONCE_FAILED = (
    2019,
    2603,
    -3266,
    3338,
    3740,
    4277,
    4877,
    5257,
    11535,
    11715,
    19359,
    21519,
    28992,
    33003,
    72905,
    9000827,
)


def test_invariants_hold_on_every_rung():
    summary = campaign.run([*SEEDS, *ONCE_FAILED])

    assert not summary.failures, "\n".join(campaign.replay(seeds[0]) for seeds in summary.failures.values())
    assert set(summary.rungs) == {"live_swap", "warm_restart", "cold_restart", "requeue"}
    assert {"exit 0", "exit 1", "exit 75"} <= set(summary.endings)


def test_invariants_hold_with_spares_from_the_queue():
    summary = campaign.run([*range(-400, 0), -3095])

    assert not summary.failures, "\n".join(campaign.replay(seeds[0]) for seeds in summary.failures.values())
    assert set(summary.rungs) == {"live_swap", "warm_restart", "cold_restart", "requeue"}


def test_invariants_hold_where_ranks_agree_on_each_snapshot():
    summary = campaign.run(BUDGET_SEEDS)

    assert not summary.failures, "\n".join(campaign.replay(seeds[0]) for seeds in summary.failures.values())
    assert set(summary.rungs) == {"live_swap", "warm_restart", "cold_restart", "requeue"}


def test_invariants_hold_where_survivors_donate_their_weights():
    summary = campaign.run(REPLICA_SEEDS)

    assert not summary.failures, "\n".join(campaign.replay(seeds[0]) for seeds in summary.failures.values())
    assert summary.donations > 50 and summary.faults["kill_in_optimizer"] and summary.faults["kill_donor"]


def test_invariants_hold_where_workers_carry_the_state():
    summary = campaign.run(range(WITH_FABRIC, WITH_FABRIC + 400))

    assert not summary.failures, "\n".join(campaign.replay(seeds[0]) for seeds in summary.failures.values())
    assert summary.fabric_uses > 20 and summary.faults["kill_sender"]


def test_invariants_hold_where_an_abort_gives_garbage():
    summary = campaign.run(NCCL_SEEDS)

    assert not summary.failures, "\n".join(campaign.replay(seeds[0]) for seeds in summary.failures.values())
    assert summary.rungs["live_swap"] > 100 and summary.donations


def test_an_abort_before_all_ranks_are_fenced_is_caught(monkeypatch):
    monkeypatch.setattr(recovery, "_may_abort", lambda *_: True)

    assert any("given garbage" in each for seed in NCCL_SEEDS for each in campaign.run([seed]).failures)


def test_a_seed_always_plays_the_same():
    assert [campaign.replay(seed) for seed in range(20)] == [campaign.replay(seed) for seed in range(20)]


def oldest_boundary(inventory):
    complete = [mark for boundary, mark in inventory._marks.items() if not inventory.lacking(boundary)]
    return min(complete, key=lambda mark: mark.boundary, default=None)


def is_free_although_flagged(node):
    return not (node.slot or node.is_gone or node.is_quarantined or node.is_being_released)


def win_at_once(vote_count, node):
    return tuple(name for name, choice in vote_count.votes.items() if choice == node)


PLANTED = {
    "no wait for the fence": (Job, "open_claims", property(lambda job: 0), "not fenced out"),
    "the oldest boundary": (Inventory, "latest", oldest_boundary, "more than one step behind"),
    "a lease that outlasts the timeout": (membership, "LEASE", 3.0, "runs on both"),
    "a draining spare": (Node, "is_free", property(is_free_although_flagged), "is draining"),
    "an election without a count": (election, "decide", win_at_once, "a job that had a spare"),
    "a lost answer": (Job, "answer", lambda *arguments: None, "unanswered"),
    "a snapshot in doubt": (Job, "doubt", lambda *arguments: "", "is in doubt"),
    "a restart for any script": (Job, "is_cold_restart_allowed", True, "starts over unasked"),
    "a slot left empty": (recovery.Recovery, "_fill_slots", lambda self: True, "a slot is empty"),
    "a step back to the first phase": (
        Job,
        "lose_slot",
        lambda job, *_: job.enter(Phase.FORMING),
        "to FORMING",
    ),
}


@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_caught(bug, monkeypatch):
    owner, name, replacement, symptom = PLANTED[bug]
    monkeypatch.setattr(owner, name, replacement)

    assert any(symptom in failure for seed in SEEDS for failure in campaign.run([seed]).failures)


def evict_all(rounds):
    rounds._evict([each for each in rounds._held if each != rounds._at])


PLANTED_IN_ROUNDS = {
    "the job's only snapshot is overwritten": (SnapshotRounds, "make_room", evict_all, "that had a spare"),
    "none is ever overwritten": (SnapshotRounds, "make_room", lambda _: None, "too many snapshots"),
    "one node speaks for all": (budget, "_collect", lambda job, node, reply, _: [reply], "snapshot is lost"),
}


@pytest.mark.parametrize("bug", PLANTED_IN_ROUNDS)
def test_a_planted_bug_in_the_rounds_is_caught(bug, monkeypatch):
    owner, name, replacement, symptom = PLANTED_IN_ROUNDS[bug]
    monkeypatch.setattr(owner, name, replacement)

    assert any(symptom in failure for seed in BUDGET_SEEDS for failure in campaign.run([seed]).failures)


def tear_unseen(weights):
    weights.bits = "torn"


def name_by_step(weights, step, name=Weights.name):
    return name(weights, step) and f"weights#{step}"


PLANTED_IN_REPLICAS = {
    "a donor is inside its optimizer": ("begin_optimizer", tear_unseen, "not its own"),
    "a key does not follow the bits": ("name", name_by_step, "not its own"),
}


@pytest.mark.parametrize("bug", PLANTED_IN_REPLICAS)
def test_a_planted_bug_in_a_donor_is_caught(bug, monkeypatch):
    name, replacement, symptom = PLANTED_IN_REPLICAS[bug]
    monkeypatch.setattr(Weights, name, replacement)

    assert any(symptom in failure for seed in REPLICA_SEEDS for failure in campaign.run([seed]).failures)
