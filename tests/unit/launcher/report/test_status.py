"""`torchpass status`: what the job would survive, its step, and how far its record can be trusted."""

import json
import sys
import time
from unittest import mock

import pytest
from msgspec.structs import replace

from support.formed_job import job_with
from support.records import (
    EPOCH,
    NO_SLURM,
    NODES,
    REQUEUEABLE,
    Written,
    eventful,
    picked,
    publish_status,
    torchpass,
)
from torchpass_hpc.wire import messages as m
from torchpass_launcher.agent.leader import monitor
from torchpass_launcher.agent.leader.monitor import StepRate
from torchpass_launcher.cli.main import main
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator import health, survivability
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.scheduler import NodeFlag, SchedulerError
from torchpass_launcher.report import registry
from torchpass_launcher.report.record import read_record
from torchpass_launcher.scheduler import srun
from torchpass_launcher.statedir.status_file import read_status

FORGOTTEN = SchedulerError("squeue failed: slurm_load_jobs error: Invalid job id specified")


def rungs(job, queried=REQUEUEABLE):
    found = survivability.survivability_of(job, queried)
    return found.drain.rung, found.worker_failure.rung, found.node_loss.rung


def publish(state_dir, when, job=None, **changes):
    publish_status(state_dir, job, id="811", time=when, step_began=when, stale_after=40.0, **changes)


@pytest.fixture(autouse=True)
def alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)


@pytest.fixture
def status(capsys):
    return lambda *arguments: json.loads(torchpass(capsys, "status", "--json", *arguments))


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ({}, ("live_swap", "live_swap", "live_swap")),
        ({"level": "restart"}, ("warm_restart", "warm_restart", "warm_restart")),
        ({"slots": 1}, ("live_swap", "warm_restart", "warm_restart")),
        ({"level": "absent"}, (None, "cold_restart", "cold_restart")),
        ({"level": "refused"}, (None, "cold_restart", "cold_restart")),
        ({"spares": 0}, (None, "live_swap", "requeue")),
        ({"spares": 0, "requeues": 3}, (None, "live_swap", None)),
    ],
    ids=str,
)
def test_what_a_job_would_survive(layout, expected):
    assert rungs(job_with(**layout)) == expected


def test_with_no_snapshots_only_a_drain_is_live():
    job = job_with()
    job.snapshots.stale_slots.add(1)
    assert rungs(job) == ("live_swap", "cold_restart", "cold_restart")


def test_a_drained_spare_or_one_with_other_gpus_is_no_cover():
    job = job_with(spares=2)
    job.nodes["n3"].flag = NodeFlag("drain", "fan swap")
    for name, model in (("n1", "H100"), ("n2", "H100"), ("n4", "A100")):
        job.nodes[name].health = p.Health(model=model)
    assert rungs(job, e.JobQueried(None)) == (None, "live_swap", None)
    drained = survivability.nodes_of(job)[2]
    assert (drained.role, drained.health, drained.note) == ("vacated", "flagged", 'is draining ("fan swap")')


def test_the_rate_leaves_out_pauses_and_a_lagging_rank_is_no_failed_attempt():
    gauge = StepRate()
    reports = [("n1", 0, 0), ("n1", 10, 5), ("n2", 9, 5.1), ("n1", 10, 5), ("n2", 20, 10)]
    taken = [gauge.take(node, m.Progress(step, when, True)) for node, step, when in reports]
    assert (taken, gauge.steps_per_second) == ([True, True, False, False, True], 2)
    gauge.restart(100)
    assert gauge.take("n3", m.Progress(5, 101, True)) and gauge.take("n3", m.Progress(8, 102, True))
    assert gauge.steps_per_second == 3


def test_a_running_job_by_its_id_or_by_none_and_then_stale(tmp_path, status, capsys):
    job = Written(tmp_path / "elsewhere")
    job.start(0)
    registry.remember("811", job.path)
    publish(job.path, time.time())
    assert picked(status("811"), "version", "state", "is_stale", "step") == (1, "training", False, 4120)
    shown = torchpass(capsys, "status")
    assert "4120, at 4.00 s a step" in shown and "If a node is lost     a live swap" in shown

    publish(job.path, time.time() - 41)
    assert picked(status("811"), "state", "is_stale", "step", "survives") == ("stale", True, 4120, None)
    assert "stale: no news for 41." in torchpass(capsys, "status", "811")


def test_no_job_is_an_error(capsys):
    assert "no job of yours is on record" in torchpass(capsys, "status", status=2)


def test_a_finished_job_is_told_from_its_events_alone_and_ends_a_watch(tmp_path, status):
    found = status(eventful(tmp_path / "811").path, "--watch")
    assert picked(found, "state", "exit_status", "is_stale", "step") == ("finished", 0, False, 366)
    assert [picked(node, "name", "role", "ranks") for node in found["nodes"]] == [
        ("n1", "training", NODES["n1"]),
        ("n2", "released", []),
        ("n3", "lost", []),
        ("n4", "training", NODES["n2"]),
    ]


def test_a_requeued_job_waits_starts_again_and_fails_to_form(tmp_path, status):
    job = Written(tmp_path / "811")
    job.start(0)
    publish(job.path, EPOCH + 9)
    job.event(10, "requeue", rung="requeue")
    job.end(11, 75, "the job has been requeued")
    assert picked(status(job.path), "state", "is_stale") == ("requeued", False)

    publish(job.path, time.time(), coordinating_since=EPOCH + 100, phase="starting", survives=None)
    job.event(101, "node_state_source")
    assert picked(status(job.path), "state", "exit_status") == ("starting", None)

    job.end(200, 75, "only 1 of 2 training nodes joined")
    assert picked(status(job.path), "state", "reason") == ("failed", "only 1 of 2 training nodes joined")


@pytest.mark.parametrize("has_said_so", [True, False], ids=["ended", "killed by the requeue"])
def test_a_requeued_job_that_leaves_the_queue_has_stopped(has_said_so, tmp_path, capsys, mocker):
    mocker.patch("torchpass_launcher.cli.status._SLURM_INTERVAL", 0)
    mocker.patch("torchpass_launcher.cli.status._INTERVAL", 0)
    job = Written(tmp_path / "811")
    job.start(0)
    job.event(9, "node_lost", node="n2", ranks=NODES["n2"])
    job.event(10, "requeue", rung="requeue")
    if has_said_so:
        job.end(11, 75, "the job has been requeued")

    answers = [NO_SLURM, [["811", "PENDING"], ["812", "CANCELLED"]], [["811", "CANCELLED"]]]
    lines = torchpass(capsys, "status", job.path, "--json", "--watch", squeue=answers).splitlines()
    assert [json.loads(line)["state"] for line in lines] == ["requeued", "stopped"]
    assert "has left Slurm's queue" in torchpass(capsys, "status", job.path, squeue=FORGOTTEN)
    (summary,) = json.loads(torchpass(capsys, "report", job.path, "--json", squeue=FORGOTTEN))["jobs"]
    assert [summary["state"], *(each["outcome"] for each in summary["interruptions"])] == ["stopped", "ended"]


def test_a_watch_of_a_killed_job_ends_once_slurm_has_done_with_it(tmp_path, capsys):
    job = Written(tmp_path / "811")
    job.start(0)
    assert "stale" in torchpass(capsys, "status", job.path, "--watch", squeue=[[["811", "NODE_FAIL"]]])


def test_the_record_is_not_read_again_while_the_ranks_wait(tmp_path, mocker):
    job, reading = Written(tmp_path / "811"), mocker.spy(monitor, "History")
    writer, counts = monitor.Publisher(job.path, "811", None, pytest.fail), []
    for phase in ("recovering", "recovering", "moving", "training"):
        job.event(0, "notice")
        publish(job.path, EPOCH, phase=phase)
        writer.publish(read_status(job.path))
        counts.append(reading.call_count)
    assert counts == [1, 1, 1, 2]


def test_a_large_job_fits_on_a_screen(tmp_path, capsys):
    job, large = Written(tmp_path / "811"), job_with(slots=2040, spares=8)
    job.start(0)
    large.nodes["n700"].flag = NodeFlag("drain", "fan swap")
    publish(job.path, time.time(), large)
    rows = [
        line.split() for line in torchpass(capsys, "status", job.path).splitlines() if line.startswith("n")
    ]
    assert [row[:6] for row in rows] == [
        ["n1", "to", "n699", "(699)", "training", "0-698"],
        ["n700", "training", "699", "flagged", "is", "draining"],
        ["n701", "to", "n2040", "(1340)", "training", "700-2039"],
        ["n2041", "to", "n2048", "(8)", "spare", "ok"],
    ]


@pytest.mark.parametrize(
    ("given", "site", "is_covered"),
    [
        ("--no-kill -K0 --wait=0", "KillOnBadExit = 1\nWaitTime = 30 sec", True),
        ("-N 3 -k", "", True),
        ("", "", False),
        ("--no-kill -K", "", False),
        ("--no-kill -W 20", "", False),
        ("--no-kill", "KillOnBadExit = 1", False),
    ],
)
def test_an_srun_that_dies_with_a_node_leaves_no_cover(given, site, is_covered, mocker):
    line = f"srun {given} torchpass-run train.py --no-kill --wait 5"
    mocker.patch.object(srun, "_own_srun", return_value=srun._Srun(1, line.split()))
    mocker.patch.object(srun.commands, "run", return_value=site)
    job = job_with()
    job.nodes["n1"].hello = replace(job.nodes["n1"].hello, loss_hazard=srun.hazards({}).of_loss)
    assert rungs(job) == ("live_swap", "live_swap", "live_swap" if is_covered else None)


def test_a_straggler_or_a_node_with_unwatched_gpus_is_not_shown_as_well():
    job = job_with(slots=3, spares=0)
    for node, pace in zip(job.nodes.values(), (1.0, 9.0, 1.0), strict=True):
        node.pace = pace
    job.nodes["n3"].health = p.Health(gaps=("GPUs are not watched: Unknown Error",), has_gpus=True)
    for job.now in (0.0, 600.0):
        health.find_stragglers(job)
    assert [node.health for node in survivability.nodes_of(job)] == ["ok", "warning", "unknown"]


def test_an_arrays_task_is_found_by_the_id_that_squeue_shows(tmp_path, status, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "808")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "3")
    registry.remember("811", eventful(tmp_path / "811").path)
    assert status("808_3")["job"] == status("811")["job"] == "811"


@pytest.mark.parametrize("command", ["status", "report"])
def test_a_state_directory_that_a_later_job_has_used_is_said_to_be(command, tmp_path, capsys):
    record = eventful(tmp_path / "811")
    record.event(1000, "job_started", job="812", nodes=NODES)
    for job in ("811", "812"):
        registry.remember(job, record.path)
        with mock.patch.object(sys, "argv", ["torchpass", command, job]), pytest.raises(SystemExit):
            main()
        assert ("job 812 has since used" in capsys.readouterr().err) == (job == "811")


def test_on_a_terminal_a_watch_redraws_in_place_until_the_job_ends(tmp_path, capsys, mocker, monkeypatch):
    job = Written(tmp_path / "811")
    job.start(0)
    publish(job.path, time.time())
    monkeypatch.setenv("TERM", "xterm")
    mocker.patch("rich.console.Console.is_terminal", True)
    mocker.patch("time.sleep", side_effect=lambda _: job.end(10))

    first, erased, rest = torchpass(capsys, "status", job.path, "--watch").partition("\x1b[2K")

    assert erased and "If a node is lost" in first and "finished" not in first
    assert "finished, with status 0" in rest


@pytest.mark.parametrize(
    ("reason", "ended_by", "state"), [("halted", "signal", "stopped"), ("stopped by a bug", "", "failed")]
)
def test_the_state_does_not_depend_on_how_the_ending_is_worded(tmp_path, reason, ended_by, state):
    (job := Written(tmp_path)).start(0)
    job.event(10, "job_ended", reason, status=1, ended_by=ended_by)
    assert read_record(job.path).state == state
