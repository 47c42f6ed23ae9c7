"""Nodes die under a running batch job with no warning, and it ends as plain torchrun would have."""

import re
import signal
from pathlib import Path

import pytest

from support.slurm_training import QUICK_HEARTBEAT, USERS_SRUN, SlurmTraining
from support.waiting import wait_until

pytestmark = pytest.mark.nodes(3)


def programs(cluster, node):
    return sorted(Path(process.cmdline[0]).name.rstrip("0123456789.") for process in cluster.processes(node))


def test_workers_are_replaced_in_place_and_a_dead_node_by_the_spare_without_slurms_help(
    cluster, light_reference
):
    faults = {"TEST_FAULTS": "1:2:forward:SIGKILL 1:12:optimizer:SIGSTOP"}
    job = SlurmTraining(cluster, holds=[6], env=faults, settings=QUICK_HEARTBEAT)
    job.wait_until_held()

    with cluster.controller_down():
        cluster.crash("n2")
        job.let_go()
        wait_until(lambda: job.events("recovery_finished")[1:], "the job to recover", timeout=120)
    assert job.wait() == "COMPLETED"

    assert [event["reason"] for event in job.events("node_lost")] == [
        "n2 is lost: it has been silent for 5 s"
    ]
    assert [(event["node"], event["kind"]) for event in job.events("worker_fault")] == [
        ("n2", "killed"),
        ("n3", "frozen"),
    ]
    assert job.recoveries() == [("live_swap", [1], to) for to in ([], ["n3"], [])]
    assert job.hosts() == {0: ["n1"], 1: ["n2", "n2", "n3", "n3"]}
    job.assert_exact(light_reference)
    assert job.events("no_kill_missing") == []
    assert [cluster.processes(node) for node in cluster.nodes] == [[]] * 3


@pytest.mark.parametrize(
    ("srun", "outlasts_slurms_timeout"),
    [
        pytest.param("", False, id="alone"),
        pytest.param(USERS_SRUN, True, id="users_srun", marks=pytest.mark.long),
    ],
)
def test_the_job_outlives_its_batch_host_and_a_survivor_ends_the_allocation(
    cluster, light_reference, srun, outlasts_slurms_timeout
):
    # More than srun's dead connection would take without blocking.
    cluster.write("chatty.sh", 'python "$SCRIPT" && yes | head -n 2000000 && echo "rank $RANK is done"')
    batch_script = f"{srun} torchpass-run --spares 1 --no-python sh chatty.sh"
    job = SlurmTraining(cluster, batch_script, holds=[6, 10], settings=QUICK_HEARTBEAT)

    job.fail_by(lambda: cluster.crash("n1"))
    if outlasts_slurms_timeout:
        job.wait_for(lambda: "n1" not in job.nodes(), "Slurm to give n1 up")
    assert job.finish() == "CANCELLED"

    assert job.nodes_in("node_lost") == ["n1"]
    assert job.recoveries() == [("live_swap", [0], ["n3"])]
    assert job.hosts() == {0: ["n1", "n3"], 1: ["n2"]}
    job.assert_exact(light_reference)
    assert len(job.events("batch_host_lost")) == 1
    assert "rank 0 is done" in job.log("n3")
    assert "rank 1 is done" in job.log("n2")
    assert [(event["event"], event["status"]) for event in job.events()[-2:]] == [
        ("job_ended", 0),
        ("allocation_ended", 0),
    ]
    assert "drain" not in cluster.node_state("n2") | cluster.node_state("n3")
    assert cluster.sbatch("true", "--nodelist=n2,n3", "--exclusive").wait(60) == "COMPLETED"


@pytest.mark.long
def test_a_node_dies_under_the_users_srun(cluster, light_reference):
    batch_script = (
        f"{USERS_SRUN} torchpass-run --nnodes 2 --rdzv-backend c10d --rdzv-endpoint n1:29500 $SCRIPT"
    )
    job = SlurmTraining(cluster, batch_script, holds=[6], settings=QUICK_HEARTBEAT)

    job.fail_by(lambda: cluster.crash("n2"))
    job.wait()  # Its state is srun's status, which depends on Slurm's version.

    assert job.nodes_in("node_lost") == ["n2"]
    assert job.recoveries() == [("live_swap", [1], ["n3"])]
    assert job.hosts() == {0: ["n1"], 1: ["n2", "n3"]}
    assert [(event["event"], event.get("status")) for event in job.events()[-1:]] == [("job_ended", 0)]
    job.assert_exact(light_reference)


@pytest.mark.long
@pytest.mark.nodes(6)
def test_two_nodes_die_at_once_and_one_of_them_coordinates(cluster, reference):
    job = SlurmTraining(
        cluster, "torchpass-run --spares 2 $SCRIPT", holds=[6], world_size=4, settings=QUICK_HEARTBEAT
    )

    def crash_both():
        # Not neighbours, each of which would hold the only copy of the other's snapshot.
        cluster.crash("n1")
        cluster.crash("n3")

    job.fail_by(crash_both)
    job.wait()

    assert sorted(job.nodes_in("node_lost")) == ["n1", "n3"]
    assert job.recoveries() == [("live_swap", [0, 2], ["n5", "n6"])]
    assert job.hosts() == {0: ["n1", "n5"], 1: ["n2"], 2: ["n3", "n6"], 3: ["n4"]}
    assert [event["status"] for event in job.events("job_ended")] == [0]
    job.assert_exact(reference("range", "own_loop.py", world_size=4))


@pytest.mark.long
@pytest.mark.nodes(4)
def test_an_agent_that_dies_leaves_no_worker_or_loader_worker_behind(cluster, reference):
    features = "sampler workers persistent augment"
    job = SlurmTraining(
        cluster, "torchpass-run --spares 2 $SCRIPT", script="train.py", features=features, holds=[4, 10, 16]
    )

    def kill_agent(node, rank):
        assert any(each.parent_pid == job.worker(rank).pid for each in cluster.processes(node))
        job.agent(node).kill(signal.SIGKILL)

    job.fail_by(lambda: kill_agent("n2", 1))
    job.wait_for(lambda: cluster.processes("n2") == [], "n2 to be empty")
    job.fail_by(lambda: kill_agent("n1", 0))
    batch_script = ["bash", "python", "srun", "srun"]
    job.wait_for(lambda: programs(cluster, "n1") == batch_script, "n1 to hold the batch script alone")
    assert job.finish() == "COMPLETED"

    assert job.nodes_in("node_lost") == ["n2", "n1"]
    assert job.recoveries() == [("live_swap", [1], ["n3"]), ("live_swap", [0], ["n4"])]
    assert job.hosts() == {0: ["n1", "n4"], 1: ["n2", "n3"]}
    job.assert_exact(reference(features, world_size=2))


@pytest.mark.long
@pytest.mark.slurm_conf("SlurmdTimeout=20")
@pytest.mark.parametrize("srun", ["", "srun", USERS_SRUN], ids=["alone", "plain_srun", "users_srun"])
def test_without_no_kill_a_dead_node_is_handed_back_before_slurm_notices(cluster, light_reference, srun):
    lines = f"#!/bin/bash\n#SBATCH --nodes=3\n{srun} torchpass-run --spares 1 $SCRIPT\n"
    job = SlurmTraining(cluster, cluster.write("job.sbatch", lines), holds=[6, 10], settings=QUICK_HEARTBEAT)

    job.fail_by(lambda: cluster.crash("n2"))
    job.wait_for(lambda: "down" in cluster.node_state("n2"), "Slurm to find n2 dead")
    assert (job.state(), job.field("Restarts"), job.nodes()) == ("RUNNING", "0", ["n1", "n3"])
    job.let_go()
    assert job.wait(90) == "COMPLETED"

    assert job.nodes_in("node_released") == ["n2"]
    assert job.recoveries() == [("live_swap", [1], ["n3"])]
    [warning] = job.events("no_kill_missing")
    assert "batch host n1" in warning["reason"]
    job.assert_exact(light_reference)


@pytest.mark.long
def test_a_missing_no_kill_and_too_little_memory_are_told_at_the_start(cluster, reference):
    wide = {"TEST_WIDTH": "2500", "TEST_STEPS": "4"}
    batch_script = cluster.write(
        "small.sbatch", "#!/bin/bash\n#SBATCH --nodes=3 --mem=300\ntorchpass-run --spares 1 $SCRIPT\n"
    )
    job = SlurmTraining(cluster, batch_script, holds=[1], env=wide)

    move = job.drain("n2")
    assert job.finish() == "COMPLETED"

    no_kill, memory = sorted(job.warnings(), key=lambda line: "memory" in line)
    assert "#SBATCH --no-kill" in no_kill
    assert re.search(r"needs \d+ MiB with them, and has 300 MiB. Ask for more with --mem", memory)
    assert "--snapshot-every 0" in memory
    assert move["rung"] == "live_swap"
    job.results.assert_identical_to(reference("range", "own_loop.py", world_size=2, **wide))


@pytest.mark.long
@pytest.mark.nodes(4)
def test_faults_that_strike_during_a_recovery_and_during_a_move(cluster, reference):
    faults = {"TEST_FAULTS": "0:2:forward:device 0:1:setup:SIGKILL 1:1:load:stall"}
    job = SlurmTraining(
        cluster,
        "torchpass-run --spares 2 $SCRIPT",
        script="train.py",
        features="functions",
        holds=[6],
        env=faults,
        settings=QUICK_HEARTBEAT,
    )
    job.wait_until_held()
    cluster.drain("n2")
    job.wait_for(lambda: job.results.strikes() == 3, "the spare to stall in the pause")

    job.move_by(lambda: cluster.crash("n3"))
    job.let_go()
    job.wait_for_event("job_ended", status=0)

    (recovery,) = job.events("recovery_finished")
    assert [fault["kind"] for fault in recovery["faults"]] == ["device", "killed"]
    assert job.recoveries() == [("live_swap", [0], [])]
    assert [event["to"] for event in job.events("move_cancelled")] == ["n3"]
    assert job.moves() == [("n2", "n4", "drain", "live_swap")]
    job.assert_exact(reference("functions", world_size=2))


@pytest.mark.long
def test_a_rank_hangs_outside_a_collective_and_a_leaver_dies_in_its_move(cluster, reference):
    job = SlurmTraining(
        cluster,
        script="train.py",
        features="functions",
        holds=[6],
        env={"TEST_FAULTS": "0:2:forward:stall 1:1:load:stall"},
        settings=QUICK_HEARTBEAT | {"recovery": {"hang_timeout": 4}},
    )
    job.wait_until_held()
    cluster.drain("n2")
    job.wait_for(lambda: job.results.strikes() == 2, "the spare to stall in the pause")

    cluster.crash("n2")
    job.let_go()
    job.wait_for_event("job_ended", status=0)

    assert job.recoveries() == [("live_swap", [0], []), ("live_swap", [1], ["n3"])]
    assert "stacks of rank 0" in job.log("n1") and "stacks of rank 1" in job.log("n2")
    assert (job.nodes_in("move_cancelled"), job.moves()) == (["n2"], [])
    job.assert_exact(reference("functions", world_size=2))
