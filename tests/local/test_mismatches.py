"""A step that runs again is compared with its first time, and replicas with each other after a live swap."""

import pytest

from support.local_job import site_settings

long = pytest.mark.long


@pytest.fixture
def planted(train):
    def start(features, faults="", holds=(), options=()):
        return train(features, holds, "planted.py", nodes=2, options=options, env={"TEST_FAULTS": faults})

    return start


def assert_stopped(job, step, *phrases):
    __tracebackhide__ = True
    assert job.wait() == 75
    reason = job.events("job_ended")[0]["reason"]
    assert all(phrase in reason for phrase in (*phrases, "--resume")), reason
    assert [event["step"] for event in job.events("snapshot_stored")] == [step]
    assert max(note["step"] for rank in range(2) for note in job.results.notes(rank, "step")) <= step + 1


@pytest.mark.parametrize(
    ("features", "what"),
    [
        ("rate", "the learning rate at the backward pass"),
        pytest.param("input", "the model's input", marks=long),
        pytest.param("draws", "torch's random state at the backward pass", marks=long),
    ],
)
def test_a_step_that_goes_otherwise_the_second_time_stops_the_job(planted, features, what):
    job = planted(features, "1:6:optimizer:SIGKILL")
    assert_stopped(job, 6, f"when step 6 ran again, {what} was not as the first time")
    assert job.results.strikes() == 1


def test_replicas_that_differ_after_a_move_stop_the_job(planted):
    job = planted("decay", holds=[5])
    assert job.migrate("n2").returncode == 0
    assert_stopped(job, 6, "before step 7, `module.4.weight` was equal on ranks", "and is no longer")
    assert [event["rung"] for event in job.events("move_finished")] == ["live_swap"]


@long
def test_local_sgd_that_begins_just_after_a_move_stops_nothing(planted):
    job = planted("local_sgd", holds=[5])
    assert job.migrate("n2").returncode == 0
    assert job.wait() == 0 and [event["rung"] for event in job.events("move_finished")] == ["live_swap"]
    assert len({job.results.notes(rank, "final")[-1]["weights"] for rank in range(2)}) == 2


@long
def test_a_step_is_compared_after_a_warm_restart_too(train, tmp_path):
    env = site_settings(tmp_path, recovery={"live_swap": False}) | {"TEST_FAULTS": "1:6:optimizer:SIGKILL"}
    job = train("rate", (), "planted.py", nodes=2, env=env)
    assert_stopped(job, 6, "when step 6 ran again, the learning rate")
    assert [event["rung"] for event in job.events("recovery_finished")] == ["warm_restart"]


@pytest.mark.parametrize(
    ("features", "what"),
    [("noisy_backward", "the gradients"), pytest.param("noisy_forward", "the loss", marks=long)],
)
def test_kernels_that_are_not_repeatable_set_off_neither_check(planted, features, what):
    job = planted(features, "1:7:optimizer:SIGKILL 0:14:optimizer:SIGKILL", options=["--snapshot-every", 4])
    assert job.wait() == 0
    recoveries = job.events("recovery_finished")
    assert [(event["rung"], event["step"]) for event in recoveries] == [("live_swap", 4), ("live_swap", 12)]
    assert any(f"when step 4 ran again, {what} came out" in each["reason"] for each in job.events("notice"))
