"""A store, kept futures, stale gathered weights and a killed loader worker, all in one script."""

import pytest

from support.agents import lose_while_held
from support.training import SCRIPTS

SCRIPT = "transparent/ordinary.py"
PATH = {"PYTHONPATH": str(SCRIPTS)}


def files(directory):
    found = (*directory.glob("checkpoint*/*"), *directory.glob("note*"))
    return sorted(path.relative_to(directory) for path in found)


def rungs(job, event):
    return [each["rung"] for each in job.events(event)]


def assert_as_under_torchrun(job, reference, most_repeats):
    expected = reference("", SCRIPT, 2, **PATH)
    assert not job.events("unprotected")
    assert files(job.results.directory) == files(expected.directory)
    job.results.assert_identical_but_for_repeats(expected, most_repeats)


@pytest.mark.long
def test_a_move_a_kill_beside_a_store_and_a_killed_loader_worker(train, reference):
    # A row that is fetched in mid-epoch: before an epoch's first snapshot it would take a warm restart.
    env = PATH | {"TEST_FAULTS": "1:7:store:SIGKILL 0:64:loader:SIGKILL"}
    job = train("", [4], SCRIPT, 2, env=env)
    assert job.migrate("n1").returncode == 0

    assert job.wait() == 0
    assert job.results.strikes() == 2 and "so rank 0 gets a new process" in job.stderr
    assert rungs(job, "move_finished") == ["live_swap"]
    assert [event["rank"] for event in job.events("worker_fault")] == [1, 0]
    assert rungs(job, "recovery_finished") == ["live_swap"] * 2
    assert_as_under_torchrun(job, reference, 2)


@pytest.mark.long
def test_a_save_that_is_in_flight_as_its_node_is_lost_is_written_again(train, reference, tmp_path):
    (slow := tmp_path / "slow8").touch()
    job = train("", [11], SCRIPT, 2, env=PATH)
    job.wait_until_held()
    assert not (tmp_path / "checkpoint8/.metadata").exists()
    lose_while_held(job, "n2")
    job.wait_for(lambda: job.events("recovery_finished"), "the recovery")
    slow.unlink()

    assert job.wait() == 0
    assert [(each["rung"], each["step"]) for each in job.events("recovery_finished")] == [("warm_restart", 8)]
    assert_as_under_torchrun(job, reference, 4)


def test_a_script_may_import_any_patched_function_by_name(train, reference):
    script, env = "transparent/imported_names.py", PATH | {"TEST_FAULTS": "1:4:optimizer:SIGKILL"}
    job = train("", [], script, 2, env=env)

    assert job.wait() == 0 and not job.events("unprotected")
    assert {"torch.distributed..destroy_process_group", "os..system"} <= set(job.stdout.split())
    assert rungs(job, "recovery_finished") == ["live_swap"]
    job.results.assert_identical_but_for_repeats(reference("", script, 2, **PATH), 1)


@pytest.mark.parametrize(
    "features",
    [
        "persistent",
        *(
            pytest.param(each, marks=pytest.mark.long)
            for each in ("", "inline", "spawn", "augmented", "augmented persistent", "augmented inline")
        ),
    ],
)
def test_seeds_from_the_clock_and_raw_descriptors_come_out_as_with_no_fault(train, tmp_path, features):
    """torchrun could not repeat this script. So a step that is run again must give what it gave."""
    script = "transparent/own_sources.py"
    env = PATH | {"TEST_FAULTS": "1:15:optimizer:SIGKILL", "TORCHPASS_SNAPSHOT_EVERY": "4"}
    job = train(features, [8], script, 2, env=env)
    assert job.migrate("n1").returncode == 0

    assert job.wait() == 0 and job.results.strikes() == 1
    assert rungs(job, "move_finished") == rungs(job, "recovery_finished") == ["live_swap"]
    notes = [
        (rank, each["step"], each["total"]) for rank in (0, 1) for each in job.results.notes(rank, "batch")
    ]
    assert len(notes) > len(set(notes)) == len({total for *_, total in notes}) == 2 * 18
    for rank in (0, 1):
        assert (tmp_path / f"bytes{rank}").read_bytes() == (SCRIPTS / script).read_bytes()[: 3 * 18]
        assert (tmp_path / f"lines{rank}").read_text().split() == list(map(str, range(18)))
        assert (tmp_path / f"last{rank}").read_bytes() == bytes([17])
