"""Slurm's GPUs and switches decide where a rank, and the copy of its state, go."""

import pytest

from support.slurm_training import QUICK_HEARTBEAT, SlurmTraining


@pytest.mark.nodes(2)
def test_a_failed_gpus_rank_moves_to_the_nodes_spare_gpu_and_no_other_rank_moves(cluster, light_reference):
    job = SlurmTraining(
        cluster,
        "torchpass-run --spare-gpus 1 $SCRIPT",
        "--gres=gpu:2",
        script="observed_loop.py",
        env={"TEST_FAULTS": "1:5:forward:device"},
    )
    assert job.wait() == "COMPLETED"

    assert job.recoveries() == [("live_swap", [1], [])]
    given = {
        rank: [start["environment"]["CUDA_VISIBLE_DEVICES"] for start in job.results.notes(rank, "start")]
        for rank in (0, 1)
    }
    assert given == {0: ["0"], 1: ["0", "1"]}
    assert "rank 1 on n2: GPU 1 takes the place of GPU 0; 0 spare GPUs left" in job.output()
    job.assert_exact(light_reference)


@pytest.mark.long
def test_a_job_outlives_a_whole_switch(make_cluster, reference):
    switches = "SwitchName=a Nodes=n[1-2,5-6]\nSwitchName=b Nodes=n[3-4]\nSwitchName=top Switches=a,b\n"
    cluster = make_cluster(nodes=6, conf="TopologyPlugin=topology/tree", files={"topology.conf": switches})
    batch_script = "torchpass-run --spares 2 $SCRIPT"
    job = SlurmTraining(
        cluster,
        batch_script,
        script="layouts.py",
        features="fsdp2",
        holds=[4],
        world_size=4,
        settings=QUICK_HEARTBEAT,
    )
    job.fail_by(lambda: [cluster.crash(node) for node in ("n3", "n4")])
    assert job.finish() == "COMPLETED"
    assert job.recoveries() == [("live_swap", [2, 3], ["n5", "n6"])]
    job.assert_exact(reference("fsdp2", "layouts.py", 4))
