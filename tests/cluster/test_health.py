"""A GPU in a batch job begins to fail, and its ranks are gone before it does."""

import pytest

from support.fake_nvml import FakeNvml, rising
from support.fake_ports import write_port
from support.slurm_plugin import make_install
from support.slurm_training import SlurmTraining
from support.waiting import wait_until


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


@pytest.mark.long
def test_nodes_that_are_broken_at_the_launch_get_no_ranks_and_root_drains_what_it_sees_too(
    make_cluster, light_reference, tmp_path
):
    (site := tmp_path / "site").mkdir(0o755)
    cluster = make_cluster(nodes=4, conf=f"Epilog={make_install(site)}/health-check", expose=[site])
    nvml = FakeNvml(site, cluster.nodes, gpus=2)
    nvml.install(cluster)
    nvml.remove_last("n2")
    for node in cluster.nodes:
        write_port(site / node / "ports", "mlx5_0", is_up=node != "n3")
        write_port(site / node / "ports", "uncabled", is_up=False)
        cluster.run(["ln", "-s", site / node / "ports", "/run/infiniband"], user="root", node=node)
    cluster.write_system_config("health: {infiniband: /run/infiniband}")

    job = SlurmTraining(cluster, "torchpass-run --spares 2 $SCRIPT", "--gres=gpu:2")
    assert job.wait() == "COMPLETED"

    missing, down = sorted(job.warnings())  # The nodes join in any order.
    assert "n2" in missing and "GPU 1 is missing" in missing
    assert "n3" in down and "port mlx5_0:1 is down, though it is up on other nodes" in down
    assert job.hosts() == {0: ["n1"], 1: ["n4"]}
    job.results.assert_identical_to(light_reference)
    wait_until(lambda: not cluster.run("squeue -h -t completing").stdout, "the Epilog's end")
    # Root has never seen n3's port up, and takes no job's word.
    assert [node for node in cluster.nodes if "drain" in cluster.node_state(node)] == ["n2"]
