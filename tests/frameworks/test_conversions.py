"""Batch scripts that were written without torchpass, with real frameworks on Slurm."""

import signal

import pytest

from frameworks.cases import CASES, ENVIRONMENT, assert_same_run
from support.slurm_training import QUICK_HEARTBEAT, SlurmTraining

HEAD = """\
#!/bin/bash
#SBATCH --ntasks=2
#SBATCH --nodes=2
#SBATCH --gpus-per-task=1
#SBATCH --cpus-per-task=2

hosts=( $(scontrol show hostnames $SLURM_JOB_NODELIST) )
head_ip=$(srun --nodes=1 --ntasks=1 -w "${hosts[0]}" hostname --ip-address)
"""
TORCHRUN = """\
srun torchrun --nnodes 2 --nproc_per_node 1 --rdzv_id 101 --rdzv_backend c10d \\
    --rdzv_endpoint "$head_ip:29500" $SCRIPT
"""
ACCELERATE = """\
srun accelerate launch --multi_gpu --num_machines $SLURM_NNODES --num_processes $SLURM_NNODES \\
    --rdzv_backend c10d --main_process_ip $head_ip --main_process_port 29500 $SCRIPT
"""
FIX = "torchpass doctor train.sbatch --fix | patch train.sbatch"


def submit(cluster, case, holds):
    options = {"script": case.script, "features": case.features, "holds": holds, "env": ENVIRONMENT}
    return SlurmTraining(cluster, cluster.home / "train.sbatch", settings=QUICK_HEARTBEAT, **options)


def test_torchtitan_with_one_word_changed_survives_a_kill(cluster, reference):
    expected = reference(case := CASES["torchtitan-fsdp"])
    cluster.write("train.sbatch", HEAD + TORCHRUN.replace("torchrun", "torchpass-run"))
    job = submit(cluster, case, [7])

    job.fail_by(lambda: job.worker(1).kill(signal.SIGKILL))

    assert job.wait() == "COMPLETED"
    assert job.recoveries() == [("live_swap", [1], [])]
    job.assert_exact(expected)


@pytest.mark.parametrize("cluster", [5], indirect=True)
def test_torchtitan_after_the_doctors_fix_survives_a_drain_and_then_a_lost_node(cluster, reference):
    expected = reference(case := CASES["torchtitan-fsdp"])
    cluster.write("train.sbatch", HEAD + TORCHRUN)
    cluster.run(FIX)
    job = submit(cluster, case, [4, 9])

    job.drain("n2")
    job.let_go()
    job.wait_until_held()
    cluster.crash("n3")
    job.let_go()

    assert job.wait() == "COMPLETED"
    assert job.moves() == [("n2", "n3", "drain", "live_swap")]
    # The drain has used the spare.
    assert job.nodes_in("node_lost") == ["n3"] and job.field("Restarts") == "1" and job.events("resumed")
    job.assert_exact(expected)


def test_accelerate_launch_after_the_doctors_fix_survives_a_drain(cluster, reference):
    expected = reference(case := CASES["accelerate"])
    cluster.write("train.sbatch", HEAD + ACCELERATE)
    cluster.run(FIX)
    job = submit(cluster, case, [7])

    job.drain("n2")

    assert job.finish() == "COMPLETED"
    assert job.moves() == [("n2", "n3", "drain", "live_swap")]
    assert_same_run(job.results, expected)
