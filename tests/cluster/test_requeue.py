"""The allocation cannot go on, so the snapshot goes to disk, and a later one resumes from it."""

import re
import signal

import pytest

from support.slurm_training import QUICK_HEARTBEAT, USERS_SRUN, Launched, SlurmTraining
from support.training import SCRIPTS

pytestmark = pytest.mark.nodes(2)

NO_SPARES = "torchpass-run $SCRIPT"
PREEMPTION = pytest.mark.slurm_conf(
    "PreemptType=preempt/partition_prio",
    "PreemptMode=requeue",
    "KillWait=30",
    "PartitionName=low Nodes=ALL PriorityTier=0",
    "PartitionName=graced Nodes=ALL PriorityTier=0 GraceTime=300",
)


def preempt(job):
    job.wait_until_held()
    assert job.cluster.sbatch("true", "--nodes=2").wait() == "COMPLETED"


def stored_parts(directory):
    return sorted(path.name for path in directory.rglob("rank-*"))


def steps(job, event_name):
    return [event["step"] for event in job.events(event_name)]


def start_again_now(job):
    """As an admin who would not wait out Slurm's delay. The job may have started by itself."""
    job.wait_for(lambda: job.field("Restarts") == "1" and job.state() != "COMPLETING", "the requeue")
    job.cluster.run(["scontrol", "update", f"jobid={job.id}", "starttime=now+2"], user="root", check=False)


def resume_in_new_job(job, flags):
    variables = job.results.environment("range") | {"SCRIPT": SCRIPTS / "own_loop.py", "OMP_NUM_THREADS": "1"}
    variables["TORCHPASS_LEAVE"] = "HOLDS"  # Or the new job would wait at the old one's.
    return Launched(job.cluster, f"torchpass-run {flags} $SCRIPT", env=variables)


def resume_as_told(job):
    [error] = job.lines("torchpass: error: ")
    return resume_in_new_job(job, re.search(r"--resume \S+", error)[0])


@pytest.mark.nodes(3)
@pytest.mark.parametrize(
    ("node", "srun"),
    [
        pytest.param("n2", "", id="ordinary"),
        pytest.param("n1", "", id="batch_host", marks=pytest.mark.long),
        pytest.param("n2", USERS_SRUN, id="users_srun", marks=pytest.mark.long),
    ],
)
def test_with_no_spare_left_the_job_is_requeued_and_goes_on_at_the_same_step(
    cluster, light_reference, node, srun
):
    options = ["--nodes=2", "--open-mode=append"]
    job = SlurmTraining(cluster, f"{srun} {NO_SPARES}", *options, holds=[6, 10], settings=QUICK_HEARTBEAT)
    job.wait_until_held()

    cluster.crash(node)
    job.let_go()
    start_again_now(job)
    job.wait_until_held()
    assert stored_parts(job.state_dir) == ["rank-0", "rank-1"]
    assert job.finish() == "COMPLETED"

    assert job.nodes_in("node_lost") == [node]
    assert steps(job, "snapshot_stored") == steps(job, "requeue") == steps(job, "resumed") == [6]
    assert [event["status"] for event in job.events("job_ended")][-1] == 0
    job.assert_exact(light_reference)
    assert stored_parts(job.state_dir) == []
    assert not any("drain" in cluster.node_state(each) for each in cluster.nodes)


@pytest.mark.long
@pytest.mark.nodes(3)
@pytest.mark.slurm_conf("SlurmdTimeout=25")  # So that the job is first to notice.
@pytest.mark.parametrize("node", ["n2", pytest.param("n1", id="batch_host")])
def test_a_job_with_gpus_has_them_again_after_a_requeue_for_a_dead_node(cluster, light_reference, node):
    options = ["--nodes=2", "--gpus-per-node=1", "--open-mode=append"]
    job = SlurmTraining(cluster, NO_SPARES, *options, holds=[6], settings=QUICK_HEARTBEAT)
    job.wait_until_held()

    cluster.crash(node)
    job.let_go()
    start_again_now(job)

    assert job.wait() == "COMPLETED"
    assert job.nodes_in("node_lost") == [node]
    assert steps(job, "requeue") == steps(job, "resumed") == [6]
    has_waited = any("the requeue waits" in event["reason"] for event in job.events("notice"))
    assert has_waited == (node == "n1" and " 22.05." in cluster.scontrol("--version"))
    job.assert_exact(light_reference)


@pytest.mark.long
def test_requeues_are_bounded_and_the_sites_directory_holds_only_the_latest_snapshot(cluster):
    site = cluster.write("scratch/keep", "").parent
    settings = {"recovery": {"max_requeues": 1}, "snapshots": {"directory": str(site), "keep": 1}}
    job = SlurmTraining(cluster, NO_SPARES, "--open-mode=append", holds=[4, 8], settings=settings)

    job.wait_until_held()
    job.agent("n2").kill(signal.SIGKILL)
    job.let_go()
    start_again_now(job)
    job.wait_until_held()
    job.agent("n2").kill(signal.SIGKILL)
    assert (job.finish(), job.exit_code()) == ("FAILED", 75)

    assert steps(job, "snapshot_stored") == [4, 8]
    assert steps(job, "requeue") == steps(job, "resumed") == [4]
    assert "recovery.max_requeues" in job.lines("torchpass: error: ")[-1]
    assert stored_parts(site) == ["rank-0", "rank-1"]
    assert not any(path.is_dir() and not path.is_symlink() for path in job.state_dir.glob("snapshots/*"))


@pytest.mark.long
def test_a_job_that_cannot_be_requeued_exits_75_with_the_flag_that_resumes_it(cluster, light_reference):
    job = SlurmTraining(cluster, NO_SPARES, "--no-requeue", holds=[6])
    job.wait_until_held()

    job.agent("n2").kill(signal.SIGKILL)
    assert (job.finish(), job.exit_code()) == ("FAILED", 75)
    later = resume_as_told(job)
    assert later.wait() == "COMPLETED"

    assert job.events("requeue") == []
    assert steps(job, "snapshot_stored") == steps(later, "resumed") == [6]
    job.results.assert_identical_but_for_repeats(light_reference, 1)


@pytest.mark.long
@PREEMPTION
def test_a_preempted_job_stores_its_snapshot_and_resumes_when_it_gets_nodes_again(cluster, light_reference):
    job = SlurmTraining(cluster, NO_SPARES, "--partition=low", "--exclusive", holds=[6])

    preempt(job)
    job.let_go()
    start_again_now(job)
    assert job.wait() == "COMPLETED"

    [step] = steps(job, "snapshot_stored")
    assert step >= 6
    assert steps(job, "resumed") == [step]
    job.assert_exact(light_reference)


@pytest.mark.long
@PREEMPTION
def test_a_job_that_is_preempted_with_a_grace_time_says_how_to_resume(cluster, light_reference):
    job = SlurmTraining(cluster, NO_SPARES, "--partition=graced", "--exclusive", "--no-requeue", holds=[6])

    preempt(job)
    job.finish()
    later = resume_as_told(job)
    assert later.wait() == "COMPLETED"

    [step] = steps(job, "snapshot_stored")
    assert steps(later, "resumed") == [step]
    job.results.assert_identical_but_for_repeats(light_reference, 1)


@pytest.mark.long
@pytest.mark.slurm_conf("KillWait=30")
def test_the_snapshot_is_stored_before_the_time_limit_and_again_on_scancel(cluster, light_reference):
    job = SlurmTraining(cluster, NO_SPARES, "--time=2", holds=[6])
    stored = job.wait_for_event("snapshot_stored")
    cluster.scontrol("update", f"jobid={job.id}", "timelimit=60")
    job.wait_until_held()

    job.cancel()
    assert job.wait() == "CANCELLED"
    later = resume_as_told(job)
    assert later.wait() == "COMPLETED"

    assert "the time limit is near" in stored["reason"]
    before_limit, at_cancel = steps(job, "snapshot_stored")
    assert before_limit <= at_cancel and steps(later, "resumed") == [at_cancel]
    job.results.assert_identical_but_for_repeats(light_reference, 1)


@pytest.mark.long
@pytest.mark.slurm_conf("KillWait=30")
def test_a_sweep_that_is_requeued_in_its_second_launch_resumes_that_one_from_before_its_handler(cluster):
    batch_script = """
        export MASTER_PORT=$((20000 + RANDOM % 1000)) STARTED=$(date)
        for rate in 0.01 0.1; do RATE=$rate torchpass-run $SCRIPT || exit; done
        for rate in 0.01 0.1; do RATE=$rate torchrun --standalone --nproc-per-node 2 $SCRIPT >>expected; done
    """
    env = {
        "SCRIPT": SCRIPTS / "transparent" / "interruptible.py",
        "TEST_FEATURES": "requeue",
        "OMP_NUM_THREADS": "1",
    }
    expected = cluster.write("expected", "")
    job = Launched(cluster, batch_script, "--open-mode=append", env=env)

    start_again_now(job)
    assert job.wait() == "COMPLETED"

    assert steps(job, "snapshot_stored") == steps(job, "resumed") in ([22], [23])
    results = {line for line in expected.read_text().splitlines() if line.startswith("result")}
    assert len(results) == 4 and set(job.lines("result")) == results


@pytest.mark.long
@pytest.mark.parametrize(("features", "state"), [("resumes", "COMPLETED"), ("clears", "FAILED")])
def test_a_job_that_is_requeued_with_no_snapshot_goes_on_only_from_its_checkpoint(cluster, features, state):
    env = {
        "SCRIPT": SCRIPTS / "transparent" / "restarting.py",
        "TEST_FEATURES": f"{features} stalls killed_at_25",
    }
    job = Launched(cluster, "torchpass-run --no-transparent $SCRIPT", "--open-mode=append", env=env)
    job.wait_for_output("stalled")

    job.agent("n2").kill(signal.SIGKILL)
    start_again_now(job)
    assert job.wait() == state

    assert steps(job, "requeue") == [None]
    assert len(job.events("restart")) == len(job.lines("result")) == (features == "resumes")
    assert len(job.lines("step 0")) == 2
    assert (job.state_dir.parents[1] / "out/last.pt").exists()
