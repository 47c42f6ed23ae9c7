"""The coordinator is lost while the state directory fails, and the job does not idle in its allocation."""

import signal

import pytest

from support.disks import Disk
from support.slurm_training import QUICK_HEARTBEAT, USERS_SRUN, SlurmTraining

pytestmark = pytest.mark.long


def start(make_cluster, disk, srun="", slurmd_timeout=60):
    """As on a real site, Slurm gives a node up later than the job does."""
    cluster = make_cluster(nodes=3, conf=f"SlurmdTimeout={slurmd_timeout}", expose=[disk.path])
    batch_script = f"{srun} torchpass-run --spares 1 --state-dir {disk.path}/state $SCRIPT"
    # A job stops if it loses a node that has done more than append while the state directory fails.
    options = {"features": "range only_appends", "holds": [4, 10], "settings": QUICK_HEARTBEAT}
    job = SlurmTraining(cluster, batch_script, **options)
    job.state_dir = disk.path / "state"
    job.wait_until_held()
    return job


def test_with_a_full_disk_the_job_outlives_its_batch_host_and_ends_the_allocation(
    make_cluster, light_reference, tmp_path
):
    with Disk(tmp_path / "disk") as disk:
        job = start(make_cluster, disk)
        disk.fill()
        job.cluster.crash("n1")
        job.let_go()

        assert job.finish() == "CANCELLED"

    assert job.hosts() == {0: ["n1", "n3"], 1: ["n2"]}
    job.results.assert_identical_but_for_repeats(light_reference, 1)


@pytest.mark.nodes(2)
def test_a_job_that_cannot_note_that_it_has_trained_is_not_requeued_to_start_over(cluster):
    job = SlurmTraining(cluster, "torchpass-run $SCRIPT", holds=[4], settings=QUICK_HEARTBEAT)
    job.wait_until_held()
    (launch,) = job.state_dir.glob("launches/*")
    launch.chmod(0o500)
    job.agent("n2").kill(signal.SIGKILL)
    job.let_go()

    assert job.wait() == "FAILED"
    assert "cannot be written" in job.lines("torchpass: error: ")[-1]
    assert job.field("Restarts") == "0"


def test_a_batch_host_that_is_cut_off_beside_a_full_disk_does_not_end_the_job(
    make_cluster, light_reference, tmp_path
):
    with Disk(tmp_path / "disk") as disk:
        job = start(make_cluster, disk, slurmd_timeout=600)
        worker = job.worker(0)
        disk.fill()
        job.cluster.cut("n1")
        job.let_go()
        job.wait_until_held()
        job.wait_for(lambda: worker not in job.cluster.processes("n1"), "n1 to end its worker")
        job.cluster.heal("n1")

        assert job.finish() == "COMPLETED"

    assert job.hosts() == {0: ["n1", "n3"], 1: ["n2"]}
    job.results.assert_identical_but_for_repeats(light_reference, 1)


@pytest.mark.parametrize(
    ("srun", "loses_batch_host"),
    [("", False), (USERS_SRUN, False), ("", True)],
    ids=["alone", "users_srun", "batch_host"],
)
def test_a_disk_from_which_no_process_returns_ends_the_job_with_the_reason(
    make_cluster, tmp_path, srun, loses_batch_host
):
    with Disk(tmp_path / "disk", can_freeze=True) as disk:
        job = start(make_cluster, disk, srun)
        coordinator = job.agent("n1")
        disk.freeze()
        job.cluster.cut("n1") if loses_batch_host else coordinator.kill(signal.SIGKILL)

        job.wait_for(lambda: job.state() != "RUNNING", "the job to end", timeout=200)

        assert "has not answered for 30 s" in job.lines("torchpass: error: ")[-1]
        if loses_batch_host:
            assert "torchpass: ended: the coordinator is lost" in job.cluster.scontrol("show", "job", job.id)
    assert job.field("Restarts") == "0"
