"""Where a replacement cannot join live peers, all ranks restart from the snapshots in the agents' memory."""

import pytest

from support.local_job import site_settings


@pytest.mark.long
@pytest.mark.parametrize(
    ("script", "features", "like", "cause"),
    [
        ("train.py", "finds_checkpoint sampler workers augment groups", None, "the set-up does not match"),
        ("own_loop.py", "finds_checkpoint", "", "the set-up does not match"),
    ],
)
def test_all_ranks_restart_at_the_same_step(train, reference, script, features, like, cause):
    job = train(features, holds=[4, 10], script=script)
    assert job.migrate("n1").returncode == 0
    assert job.migrate("n2").returncode == 0
    assert job.wait() == 0
    # The second time, the record is that of a set-up which found the checkpoint.
    assert [event["rung"] for event in job.events("move_finished")] == ["warm_restart", "live_swap"]
    assert cause in job.events("live_swap_ruled_out")[0]["reason"]
    assert job.results.takeovers()[2] == [5]
    assert job.results.notes(2, "step")[-1]["who"]["replacement"]
    job.results.assert_identical_to(reference(features if like is None else like, script))


@pytest.mark.long
def test_the_head_of_an_epoch_that_differs_is_found_in_the_pause(train, reference):
    job = train("head_finds_checkpoint", holds=[3])
    assert job.migrate("n3").returncode == 0
    assert job.wait() == 0
    assert "the prologue of the epoch does not match" in job.events("live_swap_ruled_out")[0]["reason"]
    assert [event["rung"] for event in job.events("move_finished")] == ["warm_restart"]
    job.results.assert_identical_to(reference())


@pytest.mark.long
def test_a_warm_restart_that_cannot_load_stores_the_snapshot_and_stops(train, tmp_path):
    env = site_settings(tmp_path, recovery={"cold_restart": "never"})
    job = train("finds_checkpoint functions load_raises", holds=[2], nodes=2, env=env)
    done = job.migrate("n2")
    assert done.returncode == 1 and "no such thing" in done.stderr
    assert job.wait() == 75
    assert [event["step"] for event in job.events("snapshot_stored")] == [3]
    assert "To go on at step 3, run torchpass-run again with --resume" in job.stderr
    assert [note["step"] for note in job.results.notes(1, "step")] == [0, 1, 2]


@pytest.mark.long
def test_a_warm_restart_that_cannot_load_falls_back_on_the_scripts_checkpoint_and_says_so(train):
    job = train("finds_checkpoint functions load_raises", holds=[2], nodes=2)
    done = job.migrate("n2")
    assert done.returncode == 1
    assert job.wait() == 0
    stored, restart = (event for event in job.events() if event["event"] in ("snapshot_stored", "restart"))
    assert (stored["step"], restart["rung"]) == (3, "cold_restart")
    assert "no such thing" in restart["reason"] and restart["reason"].endswith("checkpoint.pt")
    assert [note["step"] for note in job.results.notes(1, "step")] == [0, 1, 2, *range(24)]
