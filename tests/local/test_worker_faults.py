"""A worker fails with no warning, and the job ends with the bits of a fault-free torchrun run."""

import pytest


def recover(job, faults, rungs):
    assert job.wait() == 0
    assert job.results.strikes() == len(faults.split()) if ":" in faults else True
    recoveries = job.events("recovery_finished")
    assert [event["rung"] for event in recoveries] == rungs
    assert all(event["steps_redone"] <= 1 for event in recoveries)
    return recoveries


@pytest.mark.parametrize(
    ("features", "faults"),
    [
        (
            "augment mutate log_reduce",
            "1:0:forward:SIGKILL 0:3:backward:SIGSEGV 1:7:optimizer:SIGKILL 0:8:forward:SIGKILL "
            "1:18:log_reduce:SIGKILL 0:23:optimizer:SIGKILL",
        ),
        (
            "sampler workers persistent augment functions scaler",
            "0:0:optimizer:SIGKILL 1:4:before_optimizer:device 0:10:forward:network 1:15:optimizer:SIGKILL",
        ),
        ("sampler stateful workers micro_batches", "1:4:backward:SIGKILL 0:14:optimizer:SIGKILL"),
        ("iterable augment find_unused_parameters", "1:1:optimizer:SIGKILL 0:12:backward:SIGKILL"),
    ],
)
def test_only_the_failed_rank_gets_a_new_process(train, reference, features, faults):
    job = train(features, env={"TEST_FAULTS": faults})
    count = len(faults.split())
    recoveries = recover(job, faults, ["live_swap"] * count)
    assert [event["ranks"] for event in recoveries] == [[int(fault[0])] for fault in faults.split()]
    assert not any(event["to"] for event in recoveries)
    assert job.results.takeovers()[2] == []
    job.results.assert_identical_but_for_repeats(reference(features), count * (3 if "micro_batches" in features else 1))
    assert "Traceback" not in job.stderr
