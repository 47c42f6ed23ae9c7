"""The site's file, pyslurm and sinfo as sources of node states. Slurm's commands are replayed."""

import json
import os
import subprocess
import sys
import time

import pytest

from support.paths import RECORDINGS
from torchpass_launcher.protocol.scheduler import SchedulerError
from torchpass_launcher.scheduler import node_states
from torchpass_launcher.scheduler.node_states import StateFile
from torchpass_launcher.scheduler.slurm import Slurm

RECORDED = json.loads((RECORDINGS / "slurm_commands.json").read_text())["commands"]
NODES = ["n1", "n2", "n3", "n4", "n5"]
ABORTING_PYSLURM = "import os; os.write(2, b'fatal: no plugin'); os._exit(1)"


@pytest.fixture
def slurm(mocker):
    """Answers as in its `scene`, and lists the programs that were `asked`."""
    real_run, slurm = subprocess.run, mocker.Mock(scene="healthy", asked=[])

    def answer(command, **options):
        if command[0] == sys.executable:
            return real_run(command, **options)
        if command == ["scontrol", "--version"]:
            return subprocess.CompletedProcess(command, 0, b"slurm-wlm 22.05.8\n", b"")
        slurm.asked.append(command[0])
        call = next(call for call in RECORDED[slurm.scene]["calls"] if call["command"][0] == command[0])
        output = os.fsencode(call["stdout"]), os.fsencode(call["stderr"])
        return subprocess.CompletedProcess(command, call["status"], *output)

    mocker.patch("subprocess.run", side_effect=answer)
    return slurm


@pytest.fixture
def install_pyslurm(tmp_path, monkeypatch):
    def install(version):
        (tmp_path / "pyslurm.py").write_text(ABORTING_PYSLURM)
        (tmp_path / f"pyslurm-{version}.dist-info").mkdir()
        (tmp_path / f"pyslurm-{version}.dist-info/METADATA").write_text(
            f"Name: pyslurm\nVersion: {version}\n"
        )
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    return install


def remarks(scheduler):
    return [remark.text for remark in scheduler.take_remarks()]


@pytest.mark.parametrize(
    ("version", "cause"),
    [("25.11.2", "does not match slurm-wlm 22.05.8"), ("22.5.1", "no plugin")],
    ids=["another_release", "aborts"],
)
def test_any_other_pyslurm_costs_one_line(slurm, install_pyslurm, version, cause):
    install_pyslurm(version)
    scheduler = Slurm("1", 0)
    assert scheduler.poll(NODES) == scheduler.poll(NODES) == {}
    [line] = remarks(scheduler)
    assert line.startswith("node states come from sinfo") and cause in line
    assert slurm.asked.count("sinfo") == 2


def test_pyslurm_is_not_blamed_for_a_dead_controller(slurm, install_pyslurm):
    install_pyslurm("22.5.1")
    scheduler, slurm.scene = Slurm("1", 0), "controller_down"
    with pytest.raises(SchedulerError, match="Unable to contact"):
        scheduler.poll(NODES)
    assert remarks(scheduler) == []


def test_the_published_file_gives_the_flags_that_a_poll_would(slurm, tmp_path, mocker):
    slurm.scene, path = "flagged", tmp_path / "nodes.json"
    mocker.patch("time.time", return_value=RECORDED["flagged"]["time"])
    polled = Slurm(RECORDED["job_id"], 86400).poll(NODES)
    node_states.publish(path)
    slurm.asked.clear()

    assert Slurm(RECORDED["job_id"], 86400, StateFile(str(path), 60)).poll(NODES) == polled
    assert {flag.kind for flag in polled.values()} == {"drain", "fail", "reboot", "maintenance"}
    assert slurm.asked == ["squeue"]
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"time": 0}, "not written in the last 60 s"),
        ({"time": time.time() + 1e6}, "not written in the last 60 s"),
        ({"nodes": {}}, "does not list n1"),
        ({"version": 2}, "is not what"),
    ],
)
def test_slurm_is_polled_for_as_long_as_the_file_is_of_no_use(slurm, tmp_path, change, cause):
    path = tmp_path / "nodes.json"
    node_states.publish(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    scheduler = Slurm("1", 0, StateFile(str(path), 60))
    slurm.asked.clear()

    assert scheduler.poll(NODES) == scheduler.poll(NODES) == {}
    assert slurm.asked.count("sinfo") == 2
    assert len([line for line in remarks(scheduler) if cause in line]) == 1

    node_states.publish(path)
    slurm.asked.clear()
    assert (scheduler.poll(NODES), slurm.asked) == ({}, [])


def test_a_file_that_never_answers_is_given_up(slurm, tmp_path, monkeypatch):
    monkeypatch.setattr(node_states, "PATIENCE", 0.01)
    os.mkfifo(path := tmp_path / "stalled")
    scheduler = Slurm("1", 0, StateFile(str(path), 60))

    assert scheduler.poll(NODES) == {}
    assert "does not answer" in remarks(scheduler)[0]
    path.write_bytes(b"")  # Frees the reader.
