"""Records a real Slurm for the unit tests. As root, in tests/: `python -m support.record_slurm [NAME...]`."""

import json
import sys
import tempfile
from pathlib import Path

from support.slurm_cluster import CHECKOUT, Cluster
from support.waiting import wait_until

RECORDED = CHECKOUT / "tests" / "unit" / "recorded"
HOSTLISTS = [
    "n1",
    "n[1-3]",
    "n[08-11,3],login",
    "n[9-10],n9",
    "n[1-003]",
    "gpu-a[099-101]",
    "r[1-2]n[01-02]",
    "a[1-2]b[3-4]c[5-6]",
    "a[1-2]b[3-4]c[5-6]d[7-8]",
    "b,a c",
]
# Each of these runs ./save NAME at the place whose environment is wanted.
PLACES = [
    "sbatch -W -N3 --ntasks-per-node=2 -c2 --gpus-per-task=1 --wrap './save batch'",
    "sbatch -W -N3 -n5 -c2 --wrap './save unequal_batch'",
    "sbatch -W -N3 --wrap 'srun bash -c \"[ \\$SLURM_PROCID != 1 ] || ./save step\"'",
    "sbatch -W -N2 -n5 --wrap 'srun bash -c \"[ \\$SLURM_PROCID != 0 ] || ./save crowded_step\"'",
    "salloc -N2 ./save salloc",
    "salloc -N2 srun --interactive --preserve-env --pty ./save interactive_step",
    "srun -N1 --pty ./save pty_shell",
    "srun -N1 --mem=100 --pty sbatch -W -N3 -n3 --mem=100 --wrap './save batch_from_step'",
    "salloc -N1 : -N1 ./save heterogeneous",
]
SPY = """
import json, os, subprocess, sys, time
from torchpass_launcher.protocol.scheduler import SchedulerError
from torchpass_launcher.scheduler.slurm import Slurm

calls, run = [], subprocess.run

def spy(command, **options):
    result = run(command, **options)
    out, err = os.fsdecode(result.stdout), os.fsdecode(result.stderr)
    calls.append({"command": command, "status": result.returncode, "stdout": out, "stderr": err})
    return result

subprocess.run = spy
job_id, method, *nodes = sys.argv[1:]
try:
    getattr(Slurm(job_id, 86400), method)(nodes)
except SchedulerError:
    pass
print(json.dumps({"time": int(time.time()), "calls": calls}))
"""


def record_hostlists(cluster):
    return {text: cluster.scontrol("show", "hostnames", text).split() for text in HOSTLISTS}


def record_environments(cluster):
    cluster.write("save", "#!/bin/sh\nenv | grep -E '^(SLURM|ENVIRONMENT)' >$1.env\n", executable=True)
    for command in PLACES:
        cluster.run(["script", "--quiet", "--return", "--command", command, "/dev/null"])
    return {
        path.stem: dict(line.split("=", 1) for line in sorted(path.read_text().splitlines()))
        for path in sorted(cluster.home.glob("*.env"))
    }


def record_commands(cluster):
    job = cluster.sbatch("sleep infinity", f"--nodes={len(cluster.nodes)}", "--no-kill", "--time=60")
    wait_until(lambda: job.state() == "RUNNING", "the job to start")

    def calls(method, *nodes):
        return json.loads(cluster.run(["python", "-c", SPY, job.id, method, *nodes]).stdout)

    def reserve(name, node, start):
        settings = f"reservationname={name} nodes={node} starttime={start} duration=10 users=root"
        cluster.scontrol("create", "reservation", *settings.split(), "flags=maint,ignore_jobs")

    recorded = {"job_id": job.id, "healthy": calls("poll", *cluster.nodes)}
    reserve("firmware", "n[4-5]", "now+30minutes")
    reserve("afterwards", "n1", "now+90minutes")
    cluster.drain("n2", "Xid 48 | gpu=0\nsecond line \udcff")
    cluster.scontrol("update", "nodename=n3", "state=fail", "reason=ECC")
    cluster.scontrol("reboot", "ASAP", "reason=kernel", "n4")
    recorded["flagged"] = calls("poll", *cluster.nodes)
    recorded["release"] = calls("release", "n1", "n2", "n3")
    recorded["second_release"] = calls("release", "n3", "n4")
    cluster.scontrol("shutdown", "slurmctld")
    recorded["controller_down"] = calls("poll", *cluster.nodes)
    return recorded


def record_descriptions(cluster):
    cluster.grant(accounts=["general", "vision"], qos=["standard", "urgent"])
    chosen = ["--account=vision", "--qos=urgent", "--job-name=x QOS=name", "--comment=x Account=comment"]
    jobs = {
        name: cluster.sbatch("sleep infinity", "--nodes=2", "--gres=gpu:2", *options)
        for name, options in {"default": [], "chosen": chosen}.items()
    }
    wait_until(lambda: all(job.state() == "RUNNING" for job in jobs.values()), "the jobs to start")
    return {name: cluster.scontrol("--details", "show", "job", job.id) for name, job in jobs.items()}


def record_site(cluster):
    return {
        "config": cluster.scontrol("show", "config"),
        "partitions": cluster.scontrol("-o", "show", "partition"),
    }


AWKWARD_SITE = """
KillOnBadExit=1
WaitTime=60
JobRequeue=0
PrivateData=nodes,reservations
PreemptType=preempt/partition_prio
PreemptMode=cancel
PartitionName=small Nodes=ALL MaxNodes=2
PartitionName=above Nodes=ALL PriorityTier=2
PartitionName=closed Nodes=ALL State=DOWN
"""
# What to record, and on what kind of cluster.
RECORDINGS = {
    "hostlists": (record_hostlists, {}),
    "environments": (record_environments, {}),
    "commands": (record_commands, {"conf": "RebootProgram=/bin/true"}),
    "descriptions": (record_descriptions, {"accounting": True}),
    "site": (record_site, {"conf": AWKWARD_SITE}),
}


def main():
    for name in sys.argv[1:] or RECORDINGS:
        record, options = RECORDINGS[name]
        with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder, "mini"), **options) as cluster:
            version = cluster.run("slurmd -V").stdout.split()[-1]
            text = json.dumps({"slurm": version, name: record(cluster)}, indent=1)
        (RECORDED / f"slurm_{name}.json").write_text(text.replace(str(cluster.directory), "/mini") + "\n")


if __name__ == "__main__":
    main()
