import dataclasses
import json

import pytest

from support.paths import RECORDINGS
from torchpass_launcher.assignment import HeldGpus
from torchpass_launcher.errors import UsageError
from torchpass_launcher.scheduler.allocation import Allocation, Step
from torchpass_launcher.scheduler.srun import srun_command

ENV = json.loads((RECORDINGS / "slurm_environments.json").read_text())["environments"]


@pytest.fixture(autouse=True)
def has_terminal(mocker):
    mocker.patch("torchpass_launcher.scheduler.allocation.os.getpid", return_value=1)
    return mocker.patch("torchpass_launcher.scheduler.allocation._has_terminal", return_value=True)


def srun_for(env, extra_args=(), **changes):
    allocation = dataclasses.replace(Allocation.from_environment(env), **changes)
    return srun_command(allocation, env, list(extra_args), ["agent"], HeldGpus())


def test_there_is_no_allocation_outside_slurm():
    assert Allocation.from_environment({"SLURM_CONF": "/etc/slurm/slurm.conf"}) is None


def test_a_batch_script_sees_the_job_and_no_step():
    env = ENV["batch"]
    assert Allocation.from_environment(env) == Allocation(env["SLURM_JOB_ID"], 0, ["n1", "n2", "n3"])


def test_a_requeued_job_counts_its_restarts():
    assert Allocation.from_environment(ENV["batch"] | {"SLURM_RESTART_COUNT": "2"}).restart_count == 2


@pytest.mark.parametrize("place", ["salloc", "interactive_step", "batch_from_step"])
def test_these_are_not_steps(place):
    allocation = Allocation.from_environment(ENV[place])
    assert (allocation.step, allocation.inside_step) == (None, False)


def test_the_batch_step_of_newer_slurm_is_not_a_step():
    assert not Allocation.from_environment(ENV["batch"] | {"SLURM_STEP_ID": "-5"}).inside_step


def test_a_task_sees_its_step():
    allocation = Allocation.from_environment(ENV["step"])
    assert allocation.step == Step("0", ["n1", "n2", "n3"], "n2", tasks=3, most_tasks_per_node=1)
    assert allocation.inside_step


def test_several_tasks_on_a_node_are_counted():
    step = Allocation.from_environment(ENV["crowded_step"]).step
    assert (step.tasks, step.most_tasks_per_node) == (5, 4)


def test_a_pty_shell_starts_its_own_overlapping_step():
    assert Allocation.from_environment(ENV["pty_shell"]).step is None
    argv, env = srun_for(ENV["pty_shell"])
    assert "--overlap" in argv
    assert "SLURM_PTY_PORT" not in env


def test_a_pty_port_without_a_terminal_was_only_inherited(has_terminal):
    has_terminal.return_value = False
    assert Allocation.from_environment(ENV["pty_shell"]).step.node == "n1"


def test_a_heterogeneous_job_is_refused():
    with pytest.raises(UsageError, match="heterogeneous"):
        Allocation.from_environment(ENV["heterogeneous"])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SLURM_JOB_ID", "../x"),
        ("SLURM_JOB_NODELIST", ""),
        ("SLURM_JOB_NODELIST", ","),
        ("SLURM_JOB_NODELIST", "n[1-\n"),
        ("SLURM_RESTART_COUNT", "-1"),
        ("SLURM_STEP_ID", "batch"),
        ("SLURM_STEP_TASKS_PER_NODE", "1x3"),
        ("SLURMD_NODENAME", ""),
    ],
)
def test_a_damaged_variable_is_named_in_one_line(name, value):
    with pytest.raises(UsageError, match=name) as refusal:
        Allocation.from_environment(ENV["step"] | {name: value})
    assert "\n" not in str(refusal.value)


def test_srun_gives_one_task_a_node_what_was_asked_for_several():
    argv, env = srun_for(ENV["batch"] | {"MINE": "kept"}, ["--mpi=none", "wrapper"])

    assert " ".join(argv) == (
        "srun --nodes=3 --ntasks=3 --ntasks-per-node=1 --no-kill -K0 --wait=0 "
        "--cpus-per-task=4 --export=ALL --gpus=6 --mpi=none wrapper agent"
    )
    assert env["MINE"] == "kept"
    assert not env.keys() & {"SLURM_NTASKS", "SLURM_CPUS_PER_TASK", "SLURM_GPUS_PER_TASK"}


def test_srun_names_no_cpu_count_for_unequal_nodes():
    argv, _ = srun_for(ENV["unequal_batch"])
    assert "--cpu-bind=none" in argv
    assert not any(argument.startswith("--cpus-per-task") for argument in argv)


def test_one_worker_that_runs_out_of_memory_does_not_end_the_step():
    assert srun_for(ENV["batch"] | {"SLURM_OOM_KILL_STEP": "1"})[1]["SLURM_OOM_KILL_STEP"] == "0"


def test_srun_keeps_the_gpu_model():
    argv, _ = srun_for(ENV["batch"] | {"SLURM_GPUS_PER_TASK": "h100:1"})
    assert "--gpus=h100:6" in argv


@pytest.mark.parametrize(
    ("per_task", "option"),
    [
        ("gres/gpu=1", "--gpus=6"),
        ("gres/gpu:1", "--gpus=6"),
        ("gres/gpu", "--gpus=6"),
        ("cpu=2,gres/gpu:h100=2,gres/nic=1", "--gpus=h100:12"),
        ("gres/gpu:1g.10gb:1", "--gpus=1g.10gb:6"),
        ("cpu:2", None),
        ("gres/gpumem=10", None),
    ],
)
def test_srun_reads_gpus_per_task_as_newer_releases_give_it(per_task, option):
    env = {name: value for name, value in ENV["batch"].items() if name != "SLURM_GPUS_PER_TASK"}
    argv, _ = srun_for(env | {"SLURM_TRES_PER_TASK": per_task})
    assert next((each for each in argv if each.startswith("--gpus")), None) == option


def test_tasks_started_after_a_release_see_the_smaller_job():
    argv, env = srun_for(ENV["batch"], job_nodes=["n1", "n3"])
    assert {"--nodes=2", "--ntasks=2", "--nodelist=n1,n3", "--gpus=4"} <= set(argv)
    assert Allocation.from_environment(env).job_nodes == ["n1", "n3"]
