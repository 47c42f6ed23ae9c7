"""A broadcast that the set-up's record cannot hold, and a group that a move need not touch."""

import pytest

from support.local_job import site_settings


@pytest.fixture
def job(train, tmp_path):
    env = site_settings(tmp_path, move={"setup_record_limit": "0"})
    return lambda **variables: train("", [2], "broadcasting.py", env=env | variables)


def stored(job):
    return list(job.state_dir.glob("launches/*/setup/leftovers/broadcast-*"))


def test_a_replacement_gets_the_first_broadcast_and_the_others_keep_their_own_group(job, reference):
    job = job(TEST_FAULTS="1:6:forward:SIGKILL")
    job.wait_until_held()
    assert [each.stat().st_size for each in stored(job)] == [4 * 128 * 129]
    assert job.migrate("n3").returncode == 0
    assert job.wait() == 0

    assert [event["rung"] for event in job.events("move_finished") + job.events("recovery_finished")] == [
        "live_swap"
    ] * 2
    weights = [note["weight"] for rank in range(3) for note in job.results.notes(rank, "set-up")]
    assert len(weights) == 5 and len(set(weights)) == 1
    calls = [note["calls"] for note in job.results.notes(0, "pair")]
    assert calls[:6] == list(range(calls[0], calls[0] + 6)) and calls[-1] < calls[5]
    job.results.assert_identical_but_for_repeats(reference("", "broadcasting.py"), 1)
    assert not stored(job)


@pytest.mark.long
def test_a_damaged_file_costs_the_live_swap_and_no_bit(job, reference):
    job = job()
    job.wait_until_held()
    (file,) = stored(job)
    file.write_bytes(bytes(file.stat().st_size))
    assert job.migrate("n3").returncode == 0
    assert job.wait() == 0
    assert [event["rung"] for event in job.events("move_finished")] == ["warm_restart"]
    assert "the state directory lacks the rest" in job.stderr
    job.results.assert_identical_to(reference("", "broadcasting.py"))
