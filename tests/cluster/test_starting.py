"""The ways of starting torchpass-run in an allocation, other than alone in a batch script."""

import venv
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.containers import CONTAINER
from support.guarded import output_of
from support.slurm_cluster import Cluster
from support.slurm_training import SAY_RANK, USERS_SRUN, Launched, SlurmTraining, path_without_slurm
from support.training import SCRIPTS

pytestmark = pytest.mark.nodes(3)

RENDEZVOUS = "--nnodes 2 --rdzv-id $SLURM_JOB_ID --rdzv-backend c10d --rdzv-endpoint n1:29500"
LAUNCHERS_PACKAGES = [
    "torchpass_launcher",
    "torchpass_hpc",
    "filelock",
    "msgspec",
    "psutil",
    "xxhash",
    "yaml",
]


def has_launcher(cluster, node):
    return any("torchpass-run" in " ".join(process.cmdline[:2]) for process in cluster.processes(node))


def python_without_torch(cluster):
    directory = cluster.home / "bare"
    venv.create(directory, symlinks=True)
    [packages] = directory.glob("lib/*/site-packages")
    for name in LAUNCHERS_PACKAGES:
        (packages / name).symlink_to(Path(find_spec(name).origin).parent)
    python = directory / "bin" / "python"
    assert "No module named 'torch'" in cluster.run([python, "-c", "import torch"], check=False).stderr
    return python


@pytest.mark.long
def test_in_an_salloc_shell_on_the_login_host(cluster, light_reference):
    job = SlurmTraining(cluster, holds=[4], submit=Cluster.salloc)

    job.drain("n2")
    job.wait_for_event("node_released", node="n2")
    assert job.nodes() == ["n1", "n3"]
    assert job.finish() == "COMPLETED"

    assert job.moves() == [("n2", "n3", "drain", "live_swap")]
    job.results.assert_identical_to(light_reference)


@pytest.mark.nodes(4)
def test_under_the_users_srun_a_node_is_released_and_the_batch_hosts_launcher_stays(cluster, light_reference):
    job = SlurmTraining(cluster, f"{USERS_SRUN} torchpass-run {RENDEZVOUS} $SCRIPT", holds=[4, 8])

    job.drain("n1")
    job.wait_for_event("release_refused", node="n1")
    job.let_go()
    job.drain("n2")
    job.wait_for(lambda: cluster.node_state("n2") == {"idle", "drain"}, "n2 to be free for maintenance")
    assert (job.state(), job.nodes()) == ("RUNNING", ["n1", "n3", "n4"])
    assert has_launcher(cluster, "n1")
    assert job.finish() == "COMPLETED"

    assert job.moves() == [("n1", "n3", "drain", "live_swap"), ("n2", "n4", "drain", "live_swap")]
    assert job.lines("srun: error") == []
    assert len(job.warnings()) == 1
    job.results.assert_identical_to(light_reference)


@pytest.mark.long
def test_under_an_srun_that_ends_with_its_first_task_no_node_is_released(cluster, light_reference):
    # An earlier srun of the job, still running, must not be taken for this one.
    batch_script = f"""
        srun --overlap --wait=0 -N1 -n1 sh -c 'touch monitoring; exec sleep infinity' &
        until [ -e monitoring ]; do sleep 0.1; done
        srun --overlap --wait=20 torchpass-run {RENDEZVOUS} $SCRIPT --wait 0
    """
    job = SlurmTraining(cluster, batch_script, holds=[4])

    job.drain("n2")
    job.wait_for(lambda: job.events("release_refused") + job.events("node_released"), "a decision")
    assert job.nodes() == cluster.nodes
    assert has_launcher(cluster, "n2")
    assert job.finish() == "COMPLETED"

    [warning] = job.warnings()
    assert "n2 is vacated, but stays allocated" in warning
    assert "--wait=0" in warning
    assert job.moves() == [("n2", "n3", "drain", "live_swap")]
    job.results.assert_identical_to(light_reference)


def test_under_an_srun_on_the_login_host_whose_options_no_node_sees_none_is_released(cluster):
    # No node sees where the harness's numbers come from.
    launch = f"TORCHPASS_COUNTS_CHECKED=1 srun --wait=20 torchpass-run {RENDEZVOUS} $SCRIPT"
    job = SlurmTraining(cluster, launch, holds=[4], submit=Cluster.salloc)

    assert job.drain("n2")["rung"] == "live_swap"
    job.wait_for(lambda: job.events("release_refused") + job.events("node_released"), "a decision")
    assert job.nodes() == cluster.nodes
    assert job.finish() == "COMPLETED"

    [warning] = job.warnings()
    assert "Start torchpass-run without srun" in warning


@pytest.mark.long
def test_with_one_srun_for_each_node(cluster, light_reference):
    batch_script = """
        rank=0
        for node in $(scontrol show hostnames); do
            srun -N1 -n1 -w $node torchpass-run --nnodes 2 --node-rank $rank --master-addr n1 $SCRIPT &
            steps+=($!)
            rank=$((rank + 1))
        done
        for step in "${steps[@]}"; do wait $step || exit; done
    """
    job = SlurmTraining(cluster, batch_script, holds=[4])

    job.drain("n2")
    job.wait_for_event("node_released", node="n2")
    assert job.nodes() == ["n1", "n3"]
    assert job.finish() == "COMPLETED"

    assert job.moves() == [("n2", "n3", "drain", "live_swap")]
    assert job.hosts() == {0: ["n1"], 1: ["n2", "n3"]}
    job.results.assert_identical_to(light_reference)


@pytest.mark.long
def test_a_second_call_after_a_release_keeps_the_world_size(cluster, light_reference):
    batch_script = f"torchpass-run --spares 1 $SCRIPT && torchpass-run --spares 1 {SAY_RANK}"
    job = SlurmTraining(cluster, batch_script, holds=[4])

    job.drain("n2")
    job.wait_for_event("node_released", node="n2")
    assert job.finish() == "COMPLETED"

    assert sorted(job.lines("rank ")) == ["rank 0 of 2 on n1", "rank 1 of 2 on n3"]
    assert [event["status"] for event in job.events("job_ended")] == [0, 0]
    job.results.assert_identical_to(light_reference)


def test_in_containers_without_slurm_or_the_site_file_from_a_python_without_torch(cluster, light_reference):
    cluster.add_network("fast0")
    enter = f'rm -f "$TORCHPASS_CONFIG"; PATH={path_without_slurm(cluster)} exec "$@"'
    container = cluster.write("container", f"#!/bin/sh\n{enter}\n", executable=True)
    launcher = f"{python_without_torch(cluster)} -c 'from torchpass_launcher.launch.main import main; main()'"
    batch_script = f"{launcher} --spares 1 --srun-args {container} $SCRIPT"
    job = SlurmTraining(cluster, batch_script, holds=[4], settings={"transfer": {"interface": "fast0"}})

    move = job.drain("n2")
    job.wait_for_event("node_released", node="n2")
    assert job.finish() == "COMPLETED"

    assert list(cluster.home.glob("site/*")) == []
    assert (move["rung"], move["interface"]) == ("live_swap", "fast0")
    assert job.warnings() == []
    job.results.assert_identical_to(light_reference)


@pytest.mark.long
def test_the_write_guard_works_in_a_container_with_its_own_root(cluster, reference):
    cluster.write("root/keep", "")
    container = cluster.write("container", CONTAINER, executable=True)
    if cluster.run("unshare --map-current-user true", check=False).returncode:
        pytest.skip("needs user namespaces")
    script, env = "transparent/side_effects.py", {"PYTHONPATH": str(SCRIPTS)}
    batch_script = f"torchpass-run --spares 1 --srun-args {container} $SCRIPT"
    faults = {"TEST_FAULTS": "0:8:end:SIGKILL"}
    job = SlurmTraining(
        cluster, batch_script, script=script, features="mappings names", holds=[3], env=env | faults
    )

    move = job.drain("n2")
    assert "image / tmpfs" in Path(f"/proc/{job.worker(0).outer_pid}/mounts").read_text()
    assert job.finish() == "COMPLETED"

    assert move["rung"] == "live_swap" and job.recoveries() == [("live_swap", [0], [])]
    job.assert_exact(expected := reference("mappings names", script, 2, **env))
    assert job.results.strikes() == 1 and output_of(job.results) == output_of(expected)


@pytest.mark.nodes(2)
def test_under_the_users_srun_with_no_slurm_commands_the_job_forms_and_says_that_it_is_blind(cluster):
    container = f"env PATH={path_without_slurm(cluster)}"
    job = Launched(cluster, f"{USERS_SRUN} {container} torchpass-run {RENDEZVOUS} {SAY_RANK}")

    assert job.wait() == "COMPLETED"

    assert sorted(job.lines("rank ")) == ["rank 0 of 2 on n1", "rank 1 of 2 on n2"]
    warning, unprotected = sorted(job.warnings(), key=lambda line: "not protected" in line)
    assert "not protected: --no-python" in unprotected
    assert "drain watching is off" in warning
    assert "sinfo" in warning
