"""In a live swap the workers carry large pieces of state over the job's backend, with TCP as the fallback."""

import pytest

from support.agents import lose_while_held
from support.replicated import assert_exact, recoveries

STATE = 3 * 2 * 4 * 1024**2
"""The weights and moments of two wide layers."""


@pytest.fixture
def carried(replicated):
    def start(features, faults="", least="1MiB", choice="always", **options):
        settings = {"transfer": {"fabric": choice, "fabric_min_size": least}}
        return replicated(features, faults, settings=settings, **options)

    return start


def way_of(event):
    return event["rung"], event["fabric"], round(event["fabric_bytes"] / STATE, 1), event["interface"]


def test_a_moved_rank_gets_its_weights_over_the_fabric_and_its_node_holds_them_afterwards(carried, reference):
    job = carried("wide", "1:10:optimizer:SIGKILL", holds=[5])
    assert " over gloo and lo at " in job.migrate("n2").stdout
    (move,) = job.events("move_finished")
    assert way_of(move) == ("live_swap", "gloo", 1.0, "lo")
    assert recoveries(job) == [("live_swap", move["step"], 11 - move["step"], 0)]
    assert job.events("recovery_finished")[0]["bytes"] == 0
    assert_exact(job, reference, "wide", 5)


@pytest.mark.long
def test_each_rank_of_a_node_carries_its_share_and_rank_local_state_can_go_too(carried, reference):
    job = carried("wide hsdp transparent", least=1, holds=[5], nproc=2)
    assert job.migrate("n1").returncode == 0 and recoveries(job) == []
    (move,) = job.events("move_finished")
    assert (move["rung"], move["interface"]) == ("live_swap", None)
    assert move["fabric_bytes"] == move["bytes"] > STATE
    assert_exact(job, reference, "wide hsdp transparent", 0)


@pytest.mark.long
def test_donated_weights_go_over_the_fabric_and_the_donors_node_can_be_lost_next(carried, reference):
    job = carried("wide held", holds=[6, 10], spares=2)
    lose_while_held(job, "n2")
    lose_while_held(job, "n1")
    assert recoveries(job) == [("live_swap", 6, 0, 1), ("live_swap", 10, 0, 1)]
    assert [*map(way_of, job.events("recovery_finished"))] == [("live_swap", "gloo", 1.0, "lo")] * 2
    assert_exact(job, reference, "wide held", 2)


@pytest.mark.long
def test_by_default_tcp_brings_the_weights_during_the_setup(carried, reference):
    job = carried("wide held", choice="auto", holds=[6])
    lose_while_held(job, "n2")
    assert recoveries(job) == [("live_swap", 6, 0, 1)]
    (recovery,) = job.events("recovery_finished")
    assert way_of(recovery) == ("live_swap", None, 0.0, "lo") and recovery["bytes"] > STATE
    assert_exact(job, reference, "wide held", 1)


@pytest.mark.long
def test_a_leaver_that_dies_as_it_sends_is_recovered_from_the_snapshot_of_the_pause(carried, reference):
    job = carried("wide", "1:2:sending:SIGKILL", holds=[5])
    job.migrate("n2")
    ((rung, _, redone, _),) = recoveries(job)
    assert (rung, redone) == ("live_swap", 0)
    assert job.results.strikes() == 1 and job.events("move_cancelled")
    assert_exact(job, reference, "wide", 0)


@pytest.mark.long
def test_a_receiver_that_dies_leaves_the_job_training_where_it_was(carried, reference):
    job = carried("wide", "1:2:receiving:SIGKILL", holds=[5])
    assert job.migrate("n2").returncode == 1 and recoveries(job) == []
    assert job.results.strikes() == 1 and job.events("move_cancelled") and not job.events("move_finished")
    assert_exact(job, reference, "wide", 0)


@pytest.mark.long
def test_the_only_donor_dies_as_it_sends_and_the_job_restarts_from_its_donation(carried, reference):
    job = carried("wide held", "0:2:sending:SIGKILL", holds=[6])
    lose_while_held(job, "n2")
    assert recoveries(job) == [("warm_restart", 6, 0, 1)]
    assert job.results.strikes() == 1 and way_of(job.events("recovery_finished")[0])[1] is None
    assert_exact(job, reference, "wide held", 1)


@pytest.mark.long
@pytest.mark.parametrize(
    ("feature", "faults", "why"),
    [("flips", "", "checksum does not match"), ("", "1:2:sending:stall", "Timed out")],
)
def test_what_the_fabric_does_not_bring_intact_comes_over_tcp(carried, reference, feature, faults, why):
    job = carried(f"wide {feature}", faults, holds=[5])
    assert job.migrate("n2").returncode == 0 and recoveries(job) == []
    assert [*map(way_of, job.events("move_finished"))] == [("live_swap", None, 0.0, "lo")]
    (failure,) = job.events("fabric_failed")
    assert why in failure["reason"]
    assert_exact(job, reference, "wide", 0)
