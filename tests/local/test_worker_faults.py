"""A worker fails with no warning, and the job ends with the bits of a fault-free torchrun run."""

import pytest

from support.local_job import site_settings


def strike(train, faults, features="range", script="own_loop.py", env=None, **options):
    return train(features, script=script, env={"TEST_FAULTS": faults} | (env or {}), **options)


def recovered(job, strikes, rungs):
    assert job.wait() == 0
    assert job.results.strikes() == strikes
    recoveries = job.events("recovery_finished")
    assert [event["rung"] for event in recoveries] == rungs
    assert all(event["steps_redone"] <= 1 for event in recoveries)
    return recoveries


@pytest.mark.parametrize(
    ("features", "faults"),
    [
        pytest.param(
            "augment mutate log_reduce",
            "1:0:forward:SIGKILL 0:3:backward:SIGSEGV 1:7:optimizer:SIGKILL 0:8:forward:SIGKILL "
            "1:18:log_reduce:SIGKILL 0:23:optimizer:SIGKILL",
            marks=pytest.mark.long,
        ),
        (
            "sampler workers persistent augment functions scaler",
            "0:0:optimizer:SIGKILL 1:4:before_optimizer:device 0:10:forward:network 1:15:optimizer:SIGKILL",
        ),
        pytest.param(
            "sampler stateful workers micro_batches",
            "1:4:backward:SIGKILL 0:14:optimizer:SIGKILL",
            marks=pytest.mark.long,
        ),
        pytest.param(
            "iterable augment find_unused_parameters",
            "1:1:optimizer:SIGKILL 0:12:backward:SIGKILL",
            marks=pytest.mark.long,
        ),
    ],
)
def test_only_the_failed_rank_gets_a_new_process(train, reference, features, faults):
    job = strike(train, faults, features, "train.py")
    count = len(faults.split())
    recoveries = recovered(job, count, ["live_swap"] * count)
    assert [event["ranks"] for event in recoveries] == [[int(fault[0])] for fault in faults.split()]
    assert not any(event["to"] for event in recoveries)
    assert job.results.takeovers()[2] == []
    turns_a_step = 3 if "micro_batches" in features else 1
    job.results.assert_identical_but_for_repeats(reference(features), count * turns_a_step)
    assert "Traceback" not in job.stderr


@pytest.mark.long
def test_a_rank_that_keeps_dying_moves_to_a_spare_with_its_neighbour(train, reference):
    job = strike(train, "2:5:optimizer:SIGSEGV:3", nodes=2, nproc=2)
    recoveries = recovered(job, 3, ["live_swap"] * 3)
    assert [(event["ranks"], event["to"]) for event in recoveries] == [([2], []), ([2], []), ([2, 3], ["n3"])]
    assert [event["node"] for event in job.events("node_set_aside")] == ["n2"]
    job.results.assert_identical_but_for_repeats(reference("range", "own_loop.py", 4), 3)


def test_a_death_that_follows_the_rank_to_a_spare_is_the_programs_fault(train):
    job = strike(train, "1:5:forward:SIGSEGV:99", nodes=2, spares=2)
    assert job.wait() == 75
    assert job.results.strikes() == 4
    assert [event["step"] for event in job.events("snapshot_stored")] == [5]
    assert "rank 1 on n3 has failed: it was killed by SIGSEGV" in job.events("job_ended")[0]["reason"]
    assert "the program is at fault" in job.stderr


@pytest.mark.long
def test_frozen_and_stalled_ranks_are_named_and_replaced(train, reference, tmp_path):
    env = site_settings(tmp_path, recovery={"hang_timeout": 6})
    job = strike(train, "1:3:forward:stall 0:9:optimizer:SIGSTOP", env=env)
    recoveries = recovered(job, 2, ["live_swap"] * 2)
    assert [event["ranks"] for event in recoveries] == [[1], [0]]
    assert [event["rank"] for event in job.events("worker_fault")] == [1, 0]
    for rank, node in enumerate(("n1", "n2", "n3")):
        log = (job.state_dir / f"{node}.log").read_text()
        assert log.count(f"stacks of rank {rank}") == 2
        assert ("in _fail" in log) == (rank < 2)
    job.results.assert_identical_but_for_repeats(reference("range", "own_loop.py"), 2)


@pytest.mark.long
def test_with_no_hang_timeout_the_collectives_own_decides_and_a_stopped_rank_does_not_wait_for_it(
    train, reference
):
    job = strike(train, "2:3:forward:stall 1:12:forward:SIGSTOP", "", "train.py", {"TEST_TIMEOUT": "25"})
    recoveries = recovered(job, 2, ["live_swap"] * 2)
    assert [event["ranks"] for event in recoveries] == [[2], [1]]
    assert "it has been stopped" in recoveries[1]["cause"]
    job.results.assert_identical_but_for_repeats(reference(), 2)


@pytest.mark.long
def test_a_rank_that_keeps_its_peers_waiting_past_the_heartbeat_timeout_is_not_hung(
    train, reference, tmp_path
):
    job = strike(train, "1:3:forward:dawdle", env=site_settings(tmp_path, heartbeat={"timeout": 5}))
    recovered(job, 1, [])
    job.results.assert_identical_to(reference("range", "own_loop.py"))


@pytest.mark.long
def test_a_slow_rank_is_not_replaced_along_with_a_stopped_one(train, reference, tmp_path):
    env = site_settings(tmp_path, heartbeat={"timeout": 5})
    job = strike(train, "1:3:forward:dawdle 0:3:forward:SIGSTOP", env=env)
    assert [event["ranks"] for event in recovered(job, 2, ["live_swap"])] == [[0]]
    job.results.assert_identical_but_for_repeats(reference("range", "own_loop.py"), 1)


@pytest.mark.long
def test_failures_outside_the_step_are_warm_restarts(train, reference):
    features = "augment validate keep_gradients"
    job = strike(
        train, "1:4:between:SIGKILL 0:1:epoch_end:SIGKILL 2:2:epoch_end:SIGKILL", features, "train.py"
    )
    recoveries = recovered(job, 3, ["warm_restart"] * 3)
    assert [event["step"] for event in recoveries] == [4, 15, 23]
    job.results.assert_identical_but_for_repeats(reference(features), 3)
    assert "Traceback" not in job.stderr


@pytest.mark.long
def test_a_failure_in_the_scripts_own_loop_is_a_warm_restart(train, reference):
    job = strike(train, "1:6:optimizer:SIGKILL", features="unseeded")
    (recovery,) = recovered(job, 1, ["warm_restart"])
    assert "own loop cannot go back" in recovery["reason"]
    draws = [(note["step"], note["draw"]) for note in job.results.notes(1, "unseeded")]
    # The set-up and step 6 have run twice, and each has drawn its own number again.
    assert (len(draws), len(set(draws)), len({draw for _, draw in draws})) == (19, 17, 17)
    job.results.assert_identical_but_for_repeats(reference("", "own_loop.py"), 1)


def test_the_scripts_own_exception_uses_no_spare_and_follows_max_restarts(train):
    job = strike(train, "1:4:forward:bug:2", options=["--max-restarts", 1])
    assert job.wait() == 1
    assert job.results.strikes() == 2
    assert job.stderr.count("Traceback (most recent call last)") == 2
    assert job.stderr.count("ZeroDivisionError: the script's own mistake") == 2
    assert "the script failed: rank 1 exited with status 1 on n2" in job.stderr
    assert [event["restarts"] for event in job.events("restart")] == [1]
    assert not job.events("recovery_finished") + job.events("worker_fault")


@pytest.mark.long
def test_a_replacement_that_cannot_be_forked_is_as_exact_and_the_log_says_why(train, reference):
    job = strike(train, "1:3:forward:SIGKILL", env={"TORCHPASS_COLD_START": "1"})
    recovered(job, 1, ["live_swap"])
    assert (job.state_dir / "n2.log").read_text().count("than a fork: TORCHPASS_COLD_START is set") == 2
    job.results.assert_identical_but_for_repeats(reference("range", "own_loop.py"), 1)
