"""When a job starts its script over, and when it stops instead. The commands are those of scenario.py."""

import re

import pytest

from simulation.scenario import play

KILL = ("run 4", "kill n2")
CANNOT_LOAD = ("run 4", "refuse n1 9", "refuse n2 9", "refuse n3 9")


class Story:
    def __init__(self, shape, *commands):
        self.text = play("\n".join([f"job steps=200 {shape}", *commands, "finish"]))
        self.status = int(re.search(r"ends the job with status (\d+)|$", self.text)[1] or 75)
        self.starts = re.findall(r"Start#\d+ (\w+) ranks 0", self.text)

    def said(self, event):
        return re.findall(rf"\[{event}\] (.*)", self.text)


@pytest.mark.parametrize(
    ("shape", "starts", "status", "said"),
    [
        ("", ["trial"], 1, "its set-up has loaded no checkpoint that this job wrote"),
        ("resumes=1", ["trial"], 0, "the script goes on from its checkpoint last.pt"),
        ("max_restarts=2", ["fresh"], 0, "from its first line, as --max-restarts allows (1 of 2)"),
        ("cold_restart=always", ["fresh"], 0, "from its first line, as recovery.cold_restart allows"),
        ("cold_restart=never max_restarts=2 resumes=1", [], 1, "recovery.cold_restart is never"),
    ],
)
def test_a_kill_in_an_unprotected_script(shape, starts, status, said):
    story = Story(f"script=unprotected {shape}", *KILL)

    assert (story.starts[1:], story.status) == (starts, status)
    assert said in story.said("job_ended" if status else "recovery_finished")[0]
    assert len(story.said("recovery_finished")) == (not status)


def test_never_also_holds_for_the_scripts_own_failure():
    story = Story("cold_restart=never max_restarts=2", "run 4", "fail_script n2")

    assert (story.starts, story.status) == (["fresh"], 1)
    assert "--max-restarts does not apply" in story.said("job_ended")[0]


@pytest.mark.parametrize(
    ("shape", "restarts"), [("resumes=1", 3), ("cold_restart=always", 3), ("max_restarts=14", 14)]
)
def test_restarts_are_bounded_and_max_restarts_is_honoured(shape, restarts):
    story = Story(f"script=unprotected {shape}", "curse 1 5")

    assert (len(story.starts) - 1, story.status) == (restarts, 1)


def test_restarts_are_bounded_even_if_each_seems_to_make_progress(monkeypatch):
    monkeypatch.setattr("torchpass_launcher.coordinator.recovery.Recovery._judge", lambda *_: "")
    story = Story("script=unprotected resumes=1", "curse 1 5")

    assert (story.starts.count("trial"), story.status) == (10, 1)
    assert "has had 10 cold restarts" in story.said("job_ended")[0]


@pytest.mark.parametrize("trouble", ["kill n2", "drain n2"])
@pytest.mark.parametrize(
    ("shape", "status"), [("", 75), ("cold_restart=never", 75), ("resumes=1", 0), ("max_restarts=1", 0)]
)
def test_a_snapshot_that_no_worker_can_load_is_on_disk_before_anything_else_is_tried(trouble, shape, status):
    story = Story(f"script=restart {shape}", *CANNOT_LOAD, trouble)
    before, stored, after = story.text.partition("[snapshot_stored]")

    assert stored and re.findall(r"(fresh|trial) ranks 0", before) == ["fresh"]
    assert story.status == status
    assert ("run torchpass-run again with --resume state" in after) == bool(status)


@pytest.mark.parametrize(("stored", "status"), [("damaged", 1), ("missing", 1), ("passed_over", 75)])
def test_a_requeued_job_without_a_usable_snapshot_goes_on_only_from_the_scripts_checkpoint(stored, status):
    story = Story(f"resume_from=2 stored={stored}")
    assert (story.starts, story.status) == (["trial"], status)

    story = Story(f"resume_from=2 stored={stored} resumes=1")
    assert (story.starts, story.status) == (["trial"], 0)
    assert story.said("restart")[0].endswith("the script goes on from its checkpoint last.pt")


def test_with_no_snapshot_and_no_restart_allowed_the_job_is_not_requeued():
    story = Story("script=unprotected spares=0 cold_restart=never", "run 4", "kill_agent n2")

    assert story.status == 1 and not story.said("requeue")


@pytest.mark.parametrize("moment", ["on Start 2", "on Tried 1", "on Admit 1"])
@pytest.mark.parametrize("victim", ["n1", "n2"])
def test_a_node_that_is_lost_in_a_trial_leads_to_another(moment, victim):
    story = Story("script=unprotected spares=2 resumes=1", *KILL, f"{moment} kill_agent {victim}")

    assert (story.starts, story.status) == (["fresh", "trial", "trial"], 0)


def test_a_kill_before_any_training_starts_the_script_again():
    story = Story("", "on Commit 2 kill n2")

    assert (story.starts, story.status) == (["fresh", "fresh"], 0)
    assert "since it had not begun to train" in story.said("recovery_finished")[0]
