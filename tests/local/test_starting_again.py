"""What a script finds when it starts again: after its signal handler, a kill in the set-up, or alone."""

import pytest

from support.local_job import Launch
from support.training import SCRIPTS, events

SCRIPT = SCRIPTS / "transparent" / "interruptible.py"
LAYOUT = ["--transparent", "--standalone", "--nnodes", 2, "--spares", 0]


def lines(job, start):
    return sorted(line for line in job.stdout.splitlines() if line.startswith(start))


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    job = Launch(
        tmp_path_factory.mktemp("torchrun"), "torchrun", "--standalone", "--nproc-per-node=2", SCRIPT
    )
    assert job.wait() == 0
    assert len(lines(job, "result")) == 2
    return lines(job, "result")


def test_a_kill_in_the_set_up_makes_no_replacement_and_a_stop_flag_is_not_stored(launch, expected, tmp_path):
    features = {"TEST_FEATURES": "killed_in_setup checkpoint stop"}
    job = launch("torchpass-run", *LAYOUT, SCRIPT, env=features)

    assert job.wait() == 0
    assert [event["rung"] for event in job.events("recovery_finished")] == ["cold_restart"]
    assert lines(job, "replacement") == ["replacement 0"] * 4
    assert lines(job, "result") == []
    assert job.events("snapshot_stored")[-1]["step"] == 22

    flags = ["--resume", job.state_dir, "--state-dir", tmp_path / "later"]
    later = launch("torchpass-run", *LAYOUT, *flags, SCRIPT, env=features, name="later")

    assert later.wait() == 0
    assert [(event["rung"], event["step"]) for event in events(tmp_path / "later", "resumed")] == [
        ("requeue", 22)
    ]
    assert lines(later, "replacement") == ["replacement 1"] * 2
    assert lines(later, "result") == expected


@pytest.mark.long
def test_a_set_up_that_waits_for_another_rank_becomes_a_warm_restart_and_is_tried_once(launch, expected):
    job = launch(
        "torchpass-run", *LAYOUT, SCRIPT, env={"TEST_FEATURES": "neighbour killed_at_8 killed_at_30"}
    )

    assert job.wait() == 0
    recoveries = job.events("recovery_finished")
    assert [event["rung"] for event in recoveries] == ["warm_restart"] * 2
    assert all("may be waiting for another rank" in event["reason"] for event in recoveries)
    assert (job.state_dir / "n2.log").read_text().count("started rank 1 (live)") == 1
    assert lines(job, "result") == expected
