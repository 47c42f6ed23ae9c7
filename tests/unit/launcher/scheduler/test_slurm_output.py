"""The Slurm scheduler against a replay of what the real commands printed."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from support.paths import RECORDINGS
from torchpass_launcher.protocol.scheduler import NodeFlag, Scheduler, SchedulerError
from torchpass_launcher.scheduler import commands
from torchpass_launcher.scheduler.jobs import read_job
from torchpass_launcher.scheduler.slurm import Slurm
from torchpass_launcher.scheduler.srun import current_nodes

RECORDED = json.loads((RECORDINGS / "slurm_commands.json").read_text())["commands"]
JOB_ID = RECORDED["job_id"]
NODES = ["n1", "n2", "n3", "n4", "n5"]


@pytest.fixture
def replay(mocker):
    def start(scene, seconds_later=0, calls=None):
        pending = iter(calls or RECORDED[scene]["calls"])

        def answer(command, **options):
            call = next(pending)
            assert command == call["command"], "the command has changed: record it again"
            output = os.fsencode(call["stdout"]), os.fsencode(call["stderr"])
            return subprocess.CompletedProcess(command, call["status"], *output)

        clock = mocker.patch("torchpass_launcher.scheduler.slurm.time.time")
        clock.return_value = RECORDED[scene]["time"] + seconds_later
        return mocker.patch("subprocess.run", side_effect=answer)

    return start


def test_a_healthy_job_costs_two_commands(replay):
    run = replay("healthy")
    assert Slurm(JOB_ID, 600).poll(NODES) == {}
    assert run.call_count == 2


def test_node_states_become_flags(replay):
    replay("flagged")
    assert Slurm(JOB_ID, 600).poll(NODES) == {
        "n2": NodeFlag("drain", "Xid 48 | gpu=0\nsecond line \ufffd"),
        "n3": NodeFlag("fail", "ECC"),
        "n4": NodeFlag("reboot", "kernel"),
    }


@pytest.mark.parametrize(("minutes_later", "flagged"), [(15, False), (25, True), (35, True), (45, False)])
def test_maintenance_is_flagged_from_its_lead_to_its_end(replay, minutes_later, flagged):
    replay("flagged", seconds_later=60 * minutes_later)
    assert ("n5" in Slurm(JOB_ID, 600).poll(NODES)) == flagged


def test_maintenance_after_the_job_is_ignored_and_a_nodes_state_comes_first(replay):
    replay("flagged")
    kinds = {node: flag.kind for node, flag in Slurm(JOB_ID, 86400).poll(NODES).items()}
    assert kinds == {"n2": "drain", "n3": "fail", "n4": "reboot", "n5": "maintenance"}


def test_a_reservation_says_when_it_starts(replay):
    replay("flagged", seconds_later=60 * 25)
    flag = Slurm(JOB_ID, 600).poll(NODES)["n5"]
    assert flag.can_wait and 280 < flag.starts_in <= 300


def test_release_is_one_update_that_spares_the_batch_host(replay):
    run = replay("release")
    kept = Slurm(JOB_ID, 0).release(["n1", "n2", "n3"])

    assert list(kept) == ["n1"]
    assert "25.11.6" in kept["n1"]
    [update] = [call.args[0] for call in run.call_args_list if "update" in call.args[0]]
    assert update[-1] == "nodelist=n1,n4,n5"


def test_a_refusal_is_the_reason_and_a_node_already_gone_is_released(replay):
    replay("second_release")
    kept = Slurm(JOB_ID, 0).release(["n3", "n4"])

    assert list(kept) == ["n4"]
    assert kept["n4"].startswith("scontrol failed: Job update not available")


def test_an_update_that_changed_nothing_is_not_believed(replay):
    before, update, _ = RECORDED["release"]["calls"]
    replay("release", calls=[before, update, before])
    assert "still holds" in Slurm(JOB_ID, 0).release(["n2", "n3"])["n2"]


def test_a_job_is_looked_up_by_id(replay):
    before, _, after = RECORDED["release"]["calls"]
    replay("release", calls=[before, after])
    assert read_job(JOB_ID).work_dir == Path("/mini/home")
    assert current_nodes(JOB_ID) == ["n1", "n4", "n5"]


def test_a_dead_controller_is_an_error_in_one_line(replay):
    replay("controller_down")
    with pytest.raises(SchedulerError, match=r"\Asinfo failed: .*Unable to contact slurm controller.*\Z"):
        Slurm(JOB_ID, 0).poll(NODES)


def test_a_command_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr(commands, "DEADLINE", 0.1)
    with pytest.raises(SchedulerError, match="no answer"):
        commands.run(["sleep", "1000"])


def test_without_slurms_commands_nothing_can_be_asked(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))

    assert current_nodes(JOB_ID) is None
    with pytest.raises(SchedulerError, match="cannot run sinfo"):
        Slurm(JOB_ID, 0).poll(NODES)


def test_outside_slurm_nothing_is_flagged_or_kept():
    assert Scheduler().poll(NODES) == Scheduler().release(NODES) == {}
