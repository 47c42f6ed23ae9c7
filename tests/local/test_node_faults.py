"""An agent dies or freezes, and the job ends with the bits of a fault-free torchrun run."""

import psutil
import pytest

from support.agents import agents, coordinator, has_ended, kill_agents, lose_while_held
from support.local_job import site_settings


def recoveries(job):
    return [(event["rung"], event["ranks"], event["to"]) for event in job.events("recovery_finished")]


def test_a_killed_agent_leaves_no_orphan_and_its_rank_moves_to_a_spare(train, reference):
    features = "sampler workers persistent augment functions"
    job = train(features, holds=[4])
    job.wait_until_held()
    ((_, pid),) = job.results.processes(1)
    worker = psutil.Process(pid)
    loader_workers = worker.children()

    orphans = lose_while_held(job, "n2")

    assert len(loader_workers) == 2 and {worker, *loader_workers} < set(orphans)
    assert job.wait() == 0
    assert [(event["node"], event["ranks"]) for event in job.events("node_lost")] == [("n2", [1])]
    assert recoveries(job) == [("live_swap", [1], ["n4"])]
    assert job.results.takeovers()[0] == job.results.takeovers()[2] == []
    job.results.assert_identical_but_for_repeats(reference(features), 1)


@pytest.mark.long
def test_a_silent_nodes_replacement_starts_early_and_stops_if_the_node_is_heard_again(
    train, reference, tmp_path
):
    job = train(holds=[4, 12], env=site_settings(tmp_path, heartbeat={"timeout": 8}))

    def silence_n2(times):
        job.wait_until_held()
        agents(job)["n2"].suspend()
        job.let_go()
        log = job.state_dir / "n4.log"
        job.wait_for(lambda: log.exists() and log.read_text().count("started rank 1") == times, "the spare")

    silence_n2(1)
    agents(job)["n2"].resume()
    job.wait_for(lambda: job.events("suspicion_dropped"), "the spare to be stopped")
    silence_n2(2)
    assert job.events("node_lost") == []
    job.wait_for(lambda: recoveries(job), "the recovery")
    agents(job)["n2"].resume()

    assert job.wait() == 0
    assert recoveries(job) == [("live_swap", [1], ["n4"])]
    assert (job.state_dir / "n4.log").read_text().count("started rank 1") == 2
    job.results.assert_identical_but_for_repeats(reference(), 1)


@pytest.mark.long
def test_the_coordinators_agent_is_killed_and_then_its_successors(train, reference):
    job = train(holds=[4, 12], spares=2)
    killed = []
    for _ in range(2):
        job.wait_until_held()
        killed.append(coordinator(job))
        kill_agents(job, killed[-1])
        job.wait_for(lambda: len(job.events("node_lost")) == len(killed), "the loss to be noticed")
        job.let_go()

    assert job.wait() == 0
    assert [event["node"] for event in job.events("node_lost")] == killed
    assert len(job.events("coordinator_changed")) == 2
    assert {event["rung"] for event in job.events("recovery_finished")} == {"live_swap"}
    assert [event["status"] for event in job.events("job_ended")] == [0]
    job.results.assert_identical_but_for_repeats(reference(), 2)


@pytest.mark.long
def test_a_frozen_coordinator_that_wakes_up_neither_takes_over_nor_trains(train, reference):
    job = train(holds=[4, 12])
    job.wait_until_held()
    sleeper = agents(job)["n1"]
    ((_, pid),) = job.results.processes(0)
    old_worker = psutil.Process(pid)
    sleeper.suspend()
    job.let_go()
    job.wait_until_held()
    job.wait_for(lambda: recoveries(job), "the record of the recovery")
    successor, record = coordinator(job), job.events()
    assert successor != "n1" and not has_ended(old_worker)

    sleeper.resume()

    job.wait_for(lambda: has_ended(old_worker), "the woken agent to end its worker")
    assert not has_ended(sleeper)
    job.let_go()
    assert job.wait() == 0
    assert coordinator(job) == successor
    assert [event["event"] for event in job.events()[len(record) :]] == ["job_ended"]
    assert recoveries(job) == [("live_swap", [0], ["n4"])]
    assert "thawed" not in (job.state_dir / "n1.log").read_text()
    assert max(note["step"] for note in job.results.notes(0, "step") if note["who"]["pid"] == pid) == 4
    job.results.assert_identical_but_for_repeats(reference(), 1)


@pytest.mark.long
def test_two_nodes_at_once_whose_copies_survive(train, reference):
    job = train("range", holds=[4], script="own_loop.py", nodes=4, spares=2)
    lose_while_held(job, "n1", "n3")
    assert job.wait() == 0
    assert recoveries(job) == [("live_swap", [0, 2], ["n5", "n6"])]
    job.results.assert_identical_but_for_repeats(reference("range", "own_loop.py", 4), 1)


@pytest.mark.long
def test_state_that_is_lost_with_its_copy_means_a_cold_restart_that_names_the_rank(train, reference):
    job = train(holds=[4], spares=2, options=["--max-restarts", 1])
    lose_while_held(job, "n2", "n3")
    assert job.wait() == 0
    assert recoveries(job) == [("cold_restart", [0, 1, 2], ["n4", "n5"])]
    assert "the state of rank 1 is lost together with its copy" in job.stderr
    assert job.results.takeovers() == {0: [0], 1: [0], 2: [0]}
    job.results.assert_identical_but_for_repeats(reference(), 5)


@pytest.mark.long
def test_a_lost_spare_costs_the_training_nothing(train, reference):
    job = train(holds=[4])
    lose_while_held(job, "n4")
    assert job.wait() == 0
    assert [(event["node"], event["ranks"]) for event in job.events("node_lost")] == [("n4", [])]
    assert recoveries(job) == []
    job.results.assert_identical_to(reference())
