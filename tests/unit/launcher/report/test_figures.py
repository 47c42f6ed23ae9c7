"""The report's arithmetic, against cases worked out by hand."""

import json

import pytest

from support.records import EPOCH, NODES, Written, eventful, picked, torchpass

SPLIT = ("wall", "useful", "repeated", "downtime")
PHASES = ("detection", "preparation", "transfer", "reconnection")
ASSUMED = ("--checkpoint-interval", "2m", "--restart-time", "1m")


@pytest.fixture
def job(tmp_path):
    return Written(tmp_path / "811")


@pytest.fixture
def report(capsys):
    """The totals, and the first job's interruptions."""

    def run(job, *options):
        summary = json.loads(torchpass(capsys, "report", job.path, "--json", *ASSUMED, *options))
        return summary["totals"], summary["jobs"][0]["interruptions"]

    return run


def gpu_seconds(totals):
    return pytest.approx((totals["gpu_hours_saved"] * 3600, totals["gpu_hours_idle"] * 3600), abs=0.01)


def test_a_drain_a_kill_and_a_silent_node(tmp_path, report):
    totals, lines = report(eventful(tmp_path / "811"))

    assert [picked(line, "kind", "nodes", "to", "steps_redone", "repeated") for line in lines] == [
        ("drain", ["n2"], ["n3"], 0, 0),
        ("killed", ["n1"], [], 1, 1.5),
        ("lost", ["n3"], ["n4"], 0, 0.5),
    ]
    assert [picked(line, *PHASES) for line in lines] == [(0, 0, 1.75, 0.25), (0, 3, 0.5, 0.5), (10, 3, 1, 1)]
    assert picked(lines[0], "cause", "background", "time") == ('n2 is draining ("fan swap")', 20, EPOCH + 120)
    assert picked(totals, *SPLIT) == (400, 377, 2, 21)
    assert picked(totals, "interruptions", "lost_no_progress", "meets_target") == (3, 2, False)
    saved = (60 - 2) + (60 + 60 - 4 - 1.5) + (60 + 60 - 5 - 0.5)
    assert gpu_seconds(totals) == (8 * saved, 4 * (122 + 315 + 8))
    assert totals["gpu_hours_net"] == pytest.approx((8 * saved - 4 * 445) / 3600, abs=1e-6)


@pytest.mark.parametrize(("target", "is_met"), [("66%", True), ("67", False)])
def test_the_target_can_be_set(tmp_path, report, target, is_met):
    assert report(eventful(tmp_path / "811"), "--target", target)[0]["meets_target"] is is_met


def test_a_missed_target_comes_with_what_was_redone(tmp_path, capsys):
    job, page = eventful(tmp_path / "811"), tmp_path / "page.html"
    for shown in (torchpass(capsys, "report", job.path, "--html", page), page.read_text()):
        assert "misses the target of 90%. The other redid 1 step" in shown
        assert "A failure goes back to the latest snapshot" in shown


def test_a_quiet_job_has_no_share_and_pays_for_its_spares(job, report):
    job.start(0, spares=["n3"], spare_gpus=1)
    job.event(40, "node_lost", node="n3", ranks=[])
    job.end(100)
    totals, lines = report(job)
    assert (lines, picked(totals, *SPLIT)) == ([], (100, 100, 0, 0))
    assert picked(totals, "lost_no_progress_share", "meets_target") == (None, None)
    assert gpu_seconds(totals) == (0, 5 * 40 + 2 * 100)


def test_a_failure_cannot_save_more_than_had_been_trained(job, report):
    job.start(0)
    job.steps(0, 0, 10)
    job.kill(10)
    job.recover(12, 2, 10, 0)
    job.end(20)
    assert gpu_seconds(report(job)[0]) == (8 * (10 + 60 - 2), 0)


def test_nodes_that_move_together_share_one_pause(job, report):
    job.start(0, spares=["n3", "n4"])
    job.move(50, 2, 40, "n1", "n3")
    job.move(50.001, 2, 40, "n2", "n4")
    job.end(100)
    totals, (line,) = report(job)
    assert picked(line, "nodes", "to") == (["n1", "n2"], ["n3", "n4"])
    assert picked(totals, *SPLIT) == (100, 98, 0, 2)


def test_a_cancelled_move_costs_its_pause_and_is_no_part_of_the_share(job, report):
    job.start(0)
    job.steps(0, 0, 20)
    job.event(10, "move_cancelled", node="n2", to="n3", trigger="drain", pause_seconds=0)
    job.event(23, "move_cancelled", node="n2", to="n3", trigger="drain", pause_seconds=3)
    job.end(100)
    totals, lines = report(job)
    assert [picked(line, "outcome", "downtime") for line in lines] == [("cancelled", 0), ("cancelled", 3)]
    assert picked(totals, *SPLIT, "interruptions") == (100, 97, 0, 3, 0)
    assert gpu_seconds(totals) == (-8 * 3, 0)


def test_a_fault_in_a_moves_pause_counts_no_second_twice(job, report):
    job.start(0)
    job.steps(0, 0, 20)
    job.event(32, "node_lost", node="n1", ranks=NODES["n1"], struck_at=22)
    job.event(32, "move_cancelled", node="n2", to="n3", trigger="drain", pause_seconds=12)
    job.recover(35, 3, 20, 0)
    job.end(100)
    totals, lines = report(job)
    assert [picked(line, "downtime", "detection") for line in lines] == [(2, 0), (13, 10)]
    assert picked(totals, *SPLIT) == (100, 85, 0, 15)


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param({"event": "worker_fault", "node": "n1", "kind": "frozen"}, id="hang"),
        pytest.param(
            {"event": "node_lost", "node": "the node of ranks 0-3", "ranks": NODES["n1"]}, id="coordinator"
        ),
    ],
)
def test_where_nobody_saw_the_fault_strike_it_is_dated_by_the_last_step(job, report, fault):
    job.start(0)
    job.steps(0, 0, 50)
    job.event(80, "coordinator_changed", node="n2", term=3)
    job.event(81, **fault)
    job.steps(50, 50, 50)  # As a new coordinator hears it again.
    job.recover(85, 4.5, 50, 0)
    job.end(100)
    totals, (line,) = report(job)
    assert picked(line, "nodes", "detection", "downtime", "repeated") == (["n1"], 30, 34.5, 0.5)
    assert picked(totals, *SPLIT) == (100, 65, 0.5, 34.5)


def test_work_between_steps_is_repeated_and_no_part_of_a_coordinators_loss(job, report):
    job.start(0)
    job.steps(0, 0, 50)
    job.event(81, "node_lost", node="n1", ranks=NODES["n1"], struck_after=70)
    job.recover(85, 4, 50, 0)
    job.end(100)
    assert picked(report(job)[1][0], "detection", "repeated") == (11, 20)


def test_cold_restarts_repeat_all_since_the_checkpoint_but_no_pause_or_earlier_repeat(job, report):
    job.start(0, spares=["n3"])
    job.steps(5, 0, 70)
    job.move(77, 2, 70)
    job.steps(78, 71, 100)
    job.kill(107)
    job.recover(108, 1, None, None, "cold_restart")
    job.steps(120, 50, 80)
    job.event(150, "worker_failed", "rank 0 exited with status 1 on n1", node="n1")
    job.event(151, "restart", rung="cold_restart")
    job.steps(160, 25, 65)
    job.end(200)
    totals, (_, *lines) = report(job)
    assert [picked(line, "kind", "step", "steps_redone", "downtime", "repeated") for line in lines] == [
        ("killed", 50, 50, 13, 50),
        ("script", 25, 55, 10, 55),
    ]
    assert picked(totals, *SPLIT, "is_repeated_estimated") == (200, 70, 105, 25, False)
    assert gpu_seconds(totals) == (8 * 58, 4 * 200)


def test_a_second_fault_before_any_step_loses_nothing_more(job, report):
    job.start(0)
    job.steps(0, 0, 40)
    for time in (40, 45):
        job.kill(time)
        job.recover(time + 1, 1, None, None, "cold_restart")
    job.steps(55, 30, 75)
    job.end(100)
    totals, lines = report(job)
    assert [picked(line, "downtime", "repeated") for line in lines] == [(5, 10), (10, 0)]
    assert picked(totals, *SPLIT) == (100, 75, 10, 15)


@pytest.mark.parametrize(("has_steps", "downtime"), [(False, 2), (True, 12)], ids=["no library", "epochs"])
def test_a_cold_restart_to_an_unknown_step_is_estimated(tmp_path, report, has_steps, downtime):
    job = Written(tmp_path / "811", is_absolute=False)
    job.start(0)
    for began, time in ((0, 100), (106, 136)):
        if has_steps:
            job.steps(began, 0, time - began)
        job.kill(time)
        job.recover(time + 1, 1, None, None, "cold_restart")
    if has_steps:
        job.steps(142, 0, 50)
    job.end(200)
    totals, lines = report(job)
    # Half of the interval; then all since the restart, which is less.
    assert [line["repeated_seconds"] for line in lines] == [60, 30 if has_steps else 35]
    assert {picked(line, "steps_redone", "is_repeated_estimated") for line in lines} == {(None, True)}
    assert picked(totals, "downtime", "lost_no_progress", "gpu_hours_saved") == (downtime, 0, 0)


@pytest.mark.parametrize("has_ending", [True, False])
@pytest.mark.parametrize("resumed_at", [530, 531.1], ids=["in order", "overtaken by a step"])
def test_a_requeue_is_one_interruption_across_two_launches(job, report, has_ending, resumed_at):
    job.start(0, is_continuation=False)
    job.steps(0, 0, 100)
    job.event(110, "node_lost", node="n2", ranks=NODES["n2"], struck_at=100)
    job.event(118, "snapshot_stored", step=99)
    job.event(120, "requeue", rung="requeue", step=99)
    if has_ending:
        job.end(120, 75, "the job has been requeued")
    job.start(500, is_continuation=True)
    job.event(resumed_at, "resumed", step=99, rung="requeue")
    job.steps(531, 100, 168)
    job.end(600)
    totals, (line,) = report(job)
    downtime = min(resumed_at, 531) - 100
    assert picked(line, "outcome", "rung", "step", "steps_redone") == ("recovered", "requeue", 99, 1)
    assert picked(line, *PHASES, "queue") == (10, downtime - 18, 8, 0, 380)
    assert picked(totals, *SPLIT) == (600, 599 - downtime, 1, downtime)
    assert gpu_seconds(totals) == (8 * (60 - 1), 0)


def test_a_preempted_job_is_interrupted_though_nothing_has_failed(job, report):
    job.start(0)
    job.steps(0, 0, 50)
    job.event(51, "snapshot_stored", step=50)
    job.end(51, 1, "stopped by SIGTERM. To go on at step 50, run torchpass-run again")
    job.start(100, is_continuation=True)
    job.event(110, "resumed", step=50, rung="requeue")
    job.end(200)
    totals, (line,) = report(job)
    assert picked(line, "cause", "kind", "steps_redone") == ("stopped by SIGTERM", "job", 0)
    assert picked(totals, *SPLIT) == (200, 140, 1, 59)


def test_a_job_that_resumes_anothers_snapshot_counts_from_there(job, report):
    job.start(0, is_continuation=True)
    job.event(10, "resumed", step=5000, rung="requeue")
    job.kill(30)
    job.recover(31, 1, 5019, 1)
    job.end(50)
    totals, (_,) = report(job)
    assert picked(totals, *SPLIT) == (50, 48, 1, 1)


def test_the_time_between_unrelated_launches_is_nobodys(job, report):
    for began in (0, 1000):
        job.start(began, spares=["n3"], is_continuation=False)
        job.steps(began, 0, 100)
        job.end(began + 100)
    totals, lines = report(job)
    assert (lines, picked(totals, *SPLIT), gpu_seconds(totals)) == ([], (200, 200, 0, 0), (0, 800))


def test_a_killed_job_ends_with_its_last_sign_of_life(job, report):
    job.start(0, spares=["n3"])
    job.steps(0, 0, 70)
    totals, _ = report(job)
    assert (picked(totals, *SPLIT), gpu_seconds(totals)) == ((70, 70, 0, 0), (0, 280))

    job.event(95, "node_state_source")
    job.event(96, "node_flagged", node="n9")
    job.start(100, is_continuation=True)
    job.steps(110, 60, 100)
    job.end(150)
    totals, (line,) = report(job)
    assert picked(line, "rung", "steps_redone") == ("requeue", 10)
    assert picked(totals, *SPLIT) == (150, 100, 10, 40)


def test_a_killed_launch_that_shows_no_steps_has_lasted_until_its_last_status(job, report):
    job.event(0, "node_flagged", node="n9")
    job.start(5, is_continuation=True)
    job.start(1000, is_continuation=True, earlier_launch_seen_at=EPOCH + 305)
    job.end(1105)
    totals, (_,) = report(job)
    assert picked(totals, *SPLIT) == (1100, 345, 60, 695)


def test_a_loss_that_ends_the_job_counts_but_one_after_its_last_step_does_not(job, tmp_path, report):
    finished = Written(tmp_path / "812")
    for each, status in ((job, 75), (finished, 0)):
        each.start(0)
        each.event(50, "node_lost", node="n2", ranks=NODES["n2"], struck_at=40)
        each.end(55, status)
    totals, (line,) = report(job)
    assert picked(line, "outcome", "downtime") == ("ended", 15)
    assert picked(totals, "lost_no_progress_share", "gpu_hours_saved") == (0, 0)
    assert report(finished)[1] == []


def test_a_record_with_only_events_takes_the_pace_from_them(job, report):
    """As the first release wrote it."""
    job.start(0, spares=["n3"])
    job.event(10, "protected", level="live", spares=1)
    job.event(210, "node_lost", node="n2", ranks=NODES["n2"])
    job.recover(215, 5, 99, 1, to=["n3"], phases={"halt": 1, "transfer": 1, "prepare": 2, "reconnect": 1})
    job.event(315, "node_lost", node="n3", ranks=NODES["n2"])
    job.event(316, "snapshot_stored", step=149)
    job.event(317, "requeue", rung="requeue", step=149)
    job.start(400, is_continuation=True)
    job.event(415, "resumed", step=149, rung="requeue")
    job.end(500)
    totals, lines = report(job)
    assert [picked(line, "detection", "downtime", "repeated", "steps_redone") for line in lines] == [
        (None, 5, 2, 1),
        (None, 100, 0, None),
    ]
    assert picked(totals, *SPLIT, "is_repeated_estimated") == (500, 393, 2, 105, True)


def test_several_jobs_are_summed_and_failing_nodes_ranked(tmp_path, capsys):
    first, second = eventful(tmp_path / "811"), Written(tmp_path / "812")
    second.start(0, spares=["n3"])
    second.event(5, "node_set_aside", node="n3", signal="xid_79")
    for _ in NODES["n1"]:
        second.kill(10)
    second.recover(11, 1, 9, 0)
    second.kill(20)
    second.recover(21, 1, 18, 0)
    second.end(100)
    arguments = ("report", first.path, second.path, first.path)

    summary = json.loads(torchpass(capsys, *arguments, "--json"))

    assert picked(summary["totals"], "wall", "downtime", "interruptions", "lost_no_progress") == (
        500,
        23,
        5,
        4,
    )
    assert summary["failing_nodes"] == [
        {"node": "n1", "failures": 3, "kinds": {"killed": 3}, "jobs": ["811", "812"]},
        {"node": "n3", "failures": 2, "kinds": {"lost": 1, "health": 1}, "jobs": ["811", "812"]},
    ]
    assert "1 lost, 1 health" in torchpass(capsys, *arguments).partition("Nodes that keep failing")[2]


def test_a_node_that_fails_counts_once_whether_or_not_its_ranks_can_leave(job, capsys):
    job.start(0, spares=["n3", "n4", "n4.815"])
    job.event(5, "node_flagged", node="n3", flag="fail")
    job.event(6, "node_flagged", node="n4", flag="drain")
    job.event(7, "node_lost", node="n4.815")
    for node in ("n1", "n2"):
        job.event(10, "move_impossible", node=node, trigger="health")
    job.event(15, "node_cleared", node="n4")
    job.move(20, 1, 19, to="n4", trigger="health")
    job.end(100)

    failing = json.loads(torchpass(capsys, "report", job.path, "--json"))["failing_nodes"]

    kinds = {"n1": {"health": 1}, "n2": {"health": 1}, "n3": {"fail": 1}, "n4": {"lost": 1}}
    assert {each["node"]: each["kinds"] for each in failing} == kinds


def test_each_launch_pays_for_spares_of_its_own_size(job, report):
    job.start(0, nodes={"n1": [0]}, spares=["n3"])
    job.end(3600)
    job.start(4000)
    job.end(5000)
    assert report(job)[0]["gpu_hours_idle"] == 1
