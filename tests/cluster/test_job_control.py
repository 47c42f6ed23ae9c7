"""A job's facts, requeue and cancellation against a real Slurm, called as the job's owner."""

import json
import shlex

import pytest

from support.slurm_cluster import Job
from support.waiting import wait_until

pytestmark = pytest.mark.nodes(2)

PRELUDE = """
import os, time
import msgspec
from torchpass_launcher.scheduler.slurm import Slurm

slurm = Slurm(os.environ["SLURM_JOB_ID"], 0)
"""
DESCRIBE = f"""{PRELUDE}
print(msgspec.json.encode(msgspec.to_builtins(slurm.facts()) | dict(lacks=slurm.lacks_no_kill())).decode())
"""
IN_SCRIPT = f"python -c {shlex.quote(DESCRIBE)}"
SLURMS_OWN_DELAY = 120


def describe(job):
    return json.loads(job.cluster.run(["python", "-c", DESCRIBE], env={"SLURM_JOB_ID": job.id}).stdout)


def describe_from_inside(cluster, directives, env=None):
    job = cluster.sbatch(f"#SBATCH {directives}\n{IN_SCRIPT}", env=env)
    assert job.wait() == "COMPLETED"
    return json.loads(job.output())


def test_facts_and_hints_of_batch_jobs_and_of_salloc(cluster):
    plain = describe_from_inside(cluster, "--nodelist=n2 --time=10")
    assert 0 < plain.pop("seconds_left") <= 600
    assert (plain.pop("stage"), plain.pop("has_timed_out")) == ("running", False)
    assert plain == {"is_preempted": False, "can_requeue": True, "batch_host": "n2", "lacks": True}

    protected = describe_from_inside(cluster, "-k --no-requeue")
    assert (protected["seconds_left"], protected["can_requeue"], protected["lacks"]) == (None, False, False)
    assert not describe_from_inside(cluster, "--nodes=2", env={"SBATCH_NO_KILL": "set"})["lacks"]

    shell = json.loads(cluster.run(f"salloc {IN_SCRIPT}").stdout)
    assert (shell["can_requeue"], shell["batch_host"], shell["lacks"]) == (False, None, None)
    refused = cluster.run(["salloc", "python", "-c", f"{PRELUDE}slurm.requeue()"], check=False)
    assert "SchedulerError: scontrol failed: Only batch jobs" in refused.stderr


@pytest.mark.slurm_conf(
    "PreemptType=preempt/partition_prio",
    "PreemptMode=requeue",
    "PartitionName=low Nodes=ALL PriorityTier=0 GraceTime=300",
)
def test_a_preempted_job_has_its_grace_time_left(cluster):
    job = cluster.sbatch("echo started; sleep infinity", "--partition=low", "-N2", "--exclusive", "--time=60")
    job.wait_for_output("started")
    assert not describe(job)["is_preempted"]
    cluster.sbatch("true", "--nodes=2")
    job.wait_for(lambda: describe(job)["is_preempted"], "the preemption")
    assert 0 < describe(job)["seconds_left"] <= 300


@pytest.mark.long
def test_a_cancelled_job_is_told_from_one_that_is_requeued_out_of_time_or_failed(cluster):
    jobs = [cluster.sbatch("echo started; sleep infinity", "--mem=100", "--time=60") for _ in range(4)]
    for job in jobs:
        job.wait_for_output("started")
    cancelled, requeued, late, failed = jobs

    cancelled.cancel()
    cluster.scontrol("requeue", requeued.id)
    cluster.scontrol("update", f"jobid={late.id}", "endtime=now+2")
    cluster.run(["scancel", "--batch", "--signal=USR1", failed.id])
    assert (late.wait(), failed.wait()) == ("TIMEOUT", "FAILED")

    assert [describe(job)["stage"] for job in jobs] == ["cancelled", "evicted", "evicted", "evicted"]


@pytest.mark.long
def test_an_array_task_requeues_and_then_cancels_itself_alone(cluster):
    cluster.write(
        "task.py",
        f"""{PRELUDE}
if "SLURM_RESTART_COUNT" in os.environ:
    slurm.cancel()
else:
    slurm.requeue()
time.sleep(600)
""",
    )
    # The last task is the one that has the array's own id.
    script = '[ "$SLURM_JOB_ID" = "$SLURM_ARRAY_JOB_ID" ] || exec sleep infinity\nsrun python task.py'
    array = cluster.sbatch(script, "--array=0-1", "--mem=100", env={"SCANCEL_PARTITION": "other"})
    sibling, task = Job(cluster, f"{array.id}_0"), Job(cluster, f"{array.id}_1")
    wait_until(lambda: sibling.state() == "RUNNING", "the tasks to start")

    wait_until(lambda: task.field("Restarts") == "1" and task.state() != "COMPLETING", "the requeue")
    times = ["squeue", "-h", "--states=all", f"--jobs={task.id}", "-O", "SubmitTime,EligibleTime"]
    requeued, eligible = map(int, cluster.run(times, env={"SLURM_TIME_FORMAT": "%s"}).stdout.split())
    assert eligible - requeued < SLURMS_OWN_DELAY

    assert task.wait() == "CANCELLED"
    assert (sibling.state(), sibling.field("Restarts")) == ("RUNNING", "0")
