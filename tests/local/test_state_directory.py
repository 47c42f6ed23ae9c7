"""The state directory is deleted, full, read-only or hanging, and then a node is lost."""

import os
import shutil
from pathlib import Path

import pytest

from support.agents import agents, has_ended, kill_agents
from support.disks import Disk
from support.local_job import site_settings
from support.training import events
from torchpass_launcher.statedir import stored_snapshot

TRAINING = {"features": "range only_appends", "script": "own_loop.py", "nodes": 2}


@pytest.fixture
def disk(tmp_path):
    with Disk(tmp_path / "disk") as mounted:
        yield mounted


@pytest.fixture
def expected(reference):
    return reference("range", "own_loop.py", 2)


def wait_for_swaps(job, count):
    job.wait_for(lambda: job.stderr.count("recovered by a live swap") == count, "the recovery")


def last_error(job):
    return [line for line in job.stderr.splitlines() if line.startswith("torchpass: error: ")][-1]


def test_after_its_deletion_a_lost_coordinator_is_replaced_and_a_snapshot_can_be_stored(
    train, expected, tmp_path
):
    state = tmp_path / "state"
    job = train(holds=[4, 8], options=["--state-dir", state], **TRAINING)
    job.wait_until_held()
    agents(job)["n1"].suspend()  # It would make the directory again itself.
    shutil.rmtree(state.rename(tmp_path / "deleted"))
    kill_agents(job, "n1")
    job.let_go()
    wait_for_swaps(job, 1)
    job.wait_until_held()
    shutil.rmtree(state.rename(tmp_path / "deleted"), ignore_errors=True)
    kill_agents(job, "n3")
    job.let_go()

    assert job.wait() == 75
    assert job.stderr.count(f"the state directory {state} was deleted") == 2
    assert [event["step"] for event in events(state, "snapshot_stored")] == [8]
    later = train(spares=0, options=["--resume", state], env={"TORCHPASS_LEAVE": "HOLDS"}, **TRAINING)
    assert later.wait() == 0
    assert [event["step"] for event in later.events("resumed")] == [8]
    later.results.assert_identical_but_for_repeats(expected, 2)


@pytest.mark.long
@pytest.mark.parametrize("fault", [Disk.fill, Disk.make_read_only])
def test_without_a_disk_to_write_to_one_coordinator_after_another_is_replaced(train, expected, disk, fault):
    job = train(holds=[4, 8], spares=2, options=["--state-dir", disk.path], **TRAINING)
    job.wait_until_held()
    fault(disk)
    kill_agents(job, "n1")
    job.let_go()
    wait_for_swaps(job, 1)
    job.wait_until_held()
    kill_agents(job, "n2")
    job.let_go()

    assert job.wait() == 0
    assert "n1 is lost" in job.stderr and "n2 is lost" in job.stderr
    assert job.stderr.count("recovered by a live swap") == 2
    assert "cannot write the job's status" in job.stderr
    job.results.assert_identical_but_for_repeats(expected, 2)


@pytest.mark.long
def test_a_frozen_coordinator_that_wakes_up_beside_a_disk_with_room_again_stays_out(
    train, expected, disk, tmp_path
):
    settings = site_settings(tmp_path, heartbeat={"timeout": 8})
    job = train(holds=[4, 8], options=["--state-dir", disk.path], env=settings, **TRAINING)
    job.wait_until_held()
    disk.fill()
    (sleeper := agents(job)["n1"]).suspend()
    job.let_go()
    wait_for_swaps(job, 1)
    job.wait_until_held()

    disk.make_room()
    sleeper.resume()
    job.wait_for(lambda: "the job has given n1 up" in (disk.path / "n1.log").read_text(), "n1 to be out")
    job.let_go()

    assert job.wait() == 0
    job.results.assert_identical_but_for_repeats(expected, 1)


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "lost", "cause"),
    [
        (Disk.hang, ["n1"], "has not answered for 30 s"),
        (Disk.make_read_only, ["n1", "n3"], "cannot be used (Read-only file system)"),
    ],
    ids=["hanging", "read-only with no majority"],
)
def test_where_no_coordinator_can_be_chosen_the_job_ends_with_the_reason(
    train, disk, tmp_path, fault, lost, cause
):
    settings = site_settings(tmp_path, heartbeat={"timeout": 5})
    job = train(holds=[4], options=["--state-dir", disk.path], env=settings, **TRAINING)
    job.wait_until_held()
    processes = job.descendants()
    fault(disk)
    kill_agents(job, *lost)

    assert job.wait() == 75
    assert f"the state directory {disk.path} {cause}" in last_error(job)
    assert all(map(has_ended, processes))


def test_a_launch_does_not_wait_for_ever_for_a_disk_that_hangs(train, disk, tmp_path):
    disk.hang()
    settings = site_settings(tmp_path, launch={"join_timeout": 1})
    job = train(options=["--state-dir", disk.path], env=settings, **TRAINING)

    assert job.wait() == 2
    assert f"the state directory {disk.path} has not answered for 1 s" in last_error(job)


@pytest.mark.long
def test_a_hang_that_passes_only_delays_the_recovery(train, expected, tmp_path):
    with Disk(tmp_path / "disk", can_freeze=True) as disk:
        job = train(holds=[4], options=["--state-dir", disk.path], **TRAINING)
        job.wait_until_held()
        survivor = agents(job)["n2"]
        agents(job)["n1"].suspend()
        disk.freeze()
        agents(job)["n1"].kill()
        # One thread is writing to the node's log, and the other answers the election.
        job.wait_for(lambda: waiting_threads(survivor) >= 2, "the election to hang")
        disk.thaw()
        job.let_go()
        assert job.wait() == 0

        assert [event["rung"] for event in events(disk.path, "recovery_finished")] == ["live_swap"]
    job.results.assert_identical_but_for_repeats(expected, 1)


def waiting_threads(process):
    tasks = Path(f"/proc/{process.pid}/task")
    return sum("State:\tD" in status.read_text() for status in tasks.glob("*/status"))


@pytest.mark.long
def test_a_job_finishes_although_its_state_directory_hangs(train, expected, disk):
    job = train(holds=[4, 8], options=["--state-dir", disk.path], **TRAINING)
    job.wait_until_held()
    job.wait_for(lambda: events(disk.path, "protected"), "the job to be protected")
    disk.hang()
    job.let_go()
    job.let_go()

    assert job.wait() == 0
    job.results.assert_identical_to(expected)


@pytest.mark.long
def test_a_snapshot_that_the_disk_has_no_room_for_leaves_the_earlier_one_whole(train, expected, disk):
    state, leave = ["--state-dir", disk.path], {"TORCHPASS_LEAVE": "HOLDS"}
    first = train(holds=[4], spares=0, options=state, **TRAINING)
    first.wait_until_held()
    kill_agents(first, "n2")
    first.let_go()
    assert first.wait() == 75
    for mark in (*first.directory.glob("held*"), *first.directory.glob("go*")):
        mark.unlink()

    second = train(holds=[8], spares=0, options=[*state, "--resume", disk.path], env=leave, **TRAINING)
    second.wait_until_held()
    disk.fill()
    kill_agents(second, "n2")
    second.let_go()

    assert second.wait() in (1, 75)
    assert "the snapshot cannot be written" in second.stderr and "Make room there" in second.stderr
    (folder,) = disk.path.glob("snapshots/*")
    manifest = stored_snapshot.read_manifest(disk.path)
    assert (manifest.step, manifest.folder) == (4, str(folder))
    for part in manifest.parts:
        os.close(stored_snapshot.read_part(disk.path, manifest, part.piece)[0])
