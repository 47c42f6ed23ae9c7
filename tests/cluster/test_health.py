"""A GPU in a batch job begins to fail, and its ranks are gone before it does."""

import pytest

from support.fake_nvml import FakeNvml, rising
from support.slurm_training import SlurmTraining


@pytest.mark.nodes(3)
def test_rising_ecc_on_one_node_moves_its_rank(cluster, light_reference):
    nvml = FakeNvml(cluster.write("nvml/keep", "").parent, cluster.nodes, gpus=2)
    env = {name: value for name, value in nvml.env.items() if name != "CUDA_VISIBLE_DEVICES"}
    health = {"interval": 0.2, "policy": [{"name": "ecc_corrected", "sustain": 0.6}]}
    batch_script = "torchpass-run --spares 1 $SCRIPT"
    job = SlurmTraining(
        cluster, batch_script, "--gres=gpu:1", holds=[4], settings={"health": health}, env=env
    )

    def fail():
        nvml.set("n1", 1, corrected=rising(1000), field230_0=1)  # Slurm has not given this GPU to the job.
        nvml.set("n2", 0, corrected=rising(1000))

    job.move_by(fail)
    assert job.finish() == "COMPLETED"

    assert job.moves() == [("n2", "n3", "health", "live_swap")]
    (warning,) = job.warnings()
    assert warning.startswith("torchpass: warning: n2: GPU 0 (GPU-0n2) corrects ")
    assert job.hosts() == {0: ["n1"], 1: ["n2", "n3"]}
    assert job.results.takeovers() == {0: [], 1: [5]}
    job.results.assert_identical_to(light_reference)
    assert [cluster.processes(node) for node in cluster.nodes] == [[]] * 3
