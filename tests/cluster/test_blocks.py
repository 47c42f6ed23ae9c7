"""Under block topology, the nodes that train stay in one block."""

import re
import shutil
import subprocess

import pytest

from support.slurm_cluster import SYSTEM_PATH
from support.slurm_plugin import load_plugin
from support.slurm_training import SAY_RANK, Launched, SlurmTraining


def knows_segments():
    slurmd = shutil.which("slurmd", path=SYSTEM_PATH)
    version = subprocess.check_output([slurmd, "-V"], text=True) if slurmd else ""
    return [int(number) for number in re.findall(r"\d+", version)[:2]] >= [24, 5]


pytestmark = [
    pytest.mark.long,
    pytest.mark.optional,
    pytest.mark.skipif(not knows_segments(), reason="--segment needs Slurm 24.05"),
]


@pytest.fixture
def cluster(make_cluster):
    blocks = "BlockName=a Nodes=n[1-2]\nBlockName=b Nodes=n[3-4]\nBlockSizes=2,4\n"
    conf = "TopologyPlugin=topology/block\nCliFilterPlugins=lua"
    load_plugin(cluster := make_cluster(nodes=4, conf=conf, files={"topology.conf": blocks}))
    return cluster


def test_a_node_that_is_alone_in_its_block_is_the_spare_though_it_comes_first(cluster):
    job = Launched(cluster, f"torchpass-run {SAY_RANK}", "--nodes=2", "--exclude=n2", "--torchpass-spares=1")

    assert job.wait() == "COMPLETED"
    assert job.field("BatchHost") == "n1" and job.events("job_started")[0]["spares"] == ["n1"]
    assert sorted(job.lines("rank ")) == ["rank 0 of 2 on n3", "rank 1 of 2 on n4"]


def test_a_job_of_whole_segments_moves_hands_a_node_back_and_is_requeued(cluster, light_reference):
    shape = ["--nodes=2", "--segment=2"]
    refused = cluster.run(["sbatch", *shape, "--torchpass-spares=1", "--wrap=true"], check=False)
    assert refused.returncode and "Give --torchpass-spares=2" in refused.stderr
    job = SlurmTraining(cluster, "torchpass-run $SCRIPT", *shape, "--torchpass-spares=2", holds=[3])

    job.drain("n2")
    job.wait_for_event("node_released", node="n2")
    assert job.nodes() == ["n1", "n3", "n4"]
    cluster.resume("n2")
    cluster.run(["torchpass", "snapshot", job.id, "--requeue"], user="root")
    job.wait_for_event("resumed")
    assert job.finish() == "COMPLETED"

    assert job.moves() == [("n2", "n3", "drain", "live_swap")]
    assert [event["spares"] for event in job.events("job_started")] == [["n3", "n4"]] * 2
    job.results.assert_identical_to(light_reference)
