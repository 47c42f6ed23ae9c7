"""A job that holds no spare gets one from the queue, as a job of its own that ends with it."""

import base64
import signal
from contextlib import suppress

import pytest

from support.slurm_cluster import ENDED, Job, why_no_accounting
from support.slurm_plugin import load_plugin
from support.slurm_training import QUICK_HEARTBEAT, USERS_SRUN, SlurmTraining
from support.waiting import wait_until

# The spares' tier is above the job's own, and their partition schedules nothing until a test opens it.
pytestmark = [
    pytest.mark.nodes(4),
    pytest.mark.slurm_conf(
        "PreemptType=preempt/partition_prio",
        "PreemptMode=cancel",
        "PartitionName=low Nodes=ALL PriorityTier=0",
        "PartitionName=spare Nodes=ALL PriorityTier=2 State=DOWN",
    ),
]

NO_SPARES = "torchpass-run --spares 0 $SCRIPT"
OF_THE_NODE = {"SLURM_GTIDS", "SLURM_TASK_PID", "SLURM_TOPOLOGY_ADDR"}


def start(cluster, batch_script=NO_SPARES, *options, spares=None, settings=None, holds=(3,), **more):
    settings = {"spares": {"partition": "spare"} | (spares or {})} | (settings or {})
    job = SlurmTraining(cluster, batch_script, "--nodes=2", *options, holds=holds, settings=settings, **more)
    job.wait_until_held()
    return job


def open_partition(cluster, state="up"):
    cluster.scontrol("update", "partitionname=spare", f"state={state}")


def spare_jobs(cluster):
    """All that Slurm ever accepted. It refuses one while the job still holds every node."""
    listed = cluster.run("squeue --noheader --states=all --partition=spare --format='%i %r'").stdout
    return [Job(cluster, line.split()[0]) for line in listed.splitlines() if "BadConstraints" not in line]


def requested(job, number):
    __tracebackhide__ = True
    events = job.wait_for(lambda: job.events("spare_requested")[number - 1 :], f"spare job number {number}")
    return Job(job.cluster, events[0]["spare_job"])


def joined(job, number):
    """That spare job, and the job's name for its node."""
    __tracebackhide__ = True
    spare = requested(job, number)
    return spare, job.wait_for_event("spare_joined", spare_job=spare.id)["node"]


def recover_by_the_queue(job, cause, meanwhile=lambda: None):
    """Lets the ranks run into a failure, and only then lets a spare job start. Returns the spare's node."""
    __tracebackhide__ = True
    cause()
    job.let_go()
    job.wait_for_event("spare_awaited")
    meanwhile()
    open_partition(job.cluster)
    return job.wait_for_event("recovery_finished")["to"][0]


def assert_all_end(cluster, count):
    __tracebackhide__ = True
    spares = spare_jobs(cluster)
    assert len(spares) == count
    wait_until(lambda: all(spare.state() in ENDED for spare in spares), "the spare jobs to end")


@pytest.mark.nodes(5)
@pytest.mark.slurm_conf("CliFilterPlugins=lua", "SelectTypeParameters=CR_Core_Memory", "DefMemPerNode=100")
def test_drains_wait_for_spares_that_preempt_other_work_and_end_with_the_job(cluster, light_reference):
    load_plugin(cluster)
    cluster.drain("n5")
    cluster.scontrol("update", "nodename=n[1-5]", "availablefeatures=fast", "activefeatures=fast")
    others = [cluster.sbatch("sleep 600", "-plow", "-c4", f"--nodelist={node}") for node in ("n3", "n4")]
    shape = ["--gpus=2", "--mem=900", "--constraint=fast", "--account=vision", "--time=90"]
    job = start(
        cluster,
        "export TOKEN=$RANDOM-private-$RANDOM; torchpass-run --spares 0 $SCRIPT",
        *shape,
        "--torchpass-spares=0",
        "--job-name=sweep",
        script="observed_loop.py",
        holds=[2, 5],
    )

    first = requested(job, 1)
    cluster.drain("n2")
    job.wait_for_event("move_waiting", node="n2")
    job.let_go()
    a = job.move_by(lambda: open_partition(cluster))["to"]
    for name in ("Features", "Account", "MinMemoryNode"):
        assert first.field(name) == job.field(name)
    assert (first.field("NumNodes"), first.field("NumCPUs"), first.nodes()) == ("1", "2", [a])
    assert first.field("TresPerNode").endswith("gpu:1")
    ends = cluster.run(f"SLURM_TIME_FORMAT=%s squeue -h -S i -j {job.id},{first.id} -O EndTime").stdout
    assert 0 <= int(ends.split()[1]) - int(ends.split()[0]) <= 125

    _, b = joined(job, 2)
    assert [other.wait() for other in others] == ["PREEMPTED"] * 2
    job.drain("n1")
    job.wait_for_event("coordinator_changed", node=b)
    assert requested(job, 3).state() == "PENDING"

    [secret] = (path.read_bytes() for path in job.state_dir.glob("runs/*/secret"))
    on_record = [path.read_bytes() for path in cluster.directory.glob(f"state/hash.*/job.{first.id}/*")]
    in_sight = [" ".join(each.cmdline).encode() for node in cluster.nodes for each in cluster.processes(node)]
    text = b"".join([*on_record, *in_sight, cluster.scontrol("show", "job", first.id).encode()])
    assert len(on_record) == 2 and b"spare_job" in text
    assert not any(word in text for word in (secret, base64.b64encode(secret), b"-private-"))

    job.wait_for_event("node_released", node="n2")
    cluster.resume("n2")
    third, c = joined(job, 3)
    assert c == f"n2.{third.id}"
    job.drain(a)
    assert first.wait() in ("COMPLETED", "CANCELLED")
    assert requested(job, 4).state() == "PENDING"
    assert job.finish() == "COMPLETED"

    assert_all_end(cluster, 4)
    assert job.moves() == [(*pair, "drain", "live_swap") for pair in [("n2", a), ("n1", b), (a, c)]]
    assert any(line.startswith(f"torchpass: rank 1 moved {a} -> {c}") for line in job.lines())
    assert job.nodes_in("release_refused") == ["n1"] and len(job.warnings()) == 1
    assert not list(job.state_dir.glob("runs/*/recipe"))
    job.results.assert_identical_to(light_reference)
    before, after, _ = (note["environment"] for note in job.results.notes(1, "start"))
    differing = {name for name, _ in before.items() ^ after.items() if not name.startswith("TORCH")}
    assert differing <= {"MASTER_ADDR", "MASTER_PORT", "SLURMD_NODENAME", *OF_THE_NODE}
    assert (after["SLURM_JOB_ID"], after["SLURM_JOB_NAME"], after["SLURMD_NODENAME"]) == (job.id, "sweep", a)
    assert "-private-" in after["TOKEN"]


@pytest.mark.long
@pytest.mark.optional
@pytest.mark.skipif(bool(why_no_accounting()), reason=str(why_no_accounting()))
def test_a_spare_job_is_charged_to_the_jobs_account_and_qos(make_cluster, light_reference):
    cluster = make_cluster(nodes=3, conf="PartitionName=spare Nodes=ALL", accounting=True)
    cluster.grant(accounts=["general", "vision"], qos=["standard", "urgent"])
    plain = cluster.sbatch("true")
    job = start(cluster, NO_SPARES, "--account=vision", "--qos=urgent")
    spare, node = joined(job, 1)
    job.drain("n2")
    assert job.finish() == "COMPLETED"

    def charged(each):
        return cluster.run(f"sacct --allocations -nP -j {each.id} -o Account,QOS").stdout.strip()

    wait_until(lambda: charged(plain) and charged(spare), "slurmdbd to record the jobs")
    assert (charged(plain), charged(spare)) == ("general|standard", "vision|urgent")
    assert job.moves() == [("n2", node, "drain", "live_swap")]
    job.results.assert_identical_to(light_reference)


@pytest.mark.parametrize("srun", ["", USERS_SRUN], ids=["alone", "srun"])
@pytest.mark.long
def test_a_failure_waits_for_a_spare_and_so_does_that_spares_cancellation(cluster, light_reference, srun):
    job = start(cluster, f"{srun} {NO_SPARES}", holds=[3, 7])

    a = recover_by_the_queue(job, lambda: job.agent("n2").kill(signal.SIGKILL))
    second, b = joined(job, 2)
    job.fail_by(requested(job, 1).cancel)
    assert job.wait() == ("FAILED" if srun else "COMPLETED")  # The user's srun reports the killed task.
    assert job.events("job_ended")[0]["status"] == 0

    assert job.nodes_in("node_lost") == ["n2", a]
    assert job.recoveries() == [("live_swap", [1], [a]), ("live_swap", [1], [b])]
    assert_all_end(cluster, len(job.events("spare_requested")))
    assert second.state() == "COMPLETED"
    job.assert_exact(light_reference)


@pytest.mark.long
def test_a_failure_that_waits_in_vain_requeues_and_leaves_no_spare_job(cluster, light_reference):
    job = start(cluster, spares={"wait": 2}, holds=[3, 7])
    pending = requested(job, 1)

    job.agent("n2").kill(signal.SIGKILL)
    job.let_go()
    job.wait_for(lambda: job.field("Restarts") == "1" and job.state() != "COMPLETING", "the requeue")
    assert pending.state() == "CANCELLED"
    cluster.run(["scontrol", "update", f"jobid={job.id}", "starttime=now+2"], user="root", check=False)
    requested(job, 2)
    assert job.finish() == "COMPLETED"

    [awaited], [requeue] = job.events("spare_awaited"), job.events("requeue")
    assert requeue["time"] - awaited["time"] >= 2 and len(job.events("resumed")) == 1
    assert_all_end(cluster, 2)
    job.assert_exact(light_reference)


@pytest.mark.long
@pytest.mark.nodes(5)
def test_a_successor_keeps_the_pending_job_and_replaces_a_spare_that_died_coordinating(
    cluster, light_reference
):
    job = start(cluster, settings=QUICK_HEARTBEAT)
    open_partition(cluster)
    a = job.drain("n2")["to"]
    second, b = joined(job, 2)
    open_partition(cluster, "down")
    job.drain("n1")
    job.wait_for_event("coordinator_changed", node=b)
    third = requested(job, 3)

    def check_the_queue():
        job.wait_for(lambda: second.state() != "RUNNING", "the dead node's job to be ended")
        assert len(spare_jobs(cluster)) == 3

    c = recover_by_the_queue(job, lambda: cluster.crash(b), check_the_queue)
    assert job.wait() == "COMPLETED"

    assert job.recoveries() == [("live_swap", [0], [c])] and third.nodes() == [c]
    assert job.hosts() == {0: ["n1", b, c], 1: ["n2", a]}
    assert_all_end(cluster, len(job.events("spare_requested")))
    job.assert_exact(light_reference)


@pytest.mark.long
def test_a_spare_near_its_own_time_limit_is_left_in_time_and_a_request_waits(cluster, light_reference):
    job = start(cluster, spares={"max": 1})
    migrate = f"setsid --fork torchpass migrate n2 --job {job.id} >migrate.out 2>&1"
    cluster.run(migrate)
    job.wait_for_event("move_waiting", node="n2", trigger="migrate")
    a = job.move_by(lambda: open_partition(cluster))["to"]
    wait_until(lambda: f"moved n2 -> {a}" in (cluster.home / "migrate.out").read_text(), "migrate's answer")

    first = requested(job, 1)
    job.move_by(lambda: cluster.scontrol("update", f"jobid={first.id}", "timelimit=1"))
    assert first.wait() in ("COMPLETED", "CANCELLED")
    assert job.finish() == "COMPLETED"

    assert job.moves() == [("n2", a, "migrate", "live_swap"), (a, "n2", "expiry", "live_swap")]
    assert_all_end(cluster, len(job.events("spare_requested")))
    job.results.assert_identical_to(light_reference)


@pytest.mark.long
@pytest.mark.nodes(2)
def test_a_spare_that_joins_a_job_of_one_node_keeps_copies_of_its_state(cluster, light_reference):
    job = start(cluster, "torchpass-run --nproc-per-node 2 $SCRIPT", "--nodes=1", holds=[3, 7])
    open_partition(cluster)
    joined(job, 1)
    job.let_go()
    job.wait_until_held()

    job.agent("n1").kill(signal.SIGKILL)
    job.wait_for_event("recovery_finished")
    assert job.finish() == "COMPLETED"

    assert job.recoveries() == [("warm_restart", [0, 1], ["n2"])] and not job.events("notice")
    job.assert_exact(light_reference)


def children_first(processes):
    parents = {process.pid: process.parent_pid for process in processes}

    def depth(pid):
        return 1 + depth(parents[pid]) if pid in parents else 0

    return sorted(processes, key=lambda process: -depth(process.pid))


def kill_outright(cluster):
    """All of the main job's processes, before any of them can notice.

    Children go first: a parent's death would bring a stopped child SIGHUP and SIGCONT.
    """
    processes = [each for node in ("n2", "n1") for each in children_first(cluster.processes(node))]
    for signum in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with suppress(ProcessLookupError):
                process.kill(signum)


def end_by(cluster, job, how):
    if how == "scancel":
        job.cancel()
    elif how == "requeue":
        cluster.scontrol("requeuehold", job.id)
    elif how == "time_limit":
        cluster.scontrol("update", f"jobid={job.id}", "endtime=now+1")
    else:
        kill_outright(cluster)


@pytest.mark.long
@pytest.mark.parametrize(
    ("how", "srun"),
    [
        *(pytest.param(how, "", id=how) for how in ("scancel", "requeue", "time_limit", "sigkill")),
        pytest.param("scancel", USERS_SRUN, id="scancel_srun"),
    ],
)
def test_a_training_and_a_pending_spare_job_end_when_slurm_ends_the_job(cluster, how, srun):
    cluster.drain("n4")
    open_partition(cluster)
    # After a release, Slurm 22.05 would not let the test change the job's time limit.
    job = start(cluster, f"{srun} {NO_SPARES}", "--time=30", settings={"slurm": {"release_drained": False}})
    job.drain("n2")
    training, pending = requested(job, 1), requested(job, 2)
    assert (training.state(), pending.state()) == ("RUNNING", "PENDING")

    end_by(cluster, job, how)

    assert_all_end(cluster, 2)
    assert pending.state() == "CANCELLED" and cluster.processes("n3") == []
    ended = {"scancel": "CANCELLED", "requeue": "PENDING", "time_limit": "TIMEOUT", "sigkill": "FAILED"}
    wait_until(lambda: job.state() == ended[how], "the job to end")


@pytest.mark.long
def test_a_job_without_its_batch_host_still_gets_spares_and_ends_them(cluster, light_reference):
    job = start(cluster, NO_SPARES, settings=QUICK_HEARTBEAT, holds=[3, 7])

    a = recover_by_the_queue(job, lambda: cluster.crash("n1"))
    joined(job, 2)
    assert job.finish() == "CANCELLED"

    assert job.recoveries() == [("live_swap", [0], [a])]
    assert len(job.events("batch_host_lost")) == 1 and job.events("job_ended")[0]["status"] == 0
    assert_all_end(cluster, 2)
    job.assert_exact(light_reference)


@pytest.mark.long
def test_a_spare_job_that_starts_after_the_job_was_killed_outright_ends_at_once(cluster):
    job = start(cluster)
    late = requested(job, 1)
    kill_outright(cluster)
    assert job.wait() == "FAILED"
    assert late.state() == "PENDING"

    open_partition(cluster)

    assert late.wait() == "COMPLETED"
    output = (job.state_dir / f"spare-{late.id}.out").read_text()
    assert output == "torchpass: the job that asked for this spare has ended\n"


@pytest.mark.long
def test_a_refused_sbatch_is_one_warning_and_a_failure_does_not_wait(cluster):
    job = start(cluster, NO_SPARES, "--no-requeue", spares={"partition": "absent", "wait": "1h"})
    job.wait_for(lambda: len(list(job.state_dir.glob("runs/*/answered.*"))) > 2, "three refusals")

    job.agent("n2").kill(signal.SIGKILL)

    assert (job.wait(), job.exit_code()) == ("FAILED", 75)
    [warning] = (line for line in job.warnings() if "spares.partition" in line)
    assert "nvalid partition" in warning
    assert len(job.events("snapshot_stored")) == 1
