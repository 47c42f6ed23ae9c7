"""Jobs and tools under the settings that sites give Slurm."""

import pytest

from support.slurm_plugin import load_plugin
from support.slurm_training import SAY_RANK, USERS_SRUN, Launched

pytestmark = pytest.mark.nodes(2)


@pytest.mark.parametrize(
    ("launch", "is_short"),
    [
        ("torchpass-run --srun-args=--gres=gpu:1", True),
        pytest.param(f"{USERS_SRUN} --gres=gpu:1 torchpass-run", True, marks=pytest.mark.long),
        pytest.param("torchpass-run", False, marks=pytest.mark.long),
    ],
)
def test_an_agent_says_if_it_sees_fewer_gpus_than_the_job_holds(cluster, launch, is_short):
    job = Launched(cluster, f"{launch} {SAY_RANK}", "--gres=gpu:2", settings={"quantum": {"qubits": 3}})

    assert job.wait() == "COMPLETED"
    assert sum("only 1 of the 2 GPUs" in line for line in job.warnings()) == is_short
    assert sum("quantum: unknown key" in line for line in job.warnings()) == 1


@pytest.mark.long
@pytest.mark.parametrize("hidden", ["nodes", "partitions"])
def test_private_data_lets_jobs_in_and_the_doctor_names_it(make_cluster, hidden):
    cluster = make_cluster(nodes=2, conf=f"PrivateData={hidden}\nCliFilterPlugins=lua")
    load_plugin(cluster)
    job = cluster.sbatch("true", "--nodes=1", "--torchpass-spares=1")

    assert (job.wait(), job.field("NumNodes")) == ("COMPLETED", "2")
    assert f"PrivateData={hidden} hides drains" in cluster.run("torchpass doctor", check=False).stdout


@pytest.mark.long
@pytest.mark.slurm_conf("SchedulerParameters=disable_job_shrink")
def test_the_doctor_names_a_site_that_lets_no_job_shrink(cluster):
    assert "disable_job_shrink makes a job keep" in cluster.run("torchpass doctor", check=False).stdout
