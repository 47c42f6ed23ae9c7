"""Each tracker ends with one run that has torchrun's points, whatever has happened to the rank that logs."""

import os
import subprocess
import sys

import h5py
import pytest

from frameworks.cases import Case
from support.agents import kill_agents, lose_while_held
from support.local_job import site_settings
from support.tracked import OFFLINE, mlflow_models, tracked
from torchpass_hpc.search.codecs.variables import Roots
from torchpass_hpc.search.script_state import ScriptState

CASES = {
    "plain": Case("tracked_loop"),
    "library": Case("tracked_loop", "library database"),
    "begun-in-a-step": Case("tracked_loop", "late"),
    "lightning": Case("lightning_fit", "trackers"),
    "huggingface": Case("hf_trainer", "trackers"),
}


def assert_same_points(job, expected):
    wanted = tracked(expected.directory)
    assert all(wanted.values())
    assert tracked(job.directory) == wanted
    assert mlflow_models(job.directory) == mlflow_models(expected.directory)


def rungs(job):
    return [
        event["rung"] for event in job.events() if event["event"].endswith(("move_finished", "y_finished"))
    ]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_kills_a_move_and_a_lost_node(train, reference, case):
    job = train(case, holds=[6, 9], spares=2, TEST_FAULTS="1:2:forward:SIGKILL 0:4:forward:SIGKILL")
    job.wait_for(lambda: len(rungs(job)) == 2, "two recoveries", 480)
    assert job.migrate("n1").returncode == 0
    lose_while_held(job, "n3")

    assert job.wait() == 0
    assert rungs(job) == ["live_swap"] * 4 and len(job.results.processes(0)) > 2
    assert_same_points(job, reference(case))


def test_warm_restarts_that_repeat_many_steps(train, reference, tmp_path):
    case, settings = CASES["plain"], site_settings(tmp_path, recovery={"live_swap": False})
    faults = "0:4:forward:SIGKILL 1:8:forward:SIGKILL"
    job = train(case, holds=[], options=["--snapshot-every", 5], TEST_FAULTS=faults, **settings)

    assert job.wait() == 0
    assert rungs(job) == ["warm_restart"] * 2 and job.events("recovery_finished")[0]["steps_redone"] > 3
    assert not list(job.state_dir.rglob("wandb-*"))
    assert_same_points(job, reference(case))


def test_a_wandb_run_whose_journal_is_lost_goes_on_in_a_folder_that_is_named(train):
    job = train(CASES["plain"], holds=[4], TEST_FAULTS="0:6:forward:SIGKILL")
    job.wait_until_held()
    [journal] = job.state_dir.rglob("wandb-*")
    journal.unlink()
    job.let_go()

    assert job.wait() == 0 and rungs(job) == ["live_swap"]
    first, second = job.directory.rglob("run-*.wandb")
    assert first.name == second.name
    assert sum(f"a second folder, {each.parent}," in job.stderr for each in (first, second)) == 1


def test_a_job_that_resumes_a_stored_snapshot(train, reference):
    case, options = CASES["plain"], ["--snapshot-every", 5]
    first = train(case, holds=[7], spares=0, options=options)
    first.wait_until_held()
    kill_agents(first, "n1")
    first.let_go()
    assert first.wait() == 75
    assert [event["step"] for event in first.events("snapshot_stored")] == [6]  # An epoch begins there.

    second = train(case, holds=[], spares=0, options=[*options, "--resume", first.state_dir])
    assert second.wait() == 0 and [event["step"] for event in second.events("resumed")] == [6]
    assert_same_points(second, reference(case))


def run_beside_adapter(folder, code):
    """In a process of its own, since an adapter patches its tracker for good."""
    context = "from torchpass_hpc.trackers.base import TrackerContext\ncontext = TrackerContext(False, print)"
    env = os.environ | OFFLINE | {"MLFLOW_TRACKING_URI": f"sqlite:///{folder}/db"}
    command = [sys.executable, "-c", f"{context}\n{code}"]
    return subprocess.run(command, cwd=folder, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_a_rare_metric_is_logged_once_though_the_replay_fails_before_it(tmp_path):
    code = """
import mlflow, mlflow.tracking._tracking_service.client as client
from torchpass_hpc.trackers.mlflow import MLflow
adapter, run = MLflow(context, client), mlflow.start_run()
first = adapter.capture()
mlflow.log_metric("accuracy", 0.5, step=400, timestamp=first["at"] + 1)
adapter.restore(first)
adapter.restore(adapter.capture())
mlflow.log_metric("accuracy", 0.5, step=400)
print([each.step for each in mlflow.MlflowClient().get_metric_history(run.info.run_id, "accuracy")])
"""
    assert run_beside_adapter(tmp_path, code).splitlines()[-1] == "[400]"


def test_a_survivor_cannot_return_to_a_wandb_run_that_it_has_finished(tmp_path):
    code = """
import pytest, wandb
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.trackers.wandb import Wandb
adapter, run = Wandb(context, wandb), wandb.init()
adapter.restore(saved := adapter.capture())
run.finish()
adapter.restore(adapter.capture())
print(pytest.raises(Refusal, adapter.restore, saved).value)
"""
    assert "has been finished since the snapshot" in run_beside_adapter(tmp_path, code)


@pytest.mark.parametrize("mode", ["r", "a"])
def test_an_hdf5_file_that_is_kept_open_for_writing_is_refused_by_name(tmp_path, mode):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file["losses"] = [0.0]
    with h5py.File(tmp_path / "log.h5", mode) as file:
        kept = {"losses": file["losses"]}
        program = ScriptState(lambda: Roots(kept))
        program.end_setup([])
        assert program.prepare() == (mode == "r")
    assert ("log.h5 open for writing" in program.obstacle) == (mode == "a")
