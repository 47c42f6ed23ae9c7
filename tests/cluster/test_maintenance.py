"""An admin follows docs/maintenance.md under a running job, which ends as plain torchrun would have."""

import signal

import pytest

from support.slurm_cluster import Job
from support.slurm_training import SlurmTraining
from support.waiting import wait_until

pytestmark = [
    pytest.mark.long,
    pytest.mark.nodes(3),
    pytest.mark.slurm_conf("RebootProgram=/bin/true", "ResumeTimeout=300", "PartitionName=spare Nodes=ALL"),
]


def ask_for_reboot(cluster, node):
    cluster.scontrol("reboot", "ASAP", "nextstate=resume", "reason=kernel", node)


def reboot_when_told(cluster, node):
    """Does the RebootProgram's work. Slurm calls it only on a node that no job holds."""
    __tracebackhide__ = True
    wait_until(lambda: "reboot_issued" in cluster.node_state(node), f"Slurm to reboot {node}", timeout=90)
    cluster.crash(node)
    cluster.revive(node)
    out_of_service = {"reboot_issued", "down", "drain"}
    wait_until(lambda: out_of_service.isdisjoint(cluster.node_state(node)), f"{node} to be back")


def start_again_now(job):
    """As an admin who would not wait out Slurm's delay."""
    job.wait_for(lambda: job.field("Restarts") == "1" and job.state() != "COMPLETING", "the requeue")
    job.cluster.run(["scontrol", "update", f"jobid={job.id}", "starttime=now+2"], user="root", check=False)


def steps(job, event_name):
    return [event["step"] for event in job.events(event_name)]


def test_every_node_of_a_job_is_rebooted_in_turn(cluster, light_reference):
    job = SlurmTraining(cluster, holds=[2, 5, 8], settings={"spares": {"partition": "spare"}})

    job.move_by(lambda: ask_for_reboot(cluster, "n2"))
    reboot_when_told(cluster, "n2")
    repaired = job.wait_for_event("spare_joined")["node"]
    job.let_go()

    job.move_by(lambda: ask_for_reboot(cluster, "n3"))
    # Without an accounting database, Slurm 22.05 lets a job shrink only once. The requeue then frees n3.
    job.wait_for(lambda: "n3" in job.nodes_in("node_released") + job.nodes_in("release_refused"), "an answer")
    left = ["n1", *job.nodes_in("release_refused")]
    if "n3" not in left:
        reboot_when_told(cluster, "n3")
        job.wait_for(lambda: job.events("spare_joined")[1:], "n3 to come back as a spare")
    job.let_go()

    job.wait_until_held()
    ask_for_reboot(cluster, "n1")
    command = f"torchpass snapshot {job.id} --requeue"
    assert f"`{command}`" in job.wait_for_event("batch_host_flagged", node="n1")["reason"]
    cluster.run(f"cd / && {command}", user="root")
    for node in left:
        reboot_when_told(cluster, node)
    start_again_now(job)
    job.wait_for_event("resumed")
    assert job.finish() == "COMPLETED"

    assert repaired.startswith("n2.")
    assert job.moves() == [("n2", "n3", "reboot", "live_swap"), ("n3", repaired, "reboot", "live_swap")]
    assert job.events("node_lost") + job.events("recovery_finished") == []
    assert len(steps(job, "requeue")) == 1 and steps(job, "requeue") == steps(job, "resumed")
    job.results.assert_identical_to(light_reference)


def test_a_reserved_spare_replaces_a_lost_node_and_the_job_requeues_before_the_reservation(
    cluster, light_reference
):
    job = SlurmTraining(cluster, holds=[4, 8], settings={"snapshots": {"time_limit_lead": 120}})
    reservation = "reservationname=firmware nodes=ALL duration=60 flags=maint,ignore_jobs users=root"
    job.wait_until_held()

    cluster.scontrol("create", "reservation", *reservation.split(), "starttime=now+20minutes")
    job.wait_for_event("node_flagged", node="n3")
    job.fail_by(lambda: job.agent("n2").kill(signal.SIGKILL))
    job.wait_for_event("node_released", node="n2")
    job.wait_until_held()
    assert job.events("snapshot_stored") == []

    cluster.scontrol("update", "reservationname=firmware", "starttime=now+100")
    job.wait_for(lambda: job.state() == "PENDING", "the requeue")
    assert "State=INACTIVE" in cluster.scontrol("show", "reservation")
    cluster.scontrol("delete", "reservationname=firmware")
    start_again_now(job)
    job.wait_for_event("resumed")
    assert job.finish() == "COMPLETED"

    assert job.recoveries() == [("live_swap", [1], ["n3"])] and job.moves() == []
    assert len(steps(job, "requeue")) == 1 and steps(job, "requeue") == steps(job, "resumed")
    job.assert_exact(light_reference)


def test_a_drained_spare_is_handed_back_and_returns_through_the_queue(cluster, light_reference):
    job = SlurmTraining(cluster, holds=[4], settings={"spares": {"partition": "spare"}})
    job.wait_until_held()

    cluster.drain("n3")
    job.wait_for(lambda: cluster.node_state("n3") == {"idle", "drain"}, "n3 to be free for repair")
    assert job.nodes() == ["n1", "n2"]
    cluster.resume("n3")
    assert job.wait_for_event("spare_joined")["node"].startswith("n3.")
    assert job.finish() == "COMPLETED"

    assert job.moves() == []
    job.results.assert_identical_to(light_reference)


@pytest.mark.nodes(5)
def test_two_jobs_share_one_reserved_node_that_each_asks_for_only_in_need(cluster, light_reference):
    pool = "reservationname=pool nodes=n5 starttime=now duration=infinite users=trainer"
    cluster.scontrol("create", "reservation", *pool.split())
    spares = {"partition": "spare", "on_demand": True, "reservation": "pool", "options": "--nice=7"}
    shape = ["--nodes=2", "--exclusive", "--comment=sweep 7"]
    first, second = (
        SlurmTraining(cluster, "torchpass-run $SCRIPT", *shape, holds=[4], settings={"spares": spares})
        for _ in range(2)
    )
    for job in (first, second):
        job.wait_until_held()
    assert first.events("spare_requested") + second.events("spare_requested") == []
    leavers = [job.nodes()[1] for job in (first, second)]

    first.drain(leavers[0])
    cluster.drain(leavers[1])
    waiting = Job(cluster, second.wait_for_event("spare_requested")["spare_job"])
    assert (waiting.state(), waiting.field("Reservation"), waiting.field("Nice")) == ("PENDING", "pool", "7")
    assert cluster.run(f"squeue --noheader --jobs={waiting.id} --format=%k").stdout == "sweep 7\n"
    assert first.finish() == "COMPLETED"
    second.wait_for_event("move_finished")
    assert second.finish() == "COMPLETED"

    for job, leaver in zip((first, second), leavers, strict=True):
        assert job.moves() == [(leaver, "n5", "drain", "live_swap")]
        assert len(job.events("spare_requested")) == 1
        job.results.assert_identical_to(light_reference)
