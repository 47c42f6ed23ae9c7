"""With no spare left the snapshot goes to disk, and a new job goes on from it or refuses it whole."""

import re
import shlex
import shutil

import pytest

from support.agents import kill_agents
from support.local_job import Training
from support.training import SCRIPTS

FEATURES = "sampler workers persistent augment functions"


@pytest.fixture(scope="module")
def stranded(tmp_path_factory):
    """A job that has lost a node in its second epoch, and has ended for want of a spare."""
    job = Training(tmp_path_factory.mktemp("stranded"), SCRIPTS / "train.py", FEATURES, [10], 3, 1, 0)
    try:
        job.wait_until_held()
        kill_agents(job, "n2")
        job.let_go()
        job.wait()
    finally:
        job.kill()
    print(job.stderr)
    return job


@pytest.fixture
def snapshot(stranded, tmp_path):
    return shutil.copytree(stranded.state_dir, tmp_path / "earlier")


def refusal(job):
    assert job.wait() == 2
    assert job.results.ranks == []
    (line,) = [line for line in job.stderr.splitlines() if line.startswith("torchpass: error: ")]
    return line


def test_the_job_exits_75_and_the_printed_flag_resumes_it_exactly(stranded, train, reference, tmp_path):
    assert stranded.process.returncode == 75
    (stored,) = stranded.events("snapshot_stored")
    assert stored["step"] == 10
    printed = re.search(r"run torchpass-run again with (--resume .+) before the script", stranded.stderr)
    for notes in stranded.directory.glob("rank*.jsonl"):
        shutil.copy(notes, tmp_path)

    # The steps to hold at are numbers, which would otherwise be the snapshot's.
    job = train(FEATURES, spares=0, options=shlex.split(printed[1]), env={"TORCHPASS_LEAVE": "HOLDS"})

    assert job.wait() == 0
    assert [(event["rung"], event["step"]) for event in job.events("resumed")] == [("requeue", 10)]
    assert job.results.takeovers() == {0: [10], 1: [10], 2: [10]}
    job.results.assert_identical_but_for_repeats(reference(FEATURES), 1)


def test_a_damaged_snapshot_is_refused_by_name(train, snapshot):
    (part,) = snapshot.glob("snapshots/*/rank-1")
    content = bytearray(part.read_bytes())
    content[len(content) // 2] ^= 1
    part.write_bytes(content)
    line = refusal(train(FEATURES, spares=0, options=["--resume", snapshot]))
    assert f"{part}: it is damaged" in line


@pytest.mark.long
def test_another_scripts_snapshot_is_refused_by_name(train, snapshot):
    line = refusal(train(script="own_loop.py", spares=0, options=["--resume", snapshot]))
    assert re.search(r"the snapshot \S+ is from another script: \S*train.py, not \S*own_loop.py", line)


@pytest.mark.long
def test_another_world_sizes_snapshot_is_refused_by_name(train, snapshot):
    line = refusal(train(FEATURES, nodes=2, spares=0, options=["--resume", snapshot]))
    assert re.search(r"the snapshot \S+ is from world size 3, and this job has 2", line)
