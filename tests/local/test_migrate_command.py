"""`torchpass migrate`: finding the job, choosing the spare, and refusing what cannot be done."""

import subprocess

from support.local_job import BIN, clean_environment
from support.puppets import PUPPET, STEPPER, Puppets


def migrate(home, *arguments):
    """From another directory than the job's."""
    (home / "elsewhere").mkdir(exist_ok=True)
    command = [BIN / "torchpass", "migrate", *arguments]
    env = clean_environment(home)
    return subprocess.run(command, cwd=home / "elsewhere", env=env, capture_output=True, text=True)


def assert_refused(done, named):
    __tracebackhide__ = True
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert line.startswith("torchpass: error: ")
    assert named in line


def test_a_healthy_leaver_becomes_a_spare_and_swapped_out_nodes_do_not_fail_the_job(launch, tmp_path):
    ranks = Puppets(tmp_path, 2)
    job = launch("torchpass-run", "--standalone", "--nnodes", 2, "--spares", 2, STEPPER, env=ranks.env)
    job.wait_for(lambda: job.events("protected"), "the loop")
    job_id = job.state_dir.name

    assert_refused(migrate(tmp_path, "n9"), "none of your running jobs has a node n9")
    assert_refused(migrate(tmp_path, "n9", "--job", job_id), f"n9 holds no ranks of job {job_id}")
    assert_refused(migrate(tmp_path, "n3"), "Name one of n1, n2.")
    assert_refused(migrate(tmp_path, "n1", "--to", "n2"), "n2 is not a healthy spare")
    assert_refused(migrate(tmp_path, "n1", "--to", "n9"), "Name one of n3, n4.")
    for arguments, moved in [
        (["n2", "--to", "n4", "--job", job_id], "rank 1 moved n2 -> n4"),
        (["n1", "--to", "n2", "--job", job.state_dir], "rank 0 moved n1 -> n2"),
        (["n4"], "rank 1 moved n4 -> n3"),
    ]:
        done = migrate(tmp_path, *arguments)
        assert (done.returncode, done.stderr) == (0, "")
        assert done.stdout.startswith(f"torchpass: {moved} at step ")
    (tmp_path / "go0").touch()

    assert job.wait() == 0
    assert all(final["total"] == 2 * final["steps"] for (final,) in ranks.all_notes("final"))
    assert len(job.events("move_started")) == 3
    assert_refused(migrate(tmp_path, "n2", "--job", job_id), "the job has ended (all ranks finished)")
    assert_refused(migrate(tmp_path, "n2"), "none of your running jobs")


def test_with_no_spare_the_job_goes_on(launch, tmp_path):
    ranks = Puppets(tmp_path, 1)
    job = launch("torchpass-run", PUPPET, env=ranks.env)
    job.wait_for(lambda: ranks.all_have("start"), "the rank")

    assert_refused(migrate(tmp_path, "n1"), "no spare is left")

    ranks.order()
    assert job.wait() == 0


def test_no_such_job(tmp_path):
    assert_refused(migrate(tmp_path, "n1", "--job", "absent"), "no record of a job 'absent'")
    assert_refused(migrate(tmp_path, "n1", "--job", tmp_path), "no record of a job")
