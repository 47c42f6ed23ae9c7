"""A node loses the network but not the shared filesystem, and later gets it back."""

import re

import pytest

from support.slurm_training import QUICK_HEARTBEAT, USERS_SRUN, Launched, SlurmTraining

pytestmark = pytest.mark.nodes(3)

WRITER = """
until [ -e enough ]; do
    echo "$RANK $SLURMD_NODENAME ${TORCHPASS_REPLACEMENT:-0}" >>checkpoints
    sleep 0.02
done
"""


def slurmctld_is_calling(cluster):
    return not re.search(r"^Agent count: +0$", cluster.run(["sdiag"]).stdout, re.MULTILINE)


def notes_from(job, rank, node):
    notes = [note for kind in ("step", "finally", "final") for note in job.results.notes(rank, kind)]
    return [note for note in notes if note["who"]["host"] == node]


@pytest.mark.long
@pytest.mark.parametrize(
    ("node", "rank", "srun"),
    [
        pytest.param("n2", 1, "", id="ordinary"),
        pytest.param("n1", 0, "", id="batch_host"),
        pytest.param("n1", 0, USERS_SRUN, id="batch_host_under_users_srun"),
    ],
)
def test_a_node_that_is_cut_off_stays_out_when_it_comes_back(cluster, light_reference, node, rank, srun):
    batch_script = f"{srun} torchpass-run --spares 1 $SCRIPT"
    job = SlurmTraining(cluster, batch_script, holds=[4, 10], settings=QUICK_HEARTBEAT)
    job.wait_until_held()
    worker, written = job.worker(rank), notes_from(job, rank, node)

    job.fail_by(lambda: cluster.cut(node))
    job.wait_for(lambda: worker not in cluster.processes(node), f"{node} to end its worker")
    job.wait_until_held()
    job.wait_for(lambda: node not in job.nodes(), f"Slurm to give {node} up")
    assert job.agent(node)
    # Before 25.11.6, a kill order that still reached the batch script would fail the whole job.
    job.wait_for(lambda: not slurmctld_is_calling(cluster), f"Slurm to stop calling {node}")
    cluster.heal(node)
    job.wait_for(lambda: cluster.processes(node) == [], f"Slurm to clear {node}")
    assert job.state() == "RUNNING"
    assert job.finish() == ("CANCELLED" if node == "n1" else "COMPLETED")

    assert notes_from(job, rank, node) == written
    assert job.nodes_in("node_lost") == [node]
    assert node not in job.nodes_in("coordinator_changed")
    assert job.recoveries() == [("live_swap", [rank], ["n3"])]
    assert job.hosts() == {0: ["n1"], 1: ["n2"]} | {rank: [node, "n3"]}
    assert [event["status"] for event in job.events("job_ended")] == [0]
    job.assert_exact(light_reference)


@pytest.mark.slurm_conf("SlurmdTimeout=300")
def test_a_batch_host_that_comes_back_before_slurm_has_noticed_ends_the_job_in_order(
    cluster, light_reference
):
    batch_script = "torchpass-run --spares 1 $SCRIPT && echo the script goes on"
    job = SlurmTraining(cluster, batch_script, holds=[4, 10], settings=QUICK_HEARTBEAT)

    job.fail_by(lambda: cluster.cut("n1"))
    job.wait_until_held()
    cluster.heal("n1")
    assert job.finish() == "COMPLETED"

    assert job.recoveries() == [("live_swap", [0], ["n3"])]
    assert job.hosts() == {0: ["n1", "n3"], 1: ["n2"]}
    assert "the script goes on" in job.output()
    job.assert_exact(light_reference)


@pytest.mark.long
@pytest.mark.nodes(2)
def test_when_the_cut_off_side_wins_a_tie_the_other_still_ends_the_allocation(cluster):
    job = SlurmTraining(cluster, "torchpass-run $SCRIPT", holds=[4], settings=QUICK_HEARTBEAT)
    job.wait_until_held()

    cluster.cut("n1")
    assert job.finish() == "CANCELLED"

    [ended] = job.events("job_ended")
    assert ended["status"] == 75
    assert "at step 4, run torchpass-run again with --resume" in ended["reason"]
    assert "ending the allocation" in job.log("n2")


@pytest.mark.long
def test_a_link_flap_shorter_than_the_heartbeat_timeout_costs_nothing(cluster, light_reference):
    job = SlurmTraining(cluster, holds=[4, 10], settings={"heartbeat": {"timeout": 20}})

    for node in ("n2", "n1"):
        job.wait_until_held()
        cluster.cut(node)
        job.let_go()
        # As long as it takes to find that nothing gets through.
        other = "n1" if node == "n2" else "n2"
        assert cluster.run(f"timeout 5 bash -c ': </dev/tcp/{other}/6818'", node=node, check=False).returncode
        cluster.heal(node)
    assert job.wait() == "COMPLETED"

    assert job.warnings() == []
    assert job.events("coordinator_changed") + job.events("recovery_finished") == []
    assert job.hosts() == {0: ["n1"], 1: ["n2"]}
    job.results.assert_identical_to(light_reference)


@pytest.mark.long
@pytest.mark.parametrize("node", ["n2", "n1"])
def test_an_unprotected_script_restarts_cold_and_never_writes_beside_its_older_self(cluster, node):
    cluster.write("writer.sh", WRITER)
    checkpoints = cluster.write("checkpoints", "")
    batch_script = "torchpass-run --spares 1 --max-restarts 1 --no-python sh writer.sh"
    job = Launched(cluster, batch_script, settings=QUICK_HEARTBEAT)
    before = {"0 n1 0", "1 n2 0"}
    after = {line.replace(node, "n3")[:-1] + "1" for line in before}

    def written():
        return checkpoints.read_text().splitlines()

    job.wait_for(lambda: set(written()) >= before, "the ranks to start")
    cluster.cut(node)
    job.wait_for(lambda: set(written()) >= after, "the ranks to start again")
    job.wait_for(lambda: "ending its workers" in job.log(node), f"{node} to learn that it is out")
    cluster.write("enough", "")
    job.wait()

    assert job.nodes_in("node_lost") == [node]
    assert job.recoveries() == [("cold_restart", [0, 1], ["n3"])]
    generations = [line[-1] for line in written()]
    assert generations == sorted(generations)
    assert [event["status"] for event in job.events("job_ended")] == [0]
    assert job.field("Restarts") == "0"
