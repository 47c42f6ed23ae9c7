"""The batch scripts in sbatch_examples, as users get them."""

import pytest
import torch

from support.local_job import Launch
from support.slurm_cluster import CHECKOUT
from support.slurm_training import Launched

EXAMPLES = CHECKOUT / "sbatch_examples"


@pytest.fixture
def under_torchrun(tmp_path):
    arguments = [
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        4,
        EXAMPLES / "train_ddp.py",
    ]
    torchrun = Launch(tmp_path, "torchrun", *arguments, env={"CUDA_VISIBLE_DEVICES": ""})
    try:
        assert torchrun.wait() == 0, torchrun.stderr
    finally:
        torchrun.kill()
    return torchrun


@pytest.mark.nodes(3)
@pytest.mark.timeout(600)
@pytest.mark.skipif(
    torch.cuda.is_available(), reason="the example would take Slurm's fake GPUs for real ones"
)
def test_the_ddp_example_runs_unedited_and_outlives_a_drain(under_torchrun, cluster):
    cluster.write("train_ddp.py", (EXAMPLES / "train_ddp.py").read_text())
    job = Launched(cluster, EXAMPLES / "ddp.sbatch")
    job.wait_for_output("epoch 0 batch 0 ")

    cluster.drain("n2")
    assert job.wait() == "COMPLETED"

    assert job.moves() == [("n2", "n3", "drain", "live_swap")]
    assert job.nodes_in("node_released") == ["n2"]
    assert job.lines("epoch ") == under_torchrun.stdout.splitlines()
    weights = [torch.load(directory / "model.pt") for directory in (cluster.home, under_torchrun.directory)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
