"""The test cluster keeps the promises that the other tests lean on."""

import signal
import stat
import subprocess
import sys

import pytest

from support.slurm_cluster import CHECKOUT, Cluster
from support.waiting import wait_until

pytestmark = pytest.mark.nodes(2)


def test_a_job_runs_as_an_ordinary_user_on_separate_hosts(cluster):
    job = cluster.sbatch("srun bash -c 'echo $(whoami)@$(hostname)'; exit 3", "--nodes=2")

    assert job.wait() == "FAILED"
    assert job.exit_code() == 3
    assert sorted(job.output().split()) == ["trainer@n1", "trainer@n2"]


def test_a_process_on_a_node_can_be_found_and_killed(cluster):
    job = cluster.sbatch("srun -N1 -w n2 bash -c 'echo pid $$; exec sleep infinity'", "--nodes=2")
    job.wait_for_output("pid")
    [task] = cluster.processes("n2")
    assert job.output().split() == ["pid", str(task.pid)]

    task.kill(signal.SIGKILL)

    assert job.wait() == "FAILED"
    assert cluster.processes("n2") == []


def test_nodes_can_be_cut_healed_crashed_and_revived(cluster):
    def n2_answers():
        return cluster.run("timeout 2 bash -c ': </dev/tcp/n2/6818'", node="n1", check=False).returncode == 0

    cluster.cut("n2")
    assert not n2_answers()
    cluster.heal("n2")
    wait_until(n2_answers, "n2 to answer after healing")

    cluster.run("touch /dev/shm/memory", node="n2")
    assert cluster.run("ls /dev/shm", node="n1").stdout == ""
    cluster.crash("n2")
    assert not n2_answers()
    cluster.revive("n2")
    wait_until(n2_answers, "n2 to answer after booting")
    assert cluster.run("ls /dev/shm", node="n2").stdout == ""


def test_closed_directories_are_reachable_inside_and_stay_closed_outside(make_cluster, tmp_path):
    closed = tmp_path / "closed"
    closed.mkdir(mode=0o700)
    (closed / "file").write_text("text")
    (closed / "file").chmod(0o644)
    (closed / "link").symlink_to("file")

    cluster = make_cluster(nodes=1, expose=[closed])

    assert cluster.run(["cat", closed / "link"], node="n1").stdout == "text"
    assert stat.S_IMODE(closed.stat().st_mode) == stat.S_IMODE(tmp_path.stat().st_mode) == 0o700


def test_two_clusters_share_nothing(make_cluster):
    first, second = make_cluster(nodes=1), make_cluster(nodes=1)

    first.drain("n1")

    assert first.node_state("n1") == {"idle", "drain"}
    assert second.node_state("n1") == {"idle"}
    first.resume("n1")
    assert "drain" not in first.node_state("n1")


def test_a_cluster_stops_when_its_owner_is_killed(tmp_path):
    owner = (
        "import os, sys; from support.slurm_cluster import Cluster;"
        "Cluster(sys.argv[1], nodes=1).start(); os.kill(os.getpid(), 9)"
    )
    ended = subprocess.run([sys.executable, "-c", owner, tmp_path], cwd=CHECKOUT / "tests")
    assert ended.returncode == -signal.SIGKILL

    for host in ("ctl", "n1"):
        wait_until(
            lambda host=host: "is not up" in Cluster(tmp_path).run("true", node=host, check=False).stderr,
            f"{host} to stop",
        )
