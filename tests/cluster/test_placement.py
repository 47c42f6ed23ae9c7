"""What workers are given under Slurm: ranks, variables, CPUs and networks."""

import os
import re

import pytest

from support.slurm_training import Launched, SlurmTraining

pytestmark = pytest.mark.nodes(3)

DESCRIBING_THE_JOB = ["WORLD_SIZE", "SLURM_NNODES", "SLURM_NTASKS"]
DESCRIBING_THE_NODE = ["GROUP_RANK", "SLURM_NODEID", "SLURM_PROCID"]
HOLD_PORTS = """
import socket, time
held = [socket.create_server(("", port)) for port in (29400, 29500)]
print("holding", flush=True)
time.sleep(600)
"""
SUM_JOB_IDS = """
import os, pathlib, time
import torch, torch.distributed as dist

dist.init_process_group("gloo")
pathlib.Path(f"formed.{os.environ['SLURM_JOB_ID']}").touch()
while len(list(pathlib.Path().glob("formed.*"))) < 2:
    time.sleep(0.1)
total = torch.tensor(int(os.environ["SLURM_JOB_ID"]))
dist.all_reduce(total)
print(f"sum {total.item()}\\n", end="")
dist.destroy_process_group()
"""


@pytest.mark.long
def test_ranks_follow_slurms_order_and_a_spare_takes_the_leavers_place_with_its_own_gpu(
    cluster, light_reference
):
    neighbour = cluster.sbatch("echo started; sleep infinity", "--nodelist=n3", "--gres=gpu:1", "--mem=100")
    neighbour.wait_for_output("started")
    batch_script = "torchpass-run --nnodes 2:3 $SCRIPT"
    job = SlurmTraining(
        cluster, batch_script, "--gres=gpu:1", "--mem=100", script="observed_loop.py", holds=[4]
    )

    job.drain("n1")
    assert job.finish() == "COMPLETED"

    assert job.moves() == [("n1", "n3", "drain", "live_swap")]
    seen = {}
    for rank in (0, 1):
        for start in job.results.notes(rank, "start"):
            variables = start["environment"]
            assert [variables[name] for name in DESCRIBING_THE_JOB] == ["2"] * 3
            assert [variables[name] for name in DESCRIBING_THE_NODE] == [str(rank)] * 3
            gpus = variables["CUDA_VISIBLE_DEVICES"]
            seen[variables["SLURMD_NODENAME"]] = (rank, gpus, start["who"]["replacement"])
    assert seen == {"n1": (0, "0", False), "n2": (1, "0", False), "n3": (0, "1", True)}
    job.results.assert_identical_to(light_reference)


@pytest.mark.long
def test_with_no_dns_between_nodes_the_job_forms_and_state_takes_the_configured_interface(
    cluster, light_reference
):
    cluster.forget_names()
    cluster.add_network("fast0")
    assert cluster.run("getent hosts n1", node="n2", check=False).returncode
    settings = {"transfer": {"interface": "fast0"}}
    job = SlurmTraining(cluster, holds=[4], settings=settings, env={"GLOO_SOCKET_IFNAME": "eth0"})
    job.wait_until_held()
    before = cluster.bytes_received("n3", "fast0")

    move = job.drain("n1")
    assert cluster.bytes_received("n3", "fast0") - before > move["bytes"] > 5000
    job.wait_for_event("coordinator_changed")
    assert job.finish() == "COMPLETED"

    assert job.moves() == [("n1", "n3", "drain", "live_swap")]
    assert re.search(r"moved n1 -> n3 .*; [\d.]+ kB over fast0 at [\d.]+ [kMG]?B/s;", job.output())
    job.results.assert_identical_to(light_reference)


@pytest.mark.nodes(2)
@pytest.mark.long
def test_two_jobs_share_nodes_on_which_torchruns_ports_are_taken(cluster):
    cluster.write("hold.py", HOLD_PORTS)
    cluster.write("sum.py", SUM_JOB_IDS)
    cluster.run(
        "setsid --fork python hold.py >hold.out 2>&1; until [ -s hold.out ]; do sleep 0.1; done", node="n1"
    )
    assert (cluster.home / "hold.out").read_text() == "holding\n"

    jobs = [
        Launched(cluster, batch_script, "--mem=100")
        for batch_script in (
            "srun torchpass-run --nnodes 2 --rdzv-backend c10d --rdzv-endpoint n1 sum.py",
            "torchpass-run --master-addr n1 --master-port 29500 sum.py",
        )
    ]

    assert [job.wait() for job in jobs] == ["COMPLETED"] * 2
    for job in jobs:
        assert job.lines("sum ") == [f"sum {2 * int(job.id)}"] * 2


@pytest.mark.nodes(2)
def test_workers_get_the_jobs_cpus_per_task_and_too_few_cpus_bring_a_warning(cluster):
    one_cpu = f"taskset --cpu-list {min(os.sched_getaffinity(0))}"
    worker = "--no-python sh -c 'echo cpus $SLURM_CPUS_PER_TASK $SLURM_CPUS_ON_NODE'"
    job = Launched(cluster, f"torchpass-run --srun-args '{one_cpu}' --nproc-per-node 2 {worker}", "-c3")

    assert job.wait() == "COMPLETED"

    assert job.lines("cpus ") == ["cpus 3 3"] * 4
    cpus, unprotected = job.warnings()
    assert cpus.endswith("warning: 2 workers on a node share 1 CPU; ask Slurm for more with --cpus-per-task")
    assert "not protected: --no-python" in unprotected


@pytest.mark.nodes(1)
def test_after_a_requeue_every_rank_of_a_script_that_has_trained_is_a_replacement(cluster):
    cluster.write(
        "tell.py",
        "import time, torch, torchpass_hpc as tp\n"
        "torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()\n"
        "print('replacement', tp.is_replacement())\n"
        "time.sleep(0 if tp.is_replacement() else 600)\n",
    )
    job = Launched(cluster, "torchpass-run tell.py", "--open-mode=append")
    job.wait_for_output("replacement False")
    job.wait_for(lambda: list(job.state_dir.glob("launches/*/set-up")), "the set-up to be on record")

    cluster.run(["scontrol", "requeue", job.id])
    job.wait_for(lambda: job.state() == "PENDING", "the job to be back in the queue")
    # In the second of the requeue itself, the node would take the new credential for the revoked one.
    cluster.run(["scontrol", "update", f"jobid={job.id}", "starttime=now+2"])

    assert job.wait() == "COMPLETED"
    assert job.lines("replacement ") == ["replacement False", "replacement True"]
