"""The SPANK plugin and the filter, installed by `make install` and loaded by a real Slurm."""

import re
import subprocess

import pytest

from support.slurm_cluster import CHECKOUT, Cluster
from support.slurm_plugin import load_plugin
from support.slurm_training import SAY_RANK, USERS_SRUN, Launched, SlurmTraining

pytestmark = [
    pytest.mark.nodes(4),
    pytest.mark.slurm_conf("CliFilterPlugins=lua", "PartitionName=small Nodes=ALL"),
]

SITE = """\
spares: {default: 2, max: 3}
partitions:
  main:
    spares: {max: 2}
  small:
    spares: {max: 1}
"""
OTHER_HOOKS = """\
function slurm_cli_setup_defaults() return slurm.SUCCESS end
function slurm_cli_post_submit() return slurm.SUCCESS end
"""


def sites_own_filter(directory):
    """The manual's, with a rule of the site's own."""
    snippet = (CHECKOUT / "docs/site.md").read_text().partition("```lua")[2].partition("```")[0]
    with_rule = snippet.replace("-- your own rules", 'options["comment"] = "ours"')
    return OTHER_HOOKS + with_rule.replace("/usr/local/lib/torchpass", str(directory))


@pytest.fixture
def installed(cluster):
    cluster.write_system_config(SITE)
    return load_plugin(cluster)


def size(cluster, options):
    """The nodes and tasks of a job that is held in the queue."""
    job = cluster.sbatch("true", "--hold", *options.split())
    return int(job.field("NumNodes").partition("-")[0]), int(job.field("NumTasks"))


def refusal(cluster, *options):
    submitted = cluster.run(["sbatch", *options, "--wrap=true"], check=False)
    assert submitted.returncode and "Submitted" not in submitted.stdout
    return submitted.stderr


def test_the_filter_sizes_jobs_within_the_sites_rules_and_leaves_others_alone(cluster, installed):
    assert "--torchpass-spares=N" in cluster.run(["sbatch", "--help"]).stdout
    assert size(cluster, "-N2 -n4") == (2, 4)
    assert size(cluster, "-N2 -n4 --torchpass-spares=1") == (3, 6)
    assert size(cluster, "-N1 -n1 --torchpass") == (3, 3)
    assert size(cluster, "-N1 -n1 --torchpass --partition=main,small") == (2, 2)
    directives = "#SBATCH --nodes=2 --gpus=4\n#SBATCH --torchpass-spares 2\ntrue"
    assert re.fullmatch(r"gres.gpu.8", cluster.sbatch(directives, "--hold").field("TresPerJob"))

    assert "cap of 2 in partition main" in refusal(cluster, "-N1", "--torchpass-spares=3")
    assert "cap of 1 in partition small" in refusal(cluster, "-N1", "-psmall", "--torchpass-spares=2")
    assert "Give a whole number" in refusal(cluster, "-N1", "--torchpass-spares=%s'; touch run; '")
    assert not (cluster.home / "run").exists()
    for options in (["-N1-2"], ["-n4"]):
        assert "Give --nodes=N" in refusal(cluster, "--torchpass", *options)
    assert "cannot share evenly" in refusal(cluster, "--torchpass", "-N2", "--gpus=3")
    if "--segment" in cluster.run(["sbatch", "--help"]).stdout:
        assert "Give --torchpass-spares=2" in refusal(cluster, "-N2", "--segment=2", "--torchpass-spares=1")
    assert "heterogeneous" in refusal(cluster, "-N1", ":", "-N1", "--torchpass")
    assert "Use --export" in refusal(cluster, "--torchpass", "-N1", "--export-file=/dev/null")

    own_filter = cluster.directory / "etc/cli_filter.lua"
    own_filter.write_text(sites_own_filter(installed))
    job = cluster.sbatch("true", "--hold", "-N2", "-n2", "--torchpass-spares=1")
    assert (job.field("Comment"), job.field("NumTasks")) == ("ours", "3")
    own_filter.write_text(sites_own_filter("/not/installed"))
    assert size(cluster, "-N2 -n2") == (2, 2)
    assert "no spares were added" in refusal(cluster, "-N2", "--torchpass-spares=1")


def test_a_batch_script_sees_the_counts_that_it_asked_for_and_its_steps_reach_the_spare(cluster, installed):
    steps = ["", "-N $SLURM_NNODES -n $SLURM_NTASKS", "-N1 -n1 -G1", "-n1 -G1", "-w n1,n2"]
    script = [
        "echo $SLURM_NNODES $SLURM_JOB_NUM_NODES $SLURM_NTASKS $SLURM_NPROCS $SLURM_GPUS $SLURM_OPEN_MODE",
        *(f"echo $(srun -Q {step} printenv SLURMD_NODENAME 2>/dev/null | sort)" for step in steps),
        "srun echo torchrun | wc -l",
    ]
    job = cluster.sbatch("\n".join(script), "-N2", "-n4", "--gpus=4", "--torchpass-spares=1")
    assert job.wait() == "COMPLETED"

    counts, bare, sized, one_node, one_task, named, torchrun = job.output().splitlines()
    assert counts == "2 2 4 4 4 a"
    assert bare == sized and (len(bare.split()), set(bare.split())) == (6, {"n1", "n2", "n3"})
    assert (len(one_node.split()), len(one_task.split())) == (1, 1)
    assert (set(named.split()), torchrun) == ({"n1", "n2"}, "4")


def test_an_unchanged_script_trains_on_its_own_node_count_and_outlives_a_node(
    cluster, installed, light_reference
):
    batch_script = cluster.write(
        "train.sbatch",
        "#!/bin/bash\n#SBATCH --nodes=2 --ntasks=2 --cpus-per-task=2 --gpus=2\n"
        "sbatch --parsable --hold --nodes=1 --wrap=true >child\n"
        "torchpass-run --nnodes $SLURM_NNODES $SCRIPT\n",
    )
    job = SlurmTraining(cluster, batch_script, "--torchpass-spares=1", holds=[3])

    def take_n2_down():
        cluster.scontrol("update", "nodename=n2", "state=down", "reason=dead")
        job.wait_for_event("node_lost", node="n2")

    # Without --no-kill, Slurm would requeue the job.
    job.fail_by(take_n2_down)
    assert job.wait() == "COMPLETED"

    assert job.field("Restarts") == "0"
    assert job.recoveries() == [("live_swap", [1], ["n3"])]
    assert job.events("no_kill_missing") == []
    job.assert_exact(light_reference)
    child = (cluster.home / "child").read_text().strip()
    assert cluster.run(["squeue", "-h", "-j", child, "-o", "%D"]).stdout == "1\n"


def test_the_launcher_holds_a_job_to_the_cap_and_the_locks(cluster, installed):
    raised = cluster.write("raised.yaml", "spares: {max: 3}")
    attempts = ["--nnodes 1", f"--site-config {raised} --spares 3"]
    script = "\n".join(f"torchpass-run {flags} {SAY_RANK}; echo status $?" for flags in attempts)
    job = Launched(cluster, script)
    job.wait()

    over_cap, locked = job.lines("torchpass: error: ")
    assert "holds 3 spares, and this site allows 2" in over_cap
    assert "spares.max: locked by /etc/torchpass/config.yaml:4" in locked
    assert (job.lines("status"), job.lines("rank")) == (["status 2"] * 2, [])


@pytest.mark.long
@pytest.mark.parametrize(
    ("submit", "option", "srun"),
    [(Cluster.sbatch, "--export=NONE", f"{USERS_SRUN} --export=ALL"), (Cluster.salloc, "--ntasks=2", "")],
    ids=["users_srun_with_no_exports", "salloc"],
)
def test_added_nodes_are_spares_however_the_job_starts(cluster, installed, submit, option, srun):
    script = f"export PATH={cluster.path}\n{srun} torchpass-run {SAY_RANK}"
    job = Launched(cluster, script, "--nodes=2", "--torchpass-spares=1", option, submit=submit)

    assert job.wait() == "COMPLETED"
    assert sorted(job.lines("rank ")) == ["rank 0 of 2 on n1", "rank 1 of 2 on n2"]
    assert job.events("job_started")[0]["spares"] == ["n3"]


@pytest.mark.long
def test_the_doctor_names_a_plugin_that_was_built_for_another_slurm(cluster, installed):
    assert "built for another release" not in cluster.run("torchpass doctor", check=False).stdout

    [plugin] = installed.glob("*.so")
    plugin.unlink()
    source = 'const char plugin_name[] = "torchpass", plugin_type[] = "spank"; const int plugin_version = 1;'
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", plugin], input=source, text=True, check=True)

    assert "built for another release" in cluster.run("torchpass doctor", check=False).stdout
