"""Spare jobs for a job that only sleeps: their shape, and callers that do not know of each other."""

import json

import pytest

from support.slurm_cluster import Job

pytestmark = [
    pytest.mark.nodes(4),
    pytest.mark.slurm_conf("SelectTypeParameters=CR_Core_Memory", "PartitionName=spare Nodes=ALL State=DOWN"),
]

CALLERS = """
import json, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torchpass_launcher.assignment import Assignment
from torchpass_launcher.config.settings import Settings, SparesSettings
from torchpass_launcher.protocol.messages import Claim
from torchpass_launcher.statedir.run_dir import RunDir
from torchpass_launcher.protocol.scheduler import SpareDemand
from torchpass_launcher.scheduler.spare_jobs import SpareJobs
from torchpass_launcher.scheduler.spare_jobs import SpareJobSpec

job_id, settings = sys.argv[1], Settings(spares=SparesSettings(partition="spare"))
run = RunDir(Path("100% $(odd) 'dir'").absolute(), job_id)
run.create()
fields = dict(job_id=job_id, run_id="", state_dir="", run_key="", scheduler="slurm", slots=2, nodes=())
SpareJobSpec.store(run, Assignment(settings=settings, **fields), ["caf\\udce9"])

def arrange(wanted, term=1):
    return SpareJobs(job_id, run, settings).arrange(SpareDemand(term, (), wanted, may_submit=True))

with ThreadPoolExecutor(4) as pool:
    found = {"at_once": [each.submitted for each in pool.map(arrange, [1] * 4) if each.submitted]}
found["later"] = arrange(1).coming
run.mark("asked", "2")
found["while_another_submits"] = arrange(2).coming
run.claim(Claim(2, "n2", ()))
arrange(0)
found["after_a_deposed_caller"] = arrange(1, term=2).coming
print(json.dumps(found))
"""


def test_a_spare_job_is_submitted_once_and_is_shaped_like_one_node_of_its_job(cluster):
    cluster.scontrol("update", "nodename=n[1-4]", "availablefeatures=a,b", "activefeatures=a,b")
    is_new = cluster.scontrol("--version").split()[1] >= "26.05"
    # 26.05 wants brackets around a counted feature, and has a field of its own for --exclusive.
    counted = "[a*1]" if is_new else "a*1"
    shapes = {
        "--ntasks=3 --cpus-per-task=2 --mem-per-cpu=100 --gpus-per-task=1 --constraint=b --exclude=n4": {
            "NumCPUs": "4",
            "MinMemoryNode": "400M",
            "Features": "b",
            "ExcNodeList": "n[1-2,4]",
            **({"Exclusive": "NO"} if is_new else {"OverSubscribe": "OK"}),
        },
        f"--constraint={counted}&b": {"Features": "b"},
        "--exclusive --mem=0 --gres=gpu:2 --constraint=[a|b] --job-name=Account=x": {
            "NumCPUs": "4",
            "MinMemoryNode": "0",
            "Features": "[a|b]",
            **({"Exclusive": "NODE"} if is_new else {"OverSubscribe": "NO"}),
            "Account": "(null)",
        },
    }
    for options, expected in shapes.items():
        job = cluster.sbatch("sleep 600", "--nodes=2", *options.split())
        job.wait_for(lambda job=job: job.state() == "RUNNING", "the job to start")

        found = json.loads(cluster.run(["python", "-c", CALLERS, job.id]).stdout)

        spare = Job(cluster, found["at_once"][0])
        callers = ("at_once", "later", "while_another_submits", "after_a_deposed_caller")
        assert found == {name: [spare.id] for name in callers}
        assert {name: spare.field(name) for name in expected} == expected
        assert "gpu" not in options or spare.field("TresPerNode").endswith("gpu:2")
        job.cancel()
