"""A healthy job stores its snapshot, and trains on or requeues. The commands are those of scenario.py."""

import re

import pytest

from simulation.test_cold_restart import Story


def test_a_snapshot_on_request_is_answered_and_training_goes_on():
    story = Story("", "run 4", "snapshot", "snapshot")

    assert len(story.said("snapshot_stored")) == 2
    assert (story.starts, story.status, story.said("requeue")) == (["fresh"], 0, [])


def test_a_requeue_on_request_names_the_stored_step():
    story = Story("", "run 4", "snapshot 1")

    (step,) = re.findall(r"step \d+", story.said("snapshot_stored")[0])
    assert story.said("requeue")[0].endswith(f"to go on at {step}")
    assert "Cancel" not in story.text, "the ranks have trained on behind the snapshot"


def test_a_job_that_may_not_be_requeued_stores_its_snapshot_and_trains_on():
    story = Story("can_requeue=0 batch_host=n1", "run 4", "snapshot 1")

    assert story.said("snapshot_stored") and "#SBATCH --requeue" in story.said("requeue_refused")[0]
    assert story.status == 0


@pytest.mark.parametrize("message", ["ProposeStop", "StopAt", "Write", "Publish"])
def test_a_job_that_is_cancelled_meanwhile_is_not_requeued(message):
    story = Story("", "run 4", f"on {message} 1 cancel", "snapshot 1")

    assert (story.status, story.said("requeue")) == (1, [])


@pytest.mark.parametrize("fault", ["kill n2", "crash n2"])
@pytest.mark.parametrize("message", ["ProposeStop", "StopAt", "Write"])
def test_a_request_outlasts_a_failure(message, fault):
    story = Story("", "run 4", f"on {message} 1 {fault}", "snapshot 1")

    assert story.said("snapshot_stored") and story.said("requeue")


def test_an_unprotected_script_is_told_so():
    story = Story("script=unprotected chain=1 time_limit=900", "run 4", "snapshot 1")

    assert "the script is not protected" in story.said("snapshot_failed")[0]
    assert story.said("chain_impossible") and story.status == 0


@pytest.mark.parametrize(
    ("shape", "event"),
    [
        ("chain=2 chained=1", "requeue"),
        ("chain=2 chained=2", "chain_ended"),
        ("chain=2 can_requeue=0", "chain_impossible"),
    ],
)
def test_a_chain_requeues_before_the_limit_as_often_as_it_may(shape, event):
    story = Story(f"time_limit=40 {shape}")

    assert len(story.said("snapshot_stored")) == len(story.said(event)) == 1
    assert story.status == (75 if event == "requeue" else 0)
