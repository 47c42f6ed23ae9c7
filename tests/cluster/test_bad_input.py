"""Bad input in an allocation gets one line and status 2, and no worker starts."""

import pytest

from support.slurm_training import Launched

pytestmark = pytest.mark.nodes(2)

WORKER = "--no-python touch started"
BOTH_WAYS = pytest.mark.parametrize("srun", ["", "srun"], ids=["alone", "users_srun"])


def refusals(cluster, *commands):
    """What torchpass says to each of the commands, which one batch script runs in turn."""
    batch_script = "\n".join(f"{command}; echo status $?" for command in commands)
    job = Launched(cluster, batch_script, "--ntasks-per-node=1")
    job.wait()

    assert not (cluster.home / "started").exists()
    lines = [line for line in job.output().splitlines() if not line.startswith("srun: ")]
    assert lines[1::2] == ["status 2"] * len(commands), job.output()
    assert all(line.startswith("torchpass: error: ") for line in lines[::2])
    return [line.removeprefix("torchpass: error: ") for line in lines[::2]]


@BOTH_WAYS
def test_counts_that_do_not_fit_come_back_corrected(cluster, srun):
    flags = ["--nnodes 2 --spares 1", "--nnodes 1 --spares 2", "--nnodes 3:4", "--spares 2"]

    assert refusals(cluster, *(f"{srun} torchpass-run {each} {WORKER}" for each in flags)) == [
        "--nnodes 2 and --spares 1 need 3 nodes, and job 1 has 2. "
        "Ask sbatch for --nodes=3, or use --spares 0.",
        "--nnodes 1 and --spares 2 need 3 nodes, and job 1 has 2. "
        "Ask sbatch for --nodes=3, or use --spares 1.",
        "--nnodes 3 needs 3 nodes, and job 1 has 2. Ask sbatch for --nodes=3, or use --nnodes 2.",
        "--spares 2 leaves no node to train, as job 1 has 2. "
        "Ask sbatch for --nodes=3 or more, or use --spares 1.",
    ]


@BOTH_WAYS
def test_a_missing_script_a_bad_configuration_and_a_bad_state_directory(cluster, srun):
    cluster.write("bad.yaml", "slurm: {poll_interval: soon}")

    script, configuration, unwritable, unshared = refusals(
        cluster,
        f"{srun} torchpass-run trian.py",
        f"{srun} torchpass-run --site-config bad.yaml {WORKER}",
        f"{srun} torchpass-run --state-dir /usr/record {WORKER}",
        f"{srun} torchpass-run --state-dir /dev/shm/record {WORKER}",
    )

    assert script.startswith("the script trian.py is missing")
    assert "slurm.poll_interval" in configuration
    assert unwritable.startswith("cannot use the state directory /usr/record")
    assert "n2" in unshared
    assert "/dev/shm/record. Give --state-dir a directory on a filesystem that all nodes share" in unshared


def test_several_launchers_on_one_node(cluster):
    [refusal] = refusals(
        cluster, f"srun --overcommit --ntasks=4 --ntasks-per-node=2 -c1 torchpass-run {WORKER}"
    )

    assert "2 launchers on one node" in refusal
    assert "--ntasks-per-node=1" in refusal
