"""What a job does about Slurm's flags and its lost nodes. The commands are those of scenario.py."""

import re

import pytest

from simulation.scenario import play


class Story:
    def __init__(self, shape, *commands):
        self.text = play("\n".join([f"job steps=150 {shape}", "run 4", *commands, "finish"]))
        self.has_finished = "ends the job with status 0" in self.text
        self.moves = re.findall(r"moved (n\d+) -> (n\d+)", self.text)
        self.released = [re.search(r"n\d+", line)[0] for line in self.said("node_released")]

    def said(self, event):
        return re.findall(rf"\[{event}\] (.*)", self.text)

    def time_of(self, words):
        return float(re.search(rf"^ *([\d.]+) .*{re.escape(words)}", self.text, re.M)[1])


@pytest.mark.parametrize("node", ["n1", "n2", "n3"], ids=["coordinator", "training", "spare"])
def test_without_no_kill_a_lost_node_is_handed_back(node):
    story = Story("no_kill=0", f"crash {node}")

    assert story.has_finished and story.released == [node]
    assert len(story.said("no_kill_missing")) == 1


def test_a_lost_node_goes_back_while_the_recovery_still_waits():
    story = Story("no_kill=0 spares=0 queue_time=80", "crash n2")

    assert story.has_finished
    assert story.time_of("[node_released] n2") + 10 < story.time_of("[spare_joined]")


def test_a_release_that_slurm_misses_is_tried_again_and_a_successor_does_not_repeat_it():
    story = Story("no_kill=0 spares=2", "slurmctld_down 25", "crash n2", "run 60", "crash n1")

    assert story.has_finished and story.released == ["n2", "n1"]
    [warning] = story.said("release_refused")
    assert "Without --no-kill" in warning


def test_with_no_kill_a_lost_node_goes_back_only_when_it_is_drained():
    story = Story("", "kill_agent n2", "run 30", "drain n2")

    assert story.released == ["n2"] and story.time_of("[node_released]") > 34
    assert story.said("no_kill_missing") == []


def test_a_job_that_could_not_replace_a_node_is_not_warned_of_no_kill():
    assert Story("no_kill=0 spares=0").said("no_kill_missing") == []


@pytest.mark.parametrize("flag", ["drain n3", "reboot asap n3", "reserve 0 n3"])
def test_a_spare_that_is_wanted_now_is_handed_back(flag):
    story = Story("", flag)

    assert story.has_finished and story.released == ["n3"]


def test_a_drained_spare_hands_the_coordinators_role_on_first():
    story = Story("slots=1 spares=2", "crash n1", "run 30", "migrate n2", "run 10", "drain n2")

    assert story.has_finished and story.released == ["n2"]


@pytest.mark.parametrize(
    "flags",
    [
        ["reboot idle n3"],
        ["reserve 1000 n3"],
        ["reboot idle n1 n2 n3"],
        ["reboot asap n1 n2 n3"],
        ["reserve 1000 n1 n2 n3"],
        ["drain n1", "drain n2", "drain n3"],
    ],
    ids=", ".join,
)
def test_a_spare_with_a_routine_flag_takes_no_move_but_replaces_a_lost_node(flags):
    story = Story("batch_host=n1", *flags, "run 10", "migrate n2", "run 10", "crash n2")

    assert story.has_finished and story.moves == [] and "n3" not in story.released
    assert "recovered by a live swap" in story.said("recovery_finished")[0]


def test_a_spare_without_a_flag_is_the_first_choice():
    story = Story("spares=2", "reboot idle n3", "run 10", "crash n2")

    assert "now rank 1 on n4" in story.said("recovery_finished")[0]


@pytest.mark.parametrize("flag", ["reboot idle n3", "reserve 1000 n3"])
def test_a_flagged_spare_goes_back_once_the_queue_has_brought_another(flag):
    story = Story("queue_time=20", flag)

    assert story.released == ["n3"]
    assert story.time_of("[spare_joined]") < story.time_of("[node_released]")


def test_a_reserved_spare_goes_back_before_its_reservation():
    story = Story("", "reserve 60 n3")

    assert story.has_finished and 34 <= story.time_of("[node_released] n3") < 64


def test_with_a_queue_a_reboot_of_all_nodes_rolls_through_all_but_the_batch_host():
    story = Story("slots=3 batch_host=n1 queue_time=10", "reboot asap n1 n2 n3 n4")

    assert story.has_finished and sorted(story.released) == ["n2", "n3", "n4"]
    assert sorted(leaver for leaver, _ in story.moves) == ["n2", "n3"]
    assert story.time_of("[spare_joined]") < story.time_of("[node_released]")


@pytest.mark.parametrize("flag", ["reboot asap n1", "reboot idle n1", "reserve 1000 n1"])
def test_no_spare_is_spent_on_the_batch_host_for_a_routine_flag(flag):
    story = Story("batch_host=n1", flag)

    assert story.has_finished and story.moves == []
    [advice] = story.said("batch_host_flagged")
    assert "`torchpass snapshot 7 --requeue`" in advice


@pytest.mark.parametrize("cause", ["drain n1", "sicken n1", "migrate n1"])
def test_ranks_still_leave_the_batch_host_for_any_other_cause(cause):
    assert Story("batch_host=n1", "reboot idle n1", "run 5", cause).moves == [("n1", "n3")]


@pytest.mark.parametrize(
    ("shape", "flags"),
    [
        ("", ["reserve 60 n1 n2 n3"]),
        ("spares=0", ["reserve 60 n2"]),
        ("batch_host=n1", ["reserve 60 n1"]),
        ("batch_host=n1", ["drain n1", "reserve 60 n1"]),
        ("spares=0 queue_time=400", ["reserve 60 n2"]),
    ],
)
def test_before_a_reservation_that_it_cannot_escape_the_job_stores_a_snapshot_and_requeues(shape, flags):
    story = Story(shape, *flags)

    assert 34 <= story.time_of("[snapshot_stored]") <= story.time_of("asks Slurm to requeue") < 64


@pytest.mark.parametrize("seconds", [0, 60])
def test_a_job_that_can_escape_a_reservation_stays(seconds):
    story = Story("batch_host=n1", f"reserve {seconds} n2")

    assert story.has_finished and story.moves == [("n2", "n3")] and story.said("snapshot_stored") == []


def test_a_job_that_cannot_be_requeued_stores_one_snapshot_and_trains_on():
    story = Story("can_requeue=0", "reserve 60 n1 n2 n3")

    assert story.has_finished and len(story.said("snapshot_stored")) == 1


@pytest.mark.parametrize("need", ["drain n2", "crash n2", "migrate n2", "curse 1 8 n2"])
def test_on_demand_a_job_asks_for_one_spare_and_only_when_it_needs_it(need):
    story = Story("spares=0 queue_time=10 on_demand=1", need)

    assert story.has_finished and len(story.said("spare_requested")) == 1
    assert story.time_of("[spare_requested]") >= 4


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ("has_blocks=1 switches=abbbb", "n2, n3, n4, n5"),
        ("has_blocks=1 switches=aabbb", "n1, n2, n3, n4"),
        ("has_blocks=1 switches=aaaab", "n1, n2, n3, n4"),
        ("switches=abbbb", "n1, n2, n3, n4"),
    ],
)
def test_the_nodes_that_train_are_in_as_few_blocks_as_can_be(shape, expected):
    story = Story(f"slots=4 {shape}")

    assert story.has_finished and f"4 ranks on {expected};" in story.said("job_started")[0]
