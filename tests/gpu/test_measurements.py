"""Step time and restore time with 3 GB of state in 870 tensors. Times are recorded, never asserted."""

import torch

from gpu.jobs import NO_HURRY, ON_GPU, OVER_THE_FABRIC, SCRIPT, assert_ends_like, changes, move, sized
from support.training import SCRIPTS, Results

LARGE = {"width": 1152, "depth": 48}


def step_seconds(results):
    first, last = results.notes(0, "clock")
    return round((last["seconds"] - first["seconds"]) / (last["step"] - first["step"]), 5)


def test_step_time(train, launch, record, tmp_path_factory):
    """No GPU is shared here, since ranks that take turns on one would time the driver's scheduler."""
    ranks = min(torch.cuda.device_count(), 4) if ON_GPU else 1
    variables = sized(**LARGE, rows=8192, steps=200)
    expected = Results(tmp_path_factory.mktemp("torchrun"))
    layout = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks, SCRIPTS / SCRIPT]
    env = expected.environment("measured") | variables
    assert launch("torchrun", *layout, directory=expected.directory, env=env).wait(NO_HURRY) == 0

    job = train("measured", [], SCRIPT, ranks, env=variables | {"TORCHPASS_SNAPSHOT_EVERY": "auto"})
    assert_ends_like(job, expected, [])
    intervals = job.events("snapshot_interval")
    record(
        step_seconds=step_seconds(job.results),
        step_seconds_under_torchrun=step_seconds(expected),
        snapshot_seconds=intervals[-1]["cost_seconds"] if intervals else None,
    )
    assert job.events("protected")


def test_restore_time(train, reference, record):
    variables = sized(**LARGE, rows=64, steps=6) | OVER_THE_FABRIC
    expected = reference("measured", SCRIPT, 2, **variables)
    env = variables | {"TEST_FAULTS": "0:4:backward:SIGKILL", "TORCHPASS_SNAPSHOT_EVERY": "1"}
    job = train("measured", [1], SCRIPT, 2, env=env)
    move(job, "n2")
    assert_ends_like(job, expected, ["live_swap"] * 2, strikes=1)
    moved, recovered = changes(job)
    record(
        state_bytes=expected.notes(0, "final")[0]["state_bytes"],
        restore_seconds=recovered["phases"]["restore"],
        move_fabric=moved["fabric"],
        move_phases=moved["phases"],
        recovery_phases=recovered["phases"],
    )
