"""The batch scripts in sbatch_examples, as users get them."""

import pytest
import torch

from support.local_job import Launch
from support.slurm_cluster import CHECKOUT
from support.slurm_training import Launched

EXAMPLES = CHECKOUT / "sbatch_examples"


def under_torchrun(directory, script, ranks_a_node):
    layout = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 4]
    # One torchrun plays both nodes.
    as_two_nodes = ["--no-python", "env", f"LOCAL_WORLD_SIZE={ranks_a_node}", "python", "-u"]
    torchrun = Launch(directory, "torchrun", *layout, *as_two_nodes, script, env={"CUDA_VISIBLE_DEVICES": ""})
    try:
        assert torchrun.wait() == 0, torchrun.stderr
    finally:
        torchrun.kill()
    return torchrun


@pytest.mark.long
@pytest.mark.nodes(3)
@pytest.mark.timeout(600)
@pytest.mark.optional
@pytest.mark.skipif(
    torch.cuda.is_available(), reason="the example would take Slurm's fake GPUs for real ones"
)
@pytest.mark.parametrize(
    ("name", "line", "weights"),
    [
        ("ddp", "epoch ", "model.pt"),
        ("hsdp", "step ", None),
        ("pipeline", "step ", "stage2.pt"),
    ],
)
def test_an_example_runs_unedited_and_outlives_a_drain(cluster, tmp_path, name, line, weights):
    script = EXAMPLES / f"train_{name}.py"
    torchrun = under_torchrun(tmp_path, script, 2)
    cluster.write(script.name, script.read_text())
    job = Launched(cluster, EXAMPLES / f"{name}.sbatch")
    job.wait_for_output(f"{line}0 ")

    cluster.drain("n2")
    assert job.wait() == "COMPLETED"

    assert job.moves() == [("n2", "n3", "drain", "live_swap")]
    assert job.nodes_in("node_released") == ["n2"]
    assert job.lines(line) == torchrun.stdout.splitlines()
    if weights:
        saved = [torch.load(directory / weights) for directory in (cluster.home, torchrun.directory)]
        torch.testing.assert_close(*saved, rtol=0, atol=0)
