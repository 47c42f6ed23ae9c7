"""The recipe for submitit in sbatch_examples, as users get it, on Slurm."""

import signal

from support.local_job import Launch
from support.slurm_cluster import CHECKOUT, Job
from support.slurm_training import SlurmTraining
from support.training import SCRIPTS, Results
from support.waiting import wait_until


def under_torchrun(directory):
    results = Results(directory)
    env = results.environment("range") | {"OMP_NUM_THREADS": "1"}
    layout = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    torchrun = Launch(directory, "torchrun", *layout, SCRIPTS / "own_loop.py", env=env)
    try:
        assert torchrun.wait() == 0, torchrun.stderr
    finally:
        torchrun.kill()
    return results


def submit(cluster, recipe, env):
    """In the background, since the recipe waits for the job's result."""
    printed = cluster.write("printed", "")
    command = f"python {recipe} $SCRIPT >printed 2>errors; echo $? >status"
    cluster.run(f"setsid --fork bash -c '{command}' </dev/null &>/dev/null", env=env)
    return Job(cluster, wait_until(lambda: printed.read_text().split(), "the job's id")[0])


def test_the_job_outlives_a_kill_a_drain_and_a_requeue_and_submitit_gets_its_result(cluster, tmp_path):
    expected = under_torchrun(tmp_path)
    recipe = CHECKOUT / "sbatch_examples" / "with_submitit.py"
    job = SlurmTraining(cluster, recipe, holds=[3, 6, 9], submit=submit)

    job.fail_by(lambda: job.worker(1).kill(signal.SIGKILL))
    job.drain("n2")
    job.let_go()
    job.wait_until_held()
    job.wait_for_event("node_released")
    cluster.resume("n2")
    job.agent("n3").kill(signal.SIGKILL)
    job.let_go()
    job.wait_for(lambda: job.field("Restarts") == "1" and job.state() != "COMPLETING", "the requeue")
    cluster.run(["scontrol", "update", f"jobid={job.id}", "starttime=now+2"], user="root", check=False)

    assert job.wait() == "COMPLETED"
    assert [rung for rung, *_ in job.recoveries()] == ["live_swap"]
    assert job.moves() == [("n2", "n3", "drain", "live_swap")]
    assert [event["step"] for event in job.events("resumed")] == [9]
    job.assert_exact(expected)
    file = cluster.home / "status"
    status = wait_until(lambda: file.exists() and file.read_text().split(), "submitit to get the result")
    assert status == ["0"], (cluster.home / "errors").read_text()
