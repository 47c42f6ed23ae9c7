"""`--snapshot-every auto`: snapshots come as often as their cost allows, and a failure replays the rest."""

import pytest

from support.local_job import site_settings

AUTO = ["--snapshot-every", "auto"]


@pytest.fixture
def paced(train, tmp_path):
    def start(features, overhead, faults="", is_slow=False, **options):
        if is_slow:
            (tmp_path / "slow").touch()
        env = site_settings(tmp_path, snapshots={"overhead": overhead}) | {"TEST_FAULTS": faults}
        return train(features, script="paced.py", nodes=2, options=AUTO, env=env, **options)

    return start


def assert_exact(job, expected, most_repeats):
    job.results.assert_identical_but_for_repeats(expected, most_repeats)
    for name in ("log0.txt", "log1.txt"):
        assert (job.directory / name).read_text() == (expected.directory / name).read_text()


def test_a_failure_replays_from_the_snapshot_that_the_ranks_have_last_agreed_on(paced, reference):
    job = paced("fsdp2", "50%", "1:190:forward:SIGKILL", is_slow=True)
    (told, *_) = job.wait_for(lambda: job.events("snapshot_interval"), "an agreed snapshot")
    (job.directory / "slow").unlink()
    assert job.wait() == 0
    assert told["steps"] >= 1 and "a failure redoes up to" in told["reason"]
    (recovery,) = job.events("recovery_finished")
    assert recovery["rung"] == "live_swap" and 1 < recovery["step"] == 190 - recovery["steps_redone"]
    assert_exact(job, reference("fsdp2", "paced.py", 2), 190)


@pytest.mark.long
def test_with_no_time_to_spare_failures_replay_from_the_start_and_the_program_is_not_blamed(paced, reference):
    faults = " ".join(f"1:{step}:optimizer:SIGKILL" for step in (40, 80, 120, 160))
    job = paced("fsdp2", "0.0001%", faults)
    assert job.wait() == 0
    recoveries = job.events("recovery_finished")
    assert [(event["rung"], event["step"]) for event in recoveries] == [("live_swap", 1)] * 4
    assert not job.events("node_set_aside")
    assert_exact(job, reference("fsdp2", "paced.py", 2), 404)


@pytest.mark.long
def test_a_move_redoes_nothing_and_a_later_failure_goes_back_to_it(paced, reference):
    job = paced("fsdp2", "0.0001%", "0:150:forward:SIGKILL", holds=[60])
    assert job.migrate("n2").returncode == 0
    assert job.wait() == 0
    (move,), (recovery,) = job.events("move_finished"), job.events("recovery_finished")
    assert (move["rung"], move["step"], move["steps_redone"]) == ("live_swap", 61, 0)
    assert (recovery["rung"], recovery["step"]) == ("live_swap", 61)
    assert_exact(job, reference("fsdp2", "paced.py", 2), 90)
