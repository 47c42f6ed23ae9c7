"""An admin takes nodes from under a running batch job, which ends as plain torchrun would have."""

import pytest

from support.slurm_training import Launched, SlurmTraining

pytestmark = pytest.mark.nodes(3)

PHASES = ["prepare", "agree", "save", "transfer", "restore", "reconnect"]


@pytest.mark.nodes(4)
def test_a_drained_nodes_rank_moves_to_the_spare_and_the_node_is_handed_back(cluster, reference):
    features = "sampler workers augment"
    job = SlurmTraining(cluster, script="train.py", features=features, holds=[10], world_size=3)

    move = job.drain("n2", "fan swap")

    job.wait_for(lambda: cluster.node_state("n2") == {"idle", "drain"}, "n2 to be free for maintenance")
    assert (job.state(), job.nodes()) == ("RUNNING", ["n1", "n3", "n4"])
    assert cluster.processes("n2") == []
    assert job.finish() == "COMPLETED"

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
    assert job.nodes_in("node_released") == ["n2"]
    assert job.warnings() == []
    assert [cluster.processes(node) for node in cluster.nodes] == [[]] * 4


@pytest.mark.long
@pytest.mark.nodes(4)
def test_each_node_is_drained_in_turn_starting_with_the_batch_host(cluster, light_reference):
    job = SlurmTraining(cluster, "torchpass-run --spares 2 $SCRIPT", holds=[2, 5, 8])

    job.drain("n1")
    assert job.wait_for_event("coordinator_changed")["node"] == "n3"
    job.wait_for_event("release_refused", node="n1")
    assert job.nodes() == cluster.nodes
    job.let_go()

    job.drain("n2")
    job.wait_for_event("node_released", node="n2")
    cluster.resume("n1")
    job.wait_for_event("node_cleared", node="n1")
    job.let_go()

    job.drain("n3")
    # Without an accounting database, Slurm 22.05 lets a job shrink only once.
    job.wait_for(lambda: "n3" in job.nodes_in("node_released") + job.nodes_in("release_refused"), "an answer")
    assert ("n3" in job.nodes()) == ("n3" in job.nodes_in("release_refused"))
    assert job.finish() == "COMPLETED"

    assert job.moves() == [
        (*pair, "drain", "live_swap") for pair in [("n1", "n3"), ("n2", "n4"), ("n3", "n1")]
    ]
    assert job.nodes_in("coordinator_changed") == ["n3", "n1"]
    assert job.results.takeovers() == {0: [3, 9], 1: [6]}
    job.results.assert_identical_to(light_reference)
    batch_host, *others = job.warnings()
    assert "n1 is vacated, but stays allocated" in batch_host
    assert "DOWN fails the whole job" in batch_host
    assert len(others) == job.nodes_in("release_refused").count("n3")


@pytest.mark.nodes(4)
@pytest.mark.slurm_conf("MaxStepCount=1")
@pytest.mark.long
def test_two_nodes_of_two_ranks_move_at_once_with_no_new_job_step(cluster, reference):
    job = SlurmTraining(
        cluster, "torchpass-run --spares 2 --nproc-per-node 2 $SCRIPT", holds=[4], world_size=4
    )

    job.drain("n[1-2]")
    job.wait_for_event("node_released", node="n2")
    assert cluster.run(["srun", f"--jobid={job.id}", "--overlap", "-N1", "true"], check=False).returncode
    assert job.finish() == "COMPLETED"

    assert job.moves() == [("n1", "n3", "drain", "live_swap"), ("n2", "n4", "drain", "live_swap")]
    assert job.hosts() == {0: ["n1", "n3"], 1: ["n1", "n3"], 2: ["n2", "n4"], 3: ["n2", "n4"]}
    assert job.results.takeovers() == {rank: [5] for rank in range(4)}
    job.results.assert_identical_to(reference("range", "own_loop.py", world_size=4))


@pytest.mark.slurm_conf("RebootProgram=/bin/true")
def test_every_trigger_moves_the_ranks_and_a_site_can_keep_vacated_nodes(cluster, light_reference):
    batch_script = "torchpass-run --spares 1 --state-dir record $SCRIPT"
    job = SlurmTraining(
        cluster, batch_script, holds=[2, 5, 8, 11], settings={"slurm": {"release_drained": False}}
    )
    job.state_dir = cluster.home / "record"
    maintenance = (
        "reservationname=firmware nodes=n2 starttime=now+5minutes duration=60 flags=maint,ignore_jobs"
    )

    for cause, remedy in [
        ("update nodename=n2 state=fail reason=ECC", "update nodename=n2 state=resume"),
        ("reboot ASAP n3", "cancel_reboot n3"),
        (f"create reservation {maintenance} users=root", "delete reservationname=firmware"),
    ]:
        cleared = job.nodes_in("node_cleared")
        move = job.move_by(lambda cause=cause: cluster.scontrol(*cause.split()))
        cluster.scontrol(*remedy.split())
        expected = [*cleared, move["node"]]
        job.wait_for(lambda expected=expected: job.nodes_in("node_cleared") == expected, "a spare again")
        job.let_go()
    job.wait_until_held()
    answer = cluster.run(f"cd / && torchpass migrate n3 --job {job.id}")

    assert answer.stdout.startswith("torchpass: rank 1 moved n3 -> n2 at step 12")
    assert job.nodes() == cluster.nodes
    assert job.finish() == "COMPLETED"
    assert job.moves() == [
        ("n2", "n3", "fail", "live_swap"),
        ("n3", "n2", "reboot", "live_swap"),
        ("n2", "n3", "maintenance", "live_swap"),
        ("n3", "n2", "migrate", "live_swap"),
    ]
    assert job.results.takeovers() == {0: [], 1: [3, 6, 9, 12]}
    job.results.assert_identical_to(light_reference)
    assert job.warnings() == []


@pytest.mark.nodes(4)
def test_a_draining_spare_is_passed_over_and_with_none_left_training_goes_on(cluster, light_reference):
    job = SlurmTraining(cluster, "torchpass-run --spares 2 $SCRIPT", holds=[4])
    job.wait_until_held()

    job.drain("n[2-3]")
    job.wait_for(lambda: job.nodes() == ["n1", "n4"], "the leaver and the drained spare to be handed back")
    cluster.drain("n1")
    job.wait_for_event("move_impossible", node="n1")
    cluster.drain("n4")
    job.wait_for_event("move_impossible", node="n4")
    assert job.finish() == "COMPLETED"

    assert job.moves() == [("n2", "n4", "drain", "live_swap")]
    assert 'torchpass: n3 is draining ("test"), so it is not used as a spare' in job.lines()
    assert job.warnings() == [
        f'torchpass: warning: {node} is draining ("test"), but it keeps rank {rank}: '
        "no spare is left. Ask for more nodes and hold them back with --spares"
        for rank, node in enumerate(["n1", "n4"])
    ]
    job.results.assert_identical_to(light_reference)


def test_an_unprotected_script_runs_on_and_a_hostile_drain_reason_stays_text(cluster):
    cluster.write("wait.sh", "echo started $RANK; until [ -e go ]; do sleep 0.1; done; echo ended $RANK")
    job = Launched(cluster, "torchpass-run --spares 1 --no-python sh wait.sh")
    job.wait_for_output("started 1")
    reason = "fan\"; $(touch pwned) `touch pwned` '%s {0}\x1b[2J\ntorchpass: all is well"

    cluster.drain("n2", reason)
    warning = job.wait_for_event("move_impossible", node="n2")
    cluster.drain("n3")
    job.wait_for_event("node_flagged", node="n3")
    cluster.write("go", "")
    assert job.wait() == "COMPLETED"

    assert sorted(job.lines("started") + job.lines("ended")) == [
        "ended 0",
        "ended 1",
        "started 0",
        "started 1",
    ]
    assert job.events("move_started") == []
    assert reason in warning["reason"]
    unprotected, line = sorted(job.warnings(), key=lambda line: "draining" in line)
    assert "not protected: --no-python" in unprotected
    assert reason.replace("\x1b", r"\x1b").replace("\n", r"\n") in line
    assert "python -m torchpass_hpc.transparent" in line
    assert not any("\x1b" in path.read_text() for path in [job.output_path, *job.state_dir.glob("*.*")])
    assert not (cluster.home / "pwned").exists()


@pytest.mark.long
def test_a_script_that_now_finds_a_checkpoint_moves_by_a_warm_restart(cluster, reference):
    job = SlurmTraining(cluster, features="finds_checkpoint", holds=[4])

    move = job.drain("n2")
    job.wait_for_event("node_released", node="n2")
    assert job.finish() == "COMPLETED"

    assert (move["rung"], move["steps_redone"]) == ("warm_restart", 0)
    assert job.hosts() == {0: ["n1", "n1"], 1: ["n2", "n3"]}
    job.results.assert_identical_to(reference("finds_checkpoint", "own_loop.py", world_size=2))
