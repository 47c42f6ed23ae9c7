"""Slurm empties a job's output files when it runs the job again, and nothing that they held is lost."""

import signal

import pytest

from cluster.test_requeue import start_again_now
from support.slurm_training import USERS_SRUN, Launched, SlurmTraining
from support.waiting import wait_until

pytestmark = pytest.mark.nodes(2)

SAY_RUN = 'run=${SLURM_RESTART_COUNT:-0}; echo "out $run"; echo "err $run" >&2'
REQUEUE = """python -c '
import os
from torchpass_launcher.scheduler.slurm import Slurm
Slurm(os.environ["SLURM_JOB_ID"], 0).requeue()'"""


def said(folder):
    """The batch script's own lines, by file."""
    files = {path.name: path.read_text().splitlines() for path in folder.iterdir() if path.is_file()}
    found = {name: [line for line in lines if line[:4] in ("out ", "err ")] for name, lines in files.items()}
    return {name: " ".join(lines) for name, lines in found.items() if lines}


def test_a_requeue_of_our_own_empties_no_file_however_it_is_named(cluster):
    # Some releases take no new name for standard error. The file is then renamed.
    cases = {
        "default": ([], {"slurm-1.out": "out 0 err 0", "slurm-1.out.restart1": "out 1 err 1"}),
        "array": (["--array=7"], {"slurm-2_7.out": "out 0 err 0", "slurm-2_7.out.restart1": "out 1 err 1"}),
        "append": (["--open-mode=append", "-o", "log"], {"log": "out 0 err 0 out 1 err 1"}),
        "pattern": (
            ["-J", "a b", "-o", "%x%%%3j.%u", "-e", "/dev/null"],
            {"a b%004.trainer": "out 0", "a b%004.trainer.restart1": "out 1"},
        ),
        "apart": (["-o", "log", "-e", "%N.%4j"], ["err 0", "err 1", "out 0", "out 1"]),
        "twice": (["-o", "log", "-e", "log"], ["out 0 err 0", "out 1 err 1"]),
    }
    script = f"trap '' TERM; {SAY_RUN}; [ $run = 1 ] || {REQUEUE}"
    jobs = {}
    for name, (options, _) in cases.items():
        folder = cluster.write(f"{name}/keep", "").parent
        jobs[name] = cluster.sbatch(script, "--mem=100", f"--chdir={folder}", *options)

    for name, (_, expected) in cases.items():
        assert (jobs[name].wait(), jobs[name].field("Restarts")) == ("COMPLETED", "1")
        found = said(cluster.home / name)
        assert (found if isinstance(expected, dict) else sorted(found.values())) == expected
    next_file = cluster.home / "default/slurm-1.out.restart1"
    assert f"the job's next run writes to {next_file}" in jobs["default"].output()


@pytest.mark.long
@pytest.mark.slurm_conf("JobFileAppend=1")
def test_where_the_site_appends_the_output_stays_in_one_file(cluster):
    job = cluster.sbatch(f"trap '' TERM; {SAY_RUN}; [ $run = 1 ] || {REQUEUE}")
    assert job.wait() == "COMPLETED"
    assert said(cluster.home) == {"slurm-1.out": "out 0 err 0 out 1 err 1"}


@pytest.mark.long
@pytest.mark.parametrize("srun", ["", USERS_SRUN], ids=["alone", "users_srun"])
def test_after_slurms_own_requeues_the_earlier_output_is_beside_the_file(cluster, srun):
    cluster.write("worker.sh", '[ "$SLURM_RESTART_COUNT" = 2 ] || { echo training; exec sleep infinity; }')
    job = Launched(
        cluster, f"{SAY_RUN}\n{srun} torchpass-run --no-python sh worker.sh", "-o", "log", "-e", "errors"
    )

    def wait_until_copied(run):
        def copies():
            return b"".join(path.read_bytes() for path in job.state_dir.glob(f"output/1.{run}.*"))

        job.wait_for(lambda: copies().count(b"training") == 2 and b"err" in copies(), "the copy")

    wait_until_copied(0)
    cluster.scontrol("requeue", job.id)
    start_again_now(job)
    wait_until_copied(1)
    for node in cluster.nodes:  # No process of the job gets a last word.
        cluster.crash(node)
    cluster.scontrol("requeue", job.id)
    for node in cluster.nodes:
        cluster.revive(node)

    def start_again():
        for update in (["nodename=n[1-2]", "state=resume"], [f"jobid={job.id}", "starttime=now"]):
            cluster.run(["scontrol", "update", *update], user="root", check=False)
        return "out 2" in job.output()

    wait_until(start_again, "the third run", timeout=120, interval=3)
    assert job.wait() == "COMPLETED"

    assert said(cluster.home) == {
        f"{name}{suffix}": f"{stream} {run}"
        for name, stream in (("log", "out"), ("errors", "err"))
        for run, suffix in enumerate([".1.before-restart1", ".1.before-restart2", ""])
    }
    assert (cluster.home / "log.1.before-restart2").read_text().count("training") == 2


@pytest.mark.long
@pytest.mark.nodes(3)
@pytest.mark.parametrize("has_released", [False, True], ids=["whole", "after_a_release"])
def test_a_job_with_no_spare_left_keeps_the_output_of_both_runs(cluster, light_reference, has_released):
    """Once a job has released a node, some releases of Slurm refuse every change to it."""
    batch_script = f"{SAY_RUN}\ntorchpass-run --nnodes 2 $SCRIPT"
    job = SlurmTraining(cluster, batch_script, f"--nodes={2 + has_released}", holds=[6])
    if has_released:
        job.drain("n2")
        job.wait_for_event("node_released")
        cluster.resume("n2")
    job.wait_until_held()

    job.agent("n3" if has_released else "n2").kill(signal.SIGKILL)
    job.let_go()
    start_again_now(job)
    assert job.wait() == "COMPLETED"

    found = said(cluster.home)
    assert sorted(found.values()) == ["out 0 err 0", "out 1 err 1"]
    assert "the job goes back to the queue" in (cluster.home / min(found, key=found.get)).read_text()
    job.assert_exact(light_reference)
