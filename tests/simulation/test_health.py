"""What the coordinator makes of the nodes' findings. The commands are those of scenario.py."""

import re

import pytest

from simulation.scenario import play


def run(*commands, shape="slots=3 spares=1"):
    """The job's events, each as its name and reason."""
    transcript = play("\n".join([f"job steps=30 {shape}", *commands, "finish"]))
    return re.findall(r"\[(\w+)\] (.*)", transcript)


def reasons(events, name):
    return [reason for event, reason in events if event == name]


def moves(events):
    return [re.search(r"n\d -> n\d", reason)[0] for reason in reasons(events, "move_finished")]


def assert_undisturbed(events):
    assert not {"move_started", "recovery_finished", "node_set_aside"} & {event for event, _ in events}
    assert events[-1] == ("job_ended", "all ranks finished")


def test_the_worst_signal_gets_the_only_spare():
    events = run("run 3", "sicken n1 temperature", "sicken n2 row_remap_failed", "sicken n3 ecc_corrected")
    assert moves(events) == ["n2 -> n4"]
    assert [reason[:2] for reason in reasons(events, "move_impossible")] == ["n3", "n1"]


@pytest.mark.parametrize(
    ("signal", "nodes", "shape"),
    [
        ("check", "n1 n2 n3", "slots=3 spares=2"),
        ("temperature", "n1 n2", "slots=2 spares=3"),
        ("xid_119", "n1 n2", "slots=3 spares=2"),
    ],
)
def test_a_signal_on_most_nodes_moves_nothing_as_it_comes_or_goes(signal, nodes, shape):
    coming = [command for node in nodes.split() for command in (f"sicken {node} {signal}", "run 0.4")]
    going = [command for node in nodes.split() for command in (f"heal {node}", "run 0.4")]
    events = run("run 3", *coming, "run 8", *going, shape=shape)
    assert len(reasons(events, "health_widespread")) == 1
    assert_undisturbed(events)


def test_a_node_that_stays_sick_after_an_outage_is_moved():
    outage = [f"sicken n{number} check" for number in (1, 2, 3, 4)]
    events = run("run 3", *outage, "run 5", "heal n1", "heal n3", "heal n4")
    assert reasons(events, "health_widespread") and moves(events) == ["n2 -> n4"]


def test_nodes_that_fall_sick_one_after_another_are_each_moved():
    events = run("run 3", "sicken n1", "run 8", "sicken n2", "run 8", "sicken n3", shape="slots=1 spares=3")
    assert moves(events) == ["n1 -> n2", "n2 -> n3", "n3 -> n4"]


def test_a_passing_signal_and_an_applications_xid_move_nothing():
    events = run("run 3", "sicken n2 check", "run 0.6", "heal n2", "sicken n3 xid_31")
    assert reasons(events, "health_signal") == ["n3: GPU 0 shows xid_31"]
    assert_undisturbed(events)


def test_log_only_says_what_it_would_do():
    faults = ("sicken n1 check", "corrupt n2", "sicken n4 ecc_corrected")
    events = run("run 3", *faults, "run 5", "drain n3", shape="slots=3 spares=1 log_only=1")
    said = sorted(reason.rpartition("it would ")[2] for reason in reasons(events, "health_signal"))
    assert said == ["be treated as failed", "hold no ranks", "hold no ranks"]
    assert moves(events) == ["n3 -> n4"] and not reasons(events, "recovery_finished")


def test_sick_nodes_stay_out_under_a_new_coordinator_unless_a_check_passes_again():
    events = run(
        *("run 3", "sicken n3 temperature", "sicken n4 check", "run 3", "heal n3", "sicken n1", "run 7"),
        *("heal n1", "heal n4", "run 1", "drain n2"),
        shape="slots=2 spares=3",
    )
    assert [reason[:2] for reason in reasons(events, "node_set_aside")] == ["n3", "n4"]
    assert len(reasons(events, "coordinator_changed")) == 1
    assert moves(events) == ["n1 -> n5", "n2 -> n4"]


NODES = ("equip n1 H100 a", "equip n2 H100 b", "equip n3 A100 b")


@pytest.mark.parametrize("fault", ["sicken n2", "drain n2", "sicken n2 gpu_lost", "crash n2"])
@pytest.mark.parametrize(
    ("spares", "switches", "chosen"),
    [
        (("equip n4 H100 c", "equip n5 H100 b"), "xyyyz", "n5"),
        (("equip n4 H100 c", "equip n5 H100 c"), "xyyzy", "n5"),
        (("equip n5 H100 c",), "xyyyz", "n5"),
        (("equip n4 H100 c", "equip n5 H100 c"), "xyyzz", "n4"),
    ],
)
def test_the_nearest_spare_of_the_same_model_is_chosen(fault, spares, switches, chosen):
    events = run(*NODES, *spares, "run 3", fault, shape=f"slots=2 spares=3 switches={switches}")
    (done,) = reasons(events, "move_finished") + reasons(events, "recovery_finished")
    assert re.search(r"(?:->|rank 1 on) (n\d)", done)[1] == chosen


def test_a_spare_of_another_model_is_no_spare():
    events = run(*NODES, "run 3", "sicken n2", "run 5", "crash n2", shape="slots=2 spares=1")
    assert "no spare has its GPU model, H100" in reasons(events, "move_impossible")[0]
    assert reasons(events, "requeue") and not reasons(events, "move_started")


def test_a_successor_knows_the_model_of_a_node_that_was_lost_with_the_coordinator():
    nodes = ("equip n1 A100", "equip n2 H100", "equip n3 H100", "equip n4 A100")
    (recovery,) = reasons(run(*nodes, "run 3", "crash n1", shape="slots=2 spares=2"), "recovery_finished")
    assert "now rank 0 on n4" in recovery


def test_a_failed_node_with_no_spare_trains_on_until_a_rank_fails():
    assert_undisturbed(run("run 3", "sicken n2 gpu_lost", shape="slots=2 spares=0"))
    events = run("run 3", "sicken n2 gpu_lost", "run 4", "device_error n2", shape="slots=2 spares=0")
    assert reasons(events, "snapshot_stored") and reasons(events, "requeue")


def test_a_script_that_dies_of_its_gpu_is_not_blamed():
    commands = ("equip n2", "run 3", "sicken n2 gpu_lost", "device_error n2")
    events = run(*commands, shape="slots=2 spares=1 script=unprotected resumes=1")
    (recovery,) = reasons(events, "recovery_finished")
    assert recovery.startswith("recovered by a cold restart; now rank 1 on n3")
    assert events[-1] == ("job_ended", "all ranks finished")


@pytest.mark.parametrize(
    ("late", "outcome"),
    [
        (1, "live swap at step 3; now rank 1 on n4"),
        (2, "warm restart at step 2; now rank 1 on n4"),
        (4, "cold restart; now rank 1 on n4"),
    ],
)
def test_after_an_uncorrected_error_the_job_goes_back_to_before_it(late, outcome):
    (recovery,) = reasons(
        run("run 6", f"corrupt n2 {late}", shape="slots=3 spares=1 resumes=1"), "recovery_finished"
    )
    assert recovery.startswith(f"recovered by a {outcome}")


@pytest.mark.parametrize(
    ("fault", "event", "outcome"),
    [
        ("sicken n2", "move_finished", "n2 goes on with a spare GPU"),
        ("sicken n2 gpu_lost", "recovery_finished", "recovered by a live swap"),
        ("corrupt n2 1", "recovery_finished", "recovered by a live swap"),
    ],
)
def test_a_spare_gpu_is_used_first_and_the_node_next(fault, event, outcome):
    events = run("equip n2 H100 a 1", "run 5", fault, "run 8", "sicken n2", shape="slots=2 spares=1 nproc=2")
    first, second = [each for each in events if each[0] in ("move_finished", "recovery_finished")]
    assert first[0] == event and first[1].startswith(outcome) and first[1].endswith("1 spare left")
    assert "moved n2 -> n3" in second[1]


@pytest.mark.parametrize(("action", "expected"), [("log", []), ("move", ["n2 -> n4"])])
def test_stragglers(action, expected):
    paces = ("report_pace n1 100", "report_pace n2 200", "report_pace n3 900")
    events = run(
        "run 3", *paces, "run 1", "report_pace n3 110", shape=f"slots=3 spares=1 stragglers={action}"
    )
    (said,) = reasons(events, "health_signal")
    assert said == "n2: its ranks compute for 0.2 s in a step, and their peers for 0.11 s"
    assert moves(events) == expected


def test_a_doubt_outlives_the_coordinator_whose_gpu_raised_it():
    def step_returned_to(*commands):
        events = run("run 6", "corrupt n1 2", *commands)
        return re.search(r"at step (\d+)", reasons(events, "recovery_finished")[-1])[1]

    assert step_returned_to("run 0.05", "crash n1") == step_returned_to()


def test_a_snapshot_that_comes_into_doubt_while_it_is_written_is_not_published():
    events = run("run 6", "crash n3", "on FolderOpened 1 corrupt n2 1", shape="slots=3 spares=0")
    assert not reasons(events, "snapshot_stored")
    assert "on n2, GPU 0 shows ecc_uncorrected" in reasons(events, "snapshot_failed")[0]
    assert reasons(events, "requeue")[0].endswith("if the script loads a checkpoint of its own")


def test_a_doubted_snapshot_before_the_time_limit_is_taken_again():
    events = run("on FolderOpened 1 corrupt n2 1", shape="slots=3 spares=1 time_limit=20")
    story = [event for event, _ in events if event.startswith(("snapshot_", "recovery_"))]
    assert story[:3] == ["snapshot_failed", "recovery_finished", "snapshot_stored"]


def test_a_check_that_fails_wherever_the_ranks_are_stops_moving_them():
    under_load = [
        each for node in ("n1", "n2") * 2 for each in (f"sicken {node} check", "run 5", f"heal {node}")
    ]
    events = run("run 2", *under_load, shape="slots=1 spares=1")
    assert moves(events) == ["n1 -> n2", "n2 -> n1"]
    assert "has followed its ranks from n1 and n2" in reasons(events, "health_widespread")[0]


def test_the_script_is_not_blamed_when_most_of_its_gpus_are_gone():
    faults = ("sicken n1 gpu_lost", "sicken n2 gpu_lost", "run 3", "fail_script n1")
    events = run("run 3", *faults, shape="slots=2 spares=2")
    assert len(reasons(events, "node_set_aside")) == 2
    assert events[-1] == ("job_ended", "all ranks finished")


def test_a_signal_is_told_once_whenever_it_comes_around_a_hand_over():
    for delay in range(150, 400, 2):
        events = run("run 3", "migrate n1 n4", f"run {delay / 100}", "sicken n2 xid_31")
        assert reasons(events, "coordinator_changed")
        assert reasons(events, "health_signal") == ["n2: GPU 0 shows xid_31"], delay
