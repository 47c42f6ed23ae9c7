"""The script's own checkpoints, by torch.distributed.checkpoint, across moves and failures."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save


def published(directory):
    return sorted(int(path.parent.name.removeprefix("checkpoint")) for path in directory.glob("*/.metadata"))


def assert_same_checkpoints(*directories):
    for step in published(directories[0]):
        for directory in directories:
            dcp_to_torch_save(directory / f"checkpoint{step}", directory / "whole.pt")
        torch.testing.assert_close(*(torch.load(each / "whole.pt") for each in directories), rtol=0, atol=0)


@pytest.mark.long
def test_a_move_waits_for_an_async_save_and_a_failure_repeats_one(train, reference, tmp_path):
    features = "fsdp2 async_save"
    (slow := tmp_path / "slow1").touch()
    job = train(features, [1], "layouts.py", 2, env={"TEST_FAULTS": "1:9:checkpoint:SIGKILL"})
    with ThreadPoolExecutor() as pool:
        try:
            job.wait_until_held()
            migrating = pool.submit(job.migrate, "n2")
            # A held rank goes on only while it is asked to stop. Step 5 then waits for the save.
            job.wait_for(lambda: len(job.results.notes(0, "step")) == 5, "training to go on beside the save")
            assert job.events("move_finished") == published(tmp_path) == []
        finally:
            slow.unlink()
        assert migrating.result().returncode == 0

    assert job.wait() == 0
    assert [(event["rung"], event["step"]) for event in job.events("move_finished")] == [("live_swap", 6)]
    (recovery,) = job.events("recovery_finished")
    assert job.results.strikes() == 1 and recovery["rung"] == "warm_restart"
    assert recovery["step"] == 9 and published(tmp_path) == [1, 5, 9]
    expected = reference(features, "layouts.py", 2)
    assert_same_checkpoints(tmp_path, expected.directory)
    job.results.assert_identical_but_for_repeats(expected, 3)


@pytest.mark.long
def test_a_blocking_save_that_a_failure_cuts_short_is_written_again(train, reference, tmp_path):
    features = "fsdp2 save"
    job = train(features, [2], "layouts.py", 2, env={"TEST_FAULTS": "1:5:checkpoint:SIGKILL"})
    assert job.migrate("n1").returncode == 0
    assert job.wait() == 0
    changes = (*job.events("move_finished"), *job.events("recovery_finished"))
    assert [(event["rung"], event["step"]) for event in changes] == [("live_swap", 3), ("warm_restart", 5)]
    assert published(tmp_path) == [1, 5, 9]
    expected = reference(features, "layouts.py", 2)
    assert_same_checkpoints(tmp_path, expected.directory)
    job.results.assert_identical_but_for_repeats(expected, 1)
