"""Under DDP and HSDP a failure redoes no finished step, unless the survivors' weights are in doubt."""

import re

import pytest

from support.agents import lose_while_held
from support.replicated import assert_exact, recoveries


def verdicts(job):
    return [(event["are_taken"], event["reason"]) for event in job.events("small_snapshots")]


@pytest.mark.parametrize(
    "features",
    ["late_zero epochs", pytest.param("transparent epochs", marks=pytest.mark.long)],
)
def test_a_survivor_donates_until_it_has_stepped_and_then_the_job_replays(replicated, reference, features):
    job = replicated(features, "1:5:forward:SIGKILL 0:10:forward:SIGKILL 1:13:optimizer:SIGKILL")
    found = recoveries(job)
    assert found[:2] == [("live_swap", 5, 0, 1), ("live_swap", 10, 0, 1)]
    assert found[2:] == [("live_swap", 10, 4, 0)]
    assert_exact(job, reference, features, 4)


@pytest.mark.long
@pytest.mark.parametrize("features", ["hsdp", "hsdp transparent late_zero"])
def test_a_shard_comes_from_its_replica_on_another_node(replicated, reference, features):
    job = replicated(features, "1:5:forward:SIGKILL 2:10:forward:SIGKILL", nproc=2)
    assert recoveries(job) == [("live_swap", 5, 0, 3), ("live_swap", 10, 0, 3)]
    assert_exact(job, reference, features, 0)


@pytest.mark.long
def test_a_neighbour_donates_the_slices_that_a_killed_rank_would_have_copied(replicated, reference):
    job = replicated("", "1:5:forward:SIGKILL 0:10:forward:SIGKILL", nodes=1, nproc=2, spares=0)
    assert recoveries(job) == [("live_swap", 5, 0, 1), ("live_swap", 10, 0, 1)]
    assert_exact(job, reference, "", 0)


@pytest.mark.long
@pytest.mark.parametrize("node", ["n1", "n2"])
def test_a_lost_nodes_small_snapshot_comes_from_its_backup_peer(replicated, reference, node):
    job = replicated("held", holds=[6], nodes=3)
    lose_while_held(job, node)
    assert recoveries(job) == [("live_swap", 6, 0, 2)]
    assert_exact(job, reference, "held", 1)


@pytest.mark.long
@pytest.mark.parametrize(
    ("features", "step"), [("donor_writes", 10), ("victim_writes", 12), ("pointer", 10), ("pointer", 12)]
)
def test_a_write_on_one_rank_means_a_replay(replicated, reference, features, step):
    job = replicated(features, f"1:{step}:forward:SIGKILL")
    assert recoveries(job) == [("live_swap", 1, step - 1, 0)]
    assert_exact(job, reference, features, step - 1)


@pytest.mark.long
def test_no_replica_is_trusted_after_an_error_of_a_device(replicated, reference):
    job = replicated("", "1:5:forward:device")
    assert recoveries(job) == [("live_swap", 1, 4, 0)]
    assert_exact(job, reference, "", 4)


@pytest.mark.long
def test_a_hook_that_edits_a_reduced_gradient_on_one_rank_means_a_replay(replicated, reference):
    job = replicated("hsdp edits", "2:12:forward:SIGKILL", nproc=2)
    assert recoveries(job) == [("live_swap", 1, 11, 0)]
    assert_exact(job, reference, "hsdp edits", 11)


@pytest.mark.long
def test_what_cannot_be_saved_for_a_step_ends_small_snapshots_and_not_the_protection(replicated, reference):
    job = replicated("passing_obstacle", "1:12:forward:SIGKILL")
    assert recoveries(job) == [("live_swap", 1, 11, 0)]
    assert "`profile`" in verdicts(job)[0][1]
    assert_exact(job, reference, "", 11)


@pytest.mark.long
@pytest.mark.parametrize("last", [12, 16])
def test_small_snapshots_that_have_ended_do_not_hide_the_full_one(replicated, reference, last):
    """Steps 8 to 15 run under another call than the full snapshot's, as an evaluation may."""
    job = replicated(f"transparent two_calls last_small_at_{last}", f"1:{last + 2}:forward:SIGKILL")
    assert recoveries(job) == [("live_swap", 1, last + 1, 0)]
    assert_exact(job, reference, "transparent two_calls", last + 1)


@pytest.mark.long
def test_a_moved_rank_donates_to_one_that_has_stayed(replicated, reference):
    job = replicated("", "0:10:forward:SIGKILL", holds=[5])
    assert job.migrate("n2").returncode == 0
    assert recoveries(job) == [("live_swap", 10, 0, 1)] and len(job.events("move_finished")) == 1
    assert_exact(job, reference, "", 0)


@pytest.mark.long
@pytest.mark.parametrize("features", ["wide", "wide hsdp transparent"])
def test_a_survivor_reads_its_weights_only_if_they_have_changed(replicated, reference, features):
    nproc = 2 if "hsdp" in features else 1
    job = replicated(features, "1:5:forward:SIGKILL 1:8:optimizer:SIGKILL", nproc=nproc)
    assert recoveries(job) == [("live_swap", 5, 0, 2 * nproc - 1), ("live_swap", 5, 4, 0)]
    intact, changed = map(int, re.findall(r"rank 0 has read (\d+) bytes", job.stdout))
    layer = 4 * 1024**2 // nproc
    assert intact < layer and changed > 6 * layer
    assert_exact(job, reference, features, 4)


@pytest.mark.long
def test_the_earlier_full_snapshot_serves_if_the_donated_one_is_lost(replicated, reference):
    job = replicated("loses_donated", "1:5:forward:SIGKILL 0:8:optimizer:SIGKILL", nodes=1, nproc=2, spares=0)
    assert recoveries(job) == [("live_swap", 5, 0, 1), ("warm_restart", 1, 8, 0)]
    assert_exact(job, reference, "", 8)


@pytest.mark.long
def test_a_warm_restart_goes_on_from_the_donated_snapshot(replicated, reference):
    job = replicated("", "1:5:forward:SIGKILL", settings={"recovery": {"live_swap": False}})
    assert recoveries(job) == [("warm_restart", 5, 0, 1)]
    assert_exact(job, reference, "", 0)


@pytest.mark.long
def test_a_donated_snapshot_is_stored_and_resumed(replicated, reference, train):
    job = replicated("held", holds=[6], nodes=3, spares=0)
    lose_while_held(job, "n3")
    assert job.wait() == 75
    assert [event["step"] for event in job.events("snapshot_stored")] == [6]
    options = ["--snapshot-every", "auto", "--resume", job.state_dir]
    again = train("held", script="replicated.py", spares=0, options=options)
    assert again.wait() == 0
    assert_exact(again, reference, "held", 1)


@pytest.mark.long
def test_a_corrupted_donor_is_named_and_its_weights_go_to_nobody(replicated):
    job = replicated("corrupt", "1:12:forward:SIGKILL", nodes=4)
    assert recoveries(job) == [("live_swap", 1, 11, 0)]
    assert len(job.events("donation_refused")) == 1
    assert [(event["node"], event["signal"]) for event in job.events("health_signal")] == [
        ("n3", "replica_mismatch")
    ]


@pytest.mark.long
def test_a_full_snapshot_names_a_replica_that_differs_and_has_its_slices_on_two_nodes(replicated, reference):
    features = "fulls victim_writes held"
    job = replicated(features, holds=range(11, 39), nodes=3)
    while not job.events("health_signal"):  # A snapshot takes a round, and the round takes steps.
        job.wait_until_held()
        job.let_go()
    assert [(event["node"], event["action"]) for event in job.events("health_signal")] == [("n2", "log")]
    lose_while_held(job, "n2")
    for _ in range(28):
        job.let_go()
    ((rung, step, *_),) = recoveries(job)
    assert rung == "live_swap" and step > 10
    assert_exact(job, reference, features, 28)


@pytest.mark.long
@pytest.mark.parametrize(("overhead", "are_taken"), [("50%", True), ("0.11%", False)])
def test_their_measured_cost_decides_whether_small_snapshots_are_taken(replicated, overhead, are_taken):
    job = replicated("measured", "1:13:forward:SIGKILL", overhead)
    assert recoveries(job) == [("live_swap", 13, 0, 1) if are_taken else ("live_swap", 1, 12, 0)]
    assert verdicts(job)[0][0] == are_taken and "of a step" in verdicts(job)[0][1]
