"""One batch script trains across allocations, and its owner or an admin may end one at any time."""

import pytest

from support.slurm_training import Launched
from support.training import SCRIPTS

pytestmark = [pytest.mark.long, pytest.mark.nodes(2), pytest.mark.slurm_conf("KillWait=30")]

SCRIPT = SCRIPTS / "transparent" / "long_run.py"
BATCH_SCRIPT = """#!/bin/bash
#SBATCH --job-name=titan
#SBATCH --nodes=2
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=2
#SBATCH --output=titan-%j.out

nodes=( $(scontrol show hostnames $SLURM_JOB_NODELIST) )
export LOGLEVEL=INFO PYTHONFAULTHANDLER=1

{srun} torchpass-run {flags} --nnodes 2 --nproc_per_node 1 \\
    --rdzv_id $RANDOM --rdzv_backend c10d --rdzv_endpoint "${{nodes[0]}}:29500" {script} fsdp2 {steps}
"""


def submit(cluster, flags, steps, *options, srun="srun", step_seconds=1, **settings):
    text = BATCH_SCRIPT.format(srun=srun, flags=flags, script=SCRIPT, steps=steps)
    env = {"TEST_STEP_SECONDS": step_seconds, "TORCHPASS_SNAPSHOT_EVERY": "auto", "OMP_NUM_THREADS": "1"}
    job = Launched(cluster, cluster.write("titan.sbatch", text), *options, env=env, settings=settings)
    job.output_path = cluster.home / f"titan-{job.id}.out"
    return job


def logs(directory):
    return [(directory / f"losses{rank}.log").read_text().splitlines() for rank in range(2)]


def under_torchrun(cluster, steps):
    directory = cluster.write("reference/hurry", "").parent
    line = f"cd reference && torchrun --standalone --nproc-per-node 2 {SCRIPT} fsdp2 {steps}"
    cluster.run(line, node="n1", env={"OMP_NUM_THREADS": "1"})
    return logs(directory)


def printed_steps(job):
    """Over the output files of all runs."""
    texts = (path.read_text() for path in job.cluster.home.glob(f"titan-{job.id}.out*"))
    return sorted(int(line.split()[1]) for text in texts for line in text.splitlines() if line[:5] == "step ")


def steps(job, event):
    return [each["step"] for each in job.events(event)]


def test_a_job_with_a_limit_of_one_minute_trains_to_the_end_with_chain(cluster):
    job = submit(cluster, "--chain 6", 50, "--time=1", recovery={"max_requeues": 0})

    assert job.wait(timeout=600) == "COMPLETED"

    assert {event["kind"] for event in job.events("requeue")} == {"chain"}
    assert steps(job, "snapshot_stored") == steps(job, "requeue") == steps(job, "resumed")
    assert printed_steps(job) == list(range(1, 51))
    assert logs(cluster.home) == under_torchrun(cluster, 50)


def test_a_chain_goes_on_after_a_step_that_outlasts_the_limit(cluster):
    job = submit(cluster, "--chain 1 --snapshot-every 1", 3, "--time=1", srun="", step_seconds=600)
    requeue = job.wait_for(lambda: job.events("requeue"), "the time limit", timeout=180)[0]
    cluster.write("hurry", "")

    job.wait_for_event("resumed")
    assert job.wait() == "COMPLETED"

    assert requeue["reason"].startswith("the time limit has come") and not job.events("unprotected")
    assert logs(cluster.home) == under_torchrun(cluster, 3)


def test_an_admin_requeues_a_job_its_owner_cancels_it_and_the_same_script_goes_on(cluster):
    flags = "--resume auto --state-dir run"
    job = submit(cluster, flags, 200)
    job.state_dir = cluster.home / "run"
    job.wait_for_output("step 2 ")

    asked = cluster.run(["torchpass", "snapshot", job.id, "--requeue"], user="root")
    job.wait_for_event("resumed")
    (requeued_at,) = steps(job, "requeue")
    job.wait_for(lambda: max(printed_steps(job)) > requeued_at + 2, "three more steps")
    job.cancel()
    assert job.wait() == "CANCELLED"
    cluster.write("hurry", "")
    assert submit(cluster, flags, 200).wait() == "COMPLETED"
    last = submit(cluster, flags, 200)
    assert last.wait() == "COMPLETED"

    assert f"the snapshot of step {requeued_at} is in" in asked.stdout
    assert printed_steps(job) == list(range(1, len(printed_steps(job)) + 1))
    assert steps(job, "resumed") == steps(job, "snapshot_stored") and len(steps(job, "resumed")) == 2
    assert "this training has finished" in last.output() and printed_steps(last) == []
    assert logs(cluster.home) == under_torchrun(cluster, 200)
