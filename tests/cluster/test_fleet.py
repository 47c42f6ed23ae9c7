"""What an admin installs without torch, and sees with it of a user's job."""

import json
import os
import re
import subprocess
import sys
from importlib import metadata

import pytest

from support.packages import dependencies, link_into
from support.records import picked
from support.slurm_cluster import CHECKOUT, SYSTEM_PATH
from support.slurm_training import SlurmTraining

COMMENT = '{"project": "x"}'


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """By the manual's command. pip has no index, and is lent all that the package needs except torch."""
    root = tmp_path_factory.mktemp("site")
    (site_packages := root / "venv/lib/python{}.{}/site-packages".format(*sys.version_info)).mkdir(
        parents=True
    )
    for name in ("torchpass-hpc", "hatchling"):
        for distribution in dependencies(metadata.distribution(name), without={"torch"}):
            link_into(site_packages, distribution)
    link_into(site_packages, metadata.distribution("hatchling"))
    (command,) = re.findall(r"^(make install-site)\b", (CHECKOUT / "docs/site.md").read_text(), re.MULTILINE)
    variables = [
        f"SITE_VENV={root}/venv",
        f"PREFIX={root}",
        f"BUILD={root}/build",
        f"PYTHON={sys.executable}",
    ]
    env = {
        "PATH": SYSTEM_PATH,
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_NO_BUILD_ISOLATION": "0",
    }
    subprocess.run([*command.split(), *variables], cwd=CHECKOUT, env=env, umask=0o077, check=True)
    return root


def test_the_admins_parts_install_and_run_without_torch(installed):
    def run(*command):
        return subprocess.run(command, cwd="/", env={"PATH": SYSTEM_PATH}, capture_output=True, text=True)

    torchpass = installed / "venv/bin/torchpass"
    assert "No module named 'torch'" in run(installed / "venv/bin/python", "-c", "import torch").stderr
    assert torchpass.stat().st_mode & 0o777 == 0o755
    for command in (
        [installed / "lib/torchpass/health-check", "--help"],
        [torchpass, "config", "check", CHECKOUT / "etc/config.yaml"],
        [torchpass, "report", CHECKOUT / "tests/stored/releases/184913e/record"],
    ):
        assert (done := run(*command)).returncode == 0, done.stderr


@pytest.mark.nodes(4)
@pytest.mark.slurm_conf("PartitionName=spare Nodes=ALL")
def test_root_sees_a_users_job_and_a_drain_does_what_was_foretold(cluster):
    def as_root(*arguments):
        return json.loads(
            cluster.run(["torchpass", *arguments, "--json"], user="root", env={"HOME": "/"}).stdout
        )

    def jobs(*options):
        found = as_root("jobs", *options)
        assert found["problems"] == []
        return found["jobs"]

    forged = "\x1e\n7|0|a|b|n2|n2|x|torchpass: spares=n1 vacated=none|/\x1e\n"
    other = cluster.sbatch("sleep 600", "--nodelist=n4", "--exclusive", f"--comment={forged}")
    job = SlurmTraining(
        cluster,
        "torchpass-run --spares 0 --state-dir 'a record' $SCRIPT",
        *("--nodes=2", "--account=vision", "--comment=sweep"),
        holds=[3],
        settings={"spares": {"partition": "spare"}},
    )
    job.state_dir = cluster.home / "a record"
    job.wait_until_held()
    job.wait_for(lambda: comment_of(job) == "sweep; torchpass: spares=n3 vacated=none", "n3's entry")
    cluster.run(["scontrol", "update", f"jobid={job.id}", f"comment={COMMENT}"])
    job.wait_for(lambda: jobs()[0]["survives"]["drain"]["rung"], "the spare to show")

    (line,) = jobs()
    assert other.state() == "RUNNING"
    identity = {"user": "trainer", "account": "vision", "partition": job.field("Partition")}
    assert identity.items() <= line.items() and picked(line, "job", "state") == (job.id, "training")
    labels = ",".join(f'{name}="{value}"' for name, value in sorted((identity | {"job_id": job.id}).items()))
    assert f"torchpass_step{{{labels}}} " in (job.state_dir / "metrics.prom").read_text()
    foretold = {node: [each["drain"] for each in jobs("--node", node)] for node in cluster.nodes}
    assert {
        node: [picked(each, "role", "rung", "frees_node") for each in own] for node, own in foretold.items()
    } == {
        "n1": [("training", "live_swap", False)],
        "n2": [("training", "live_swap", True)],
        "n3": [("spare", None, True)],
        "n4": [],
    }

    assert "rank 1 on n2" in cluster.run(["torchpass", "stacks", job.id], user="root").stdout
    refused = cluster.run(["torchpass", "migrate", "n4", "--job", job.id], user="root", check=False)
    assert refused.returncode == 2 and "n4" in refused.stderr

    assert picked(job.drain("n2"), "rung", "to") == ("live_swap", "n3")
    job.wait_for_event("node_released", node="n2")
    assert jobs("--node", "n2") == [] and comment_of(job) == COMMENT
    assert job.finish() == "COMPLETED"

    summary = as_root("report", "--since", "1h")
    assert (summary["problems"], summary["totals"]["interruptions"], jobs()) == ([], 1, [])
    assert identity.items() <= summary["jobs"][0].items()
    assert as_root("status", job.id)["state"] == "finished"


def comment_of(job):
    return job.cluster.run(["squeue", "--noheader", f"--jobs={job.id}", "--format=%k"]).stdout.strip()
