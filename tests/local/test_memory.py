"""A job that is near its memory limit gives up protection, and stays within the limit.

The agents are told a limit as Slurm would tell it, and the tests add up the memory of a node's processes.
Where a cgroup can be made, the kernel enforces one too.
"""

import os
import re
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from support.agents import agents
from support.cgroups import MemoryCgroup
from support.local_job import Training
from support.training import SCRIPTS

pytestmark = pytest.mark.long

STATE, PEAK = 72, 400
"""Of swelling.py, in MiB."""


def used_by(agent):
    """In MiB: private pages, with shared ones divided up, and the pages of snapshots."""
    private, blocks = 0, {}
    for process in (agent, *agent.children(recursive=True)):
        with suppress(OSError, TypeError):
            rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            private += int(re.search(r"Pss_Anon:\s+(\d+)", rollup)[1]) * 1024
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                with suppress(OSError):
                    if "memfd:" in os.readlink(link):
                        blocks[link.stat().st_ino] = link.stat().st_blocks * 512
    return (private + sum(blocks.values())) / 2**20


def peak_until_held(job, hold):
    peaks = [0]

    def is_held():
        with suppress(KeyError, psutil.Error):
            peaks.append(used_by(agents(job)["n1"]))
        return job.results.is_held(hold, job.world_size)

    job.wait_for(is_held, "the ranks to be held")
    return max(peaks)


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """What a node uses between two steps with no snapshots."""
    options = ["--snapshot-every", 0]
    job = Training(tmp_path_factory.mktemp("bare"), SCRIPTS / "swelling.py", "", [2], 2, 1, 0, options)
    try:
        job.wait_until_held()
        return used_by(agents(job)["n1"])
    finally:
        job.kill()


@pytest.fixture
def limited(train, bare):
    def start(room, features, holds, **variables):
        """`room` is what the limit leaves at the peak of a step, beyond the margin of an eighth."""
        limit = int((bare + PEAK + room) * 8 / 7)
        env = {"SLURM_MEM_PER_NODE": str(limit), "TEST_PEAK": str(PEAK), **variables}
        return train(features, holds, "swelling.py", 2, options=["--snapshot-every", "auto"], env=env), limit

    return start


def test_copies_for_a_peer_go_first_and_a_failed_worker_is_still_replaced(limited, reference):
    job, _ = limited(3 * STATE, "", [3], TEST_FAULTS="1:6:forward:SIGKILL")
    job.wait_until_held()
    job.wait_for(lambda: job.events("protected"), "the job to be protected")
    assert "copies of another node's snapshots do not fit in memory" in job.stderr
    job.wait_for(lambda: "for copies of another node's" in job.torchpass("status").stdout, "status to say so")
    job.let_go()
    assert job.wait() == 0
    assert [event["rung"] for event in job.events("recovery_finished")] == ["live_swap"]
    assert "--snapshot-every 0" not in job.stderr
    job.results.assert_identical_but_for_repeats(reference("", "swelling.py", 2), 6)


def test_memory_is_given_back_in_the_step_that_needs_it_and_a_move_still_works(limited, reference):
    job, limit = limited(-STATE // 3, "gradually", [3, 4, 5], TEST_PEAK_FROM="4")
    job.wait_until_held()
    job.wait_for(lambda: job.events("protected"), "the job to be protected")
    # The copy for the peer is sent in the background.
    job.wait_for(lambda: used_by(agents(job)["n1"]) + PEAK > limit, "the snapshots to take the peak's room")
    before = used_by(agents(job)["n1"])
    assert "do not fit" not in job.stderr and before + PEAK > limit
    job.let_go()
    assert before < peak_until_held(job, 1) < limit
    job.let_go()
    job.wait_until_held()
    assert re.search(rf"n\d needs \d+ MiB with them, and has {limit} MiB.*--snapshot-every 0", job.stderr)
    job.wait_for(lambda: "keeps no snapshots" in job.torchpass("status").stdout, "status to say so")
    assert job.migrate("n2").returncode == 0
    assert job.wait() == 0
    assert [event["rung"] for event in job.events("move_finished")] == ["live_swap"]
    job.results.assert_identical_to(reference("", "swelling.py", 2))


def test_a_move_that_would_not_fit_is_refused_and_training_goes_on(train, bare, reference):
    env = {"SLURM_MEM_PER_NODE": str(int(bare + STATE))}
    job = train("", [3], "swelling.py", 2, options=["--snapshot-every", "auto"], env=env)
    refused = job.migrate("n2")
    assert refused.returncode == 1 and "no memory for one copy" in refused.stdout + refused.stderr
    assert job.wait() == 0
    job.results.assert_identical_to(reference("", "swelling.py", 2))


@pytest.fixture(scope="module")
def bare_in_cgroup(tmp_path_factory):
    """All that a job of one rank uses between two steps with no snapshots, in MiB."""
    with closing(MemoryCgroup()) as cgroup:
        layout = (SCRIPTS / "swelling.py", "", [2], 1, 1, 0, ["--snapshot-every", 0])
        Training(tmp_path_factory.mktemp("bare"), *layout, cgroup=cgroup).wait_until_held()
        return cgroup.used()


@pytest.mark.parametrize("is_in_time", [True, False], ids=["freed in time", "too late"])
def test_a_job_that_fits_its_cgroup_without_snapshots_finishes(train, bare_in_cgroup, reference, is_in_time):
    """An agent that has started before the limit was set cannot be in time."""
    limit = bare_in_cgroup + PEAK + 1.5 * STATE
    with closing(MemoryCgroup()) as cgroup:
        if is_in_time:
            cgroup.limit(limit)
        env, options = {"TEST_PEAK": str(PEAK), "TEST_PEAK_FROM": "4"}, ["--snapshot-every", 1]
        job = train(
            is_in_time * "gradually", [3, 5], "swelling.py", 1, 1, 0, options=options, env=env, cgroup=cgroup
        )
        job.wait_until_held()
        assert "do not fit" not in job.stderr and cgroup.used() + PEAK > limit
        cgroup.limit(limit)
        job.let_go()
        job.wait_for(lambda: "--snapshot-every 0" in job.stderr, "snapshots to be given up")
        job.wait_until_held()
        job.wait_for(lambda: cgroup.shared() < STATE, "the last snapshot to be freed")
        job.let_go()
        assert job.wait() == 0
        assert cgroup.kills() == (not is_in_time)
    rungs = [event["rung"] for event in job.events("recovery_finished")]
    assert rungs == ([] if is_in_time else ["warm_restart"])  # Its only rank has been killed.
    assert ("killed for want of memory" in job.stderr) != is_in_time
    job.results.assert_identical_but_for_repeats(reference("", "swelling.py", 1), 1)
