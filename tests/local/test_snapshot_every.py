"""What a failure costs when snapshots are taken less often, or not at all."""

import pytest


def test_a_failure_goes_back_to_every_third_step_or_to_the_epochs_first(train, reference):
    features = "sampler workers persistent augment functions"
    faults = "1:5:forward:SIGKILL 0:14:optimizer:SIGKILL 1:17:forward:SIGKILL"
    job = train(features, spares=0, options=["--snapshot-every", 3], env={"TEST_FAULTS": faults})
    assert job.wait() == 0
    recoveries = job.events("recovery_finished")
    assert [(event["rung"], event["step"]) for event in recoveries] == [("live_swap", n) for n in (3, 12, 16)]
    assert all(event["steps_redone"] <= 3 for event in recoveries)
    assert job.results.takeovers() == {0: [12], 1: [3, 16], 2: []}
    job.results.assert_identical_but_for_repeats(reference(features), 6)


@pytest.mark.long
def test_with_no_snapshots_a_move_is_live_and_a_failure_is_a_cold_restart(train, reference):
    options = ["--snapshot-every", 0, "--max-restarts", 1]
    job = train(holds=[4], options=options, env={"TEST_FAULTS": "0:6:forward:SIGKILL"})
    assert job.migrate("n2").returncode == 0
    assert job.wait() == 0
    assert [event["rung"] for event in job.events("move_finished")] == ["live_swap"]
    (recovery,) = job.events("recovery_finished")
    assert recovery["rung"] == "cold_restart" and "the job keeps no snapshots" in recovery["reason"]
    assert job.results.takeovers() == {0: [0], 1: [5, 0], 2: [0]}
    job.results.assert_identical_but_for_repeats(reference(), 6)
