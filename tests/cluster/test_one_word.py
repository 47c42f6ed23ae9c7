"""A batch script as TorchTitan's users write it, in which only `torchrun` has become `torchpass-run`."""

import signal

import pytest

from support.slurm_training import SlurmTraining
from support.training import SCRIPTS

pytestmark = pytest.mark.nodes(2)

SCRIPT = "transparent/trainer_class.py"
ENV = {"PYTHONPATH": f"{SCRIPTS}:{SCRIPTS}/transparent"}
BATCH_SCRIPT = """#!/bin/bash
#SBATCH --job-name=multi_node
#SBATCH --ntasks=2
#SBATCH --nodes=2
#SBATCH --cpus-per-task=2

hosts=( $(scontrol show hostnames $SLURM_JOB_NODELIST) )
head_ip=$(srun --nodes=1 --ntasks=1 -w "${hosts[0]}" hostname --ip-address)
export PYTHONFAULTHANDLER=1

srun torchrun --nnodes 2 --nproc_per_node 1 --rdzv_id 101 --rdzv_backend c10d \\
    --rdzv_endpoint "$head_ip:29500" -m trainer_class
"""


def submit(cluster, *options):
    """Returns with the ranks held at step 6. The interval between snapshots is the default."""
    batch_script = cluster.write("train.sbatch", BATCH_SCRIPT.replace("torchrun", "torchpass-run"))
    env = ENV | {"TORCHPASS_SNAPSHOT_EVERY": ""}
    job = SlurmTraining(cluster, batch_script, *options, script=SCRIPT, features="", holds=[6], env=env)
    job.wait_until_held()
    job.wait_for_event("protected")
    return job


def test_it_survives_a_killed_worker_and_its_log_says_what_would_add_more(cluster, reference):
    job = submit(cluster)
    stacks = cluster.run(["torchpass", "stacks", job.id]).stdout
    assert "trainer_class.py" in stacks and all(f"pid {job.worker(rank).pid}" in stacks for rank in (0, 1))

    job.fail_by(lambda: job.worker(1).kill(signal.SIGKILL))
    assert job.wait() == "COMPLETED"

    assert [event["kind"] for event in job.events("worker_fault")] == ["killed"]
    assert job.recoveries() == [("live_swap", [1], [])]
    job.results.assert_identical_but_for_repeats(reference("", SCRIPT, 2, **ENV), 7)
    [line] = job.lines("torchpass: protected by a live swap: a failed worker costs")
    assert "a preempted or requeued job goes on" in line and "--spares 1" in line
    assert not job.events("unprotected")


@pytest.mark.long
@pytest.mark.slurm_conf(
    "PreemptType=preempt/partition_prio",
    "PreemptMode=requeue",
    "KillWait=30",
    "PartitionName=low Nodes=ALL PriorityTier=0",
)
@pytest.mark.parametrize("cause", ["preemption", "requeue"])
def test_it_goes_on_in_its_next_allocation(cluster, reference, cause):
    job = submit(cluster, "--partition=low", "--exclusive")

    if cause == "preemption":
        assert cluster.sbatch("true", "--nodes=2").wait() == "COMPLETED"
    else:
        cluster.scontrol("requeue", job.id)
    job.wait_for(lambda: job.field("Restarts") == "1" and job.state() != "COMPLETING", "the requeue")
    job.let_go()
    cluster.run(["scontrol", "update", f"jobid={job.id}", "starttime=now+2"], user="root", check=False)
    assert job.wait() == "COMPLETED"

    [stored], [resumed] = job.events("snapshot_stored"), job.events("resumed")
    assert stored["step"] == resumed["step"] > 0
    job.results.assert_identical_but_for_repeats(reference("", SCRIPT, 2, **ENV), 7)
