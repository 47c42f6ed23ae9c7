"""An admin takes nodes from under a running batch job, which ends as plain torchrun would have."""

import pytest

from support.slurm_training import SlurmTraining

PHASES = ["prepare", "agree", "save", "transfer", "restore", "reconnect"]


@pytest.mark.nodes(4)
def test_a_drained_nodes_rank_moves_to_the_spare_and_the_node_is_handed_back(cluster, reference):
    features = "sampler workers augment"
    job = SlurmTraining(cluster, script="train.py", features=features, holds=[10])

    move = job.drain("n2", "fan swap")

    job.wait_for(lambda: cluster.node_state("n2") == {"idle", "drain"}, "n2 to be free for maintenance")
    assert (job.state(), job.nodes()) == ("RUNNING", ["n1", "n3", "n4"])
    assert cluster.processes("n2") == []
    job.let_go()
    assert job.wait() == "COMPLETED"

    assert job.moves() == [("n2", "n4", "drain", "live_swap")]
    assert job.hosts() == {0: ["n1"], 1: ["n2", "n4"], 2: ["n3"]}
    assert job.results.takeovers() == {0: [], 1: [11], 2: []}
    job.results.assert_identical_to(reference(features))

    assert list(move["phases"]) == PHASES
    assert move["pause_seconds"] == pytest.approx(
        sum(move["phases"][phase] for phase in PHASES[2:]), abs=0.01
    )
    assert move["steps_redone"] == 0
    assert 'torchpass: n2 is draining ("fan swap"): preparing n4 to take rank 1' in job.lines()
    assert [event["node"] for event in job.events("node_released")] == ["n2"]
    assert job.warnings() == []
    assert [cluster.processes(node) for node in cluster.nodes] == [[]] * 4
