"""A failure replays from a snapshot that is several epochs old, with torchrun's bits and files."""

import pytest

from support.local_job import site_settings

BATCHES = 6
long = pytest.mark.long


def files(results):
    return {path.name: path.read_bytes() for path in (results.directory / "run").iterdir()}


@pytest.fixture
def replay(train, reference, tmp_path):
    """Returns the job. The budget leaves no room for a snapshot after the job's first few."""

    def run(features, faults, nodes=2, batches=BATCHES, every="auto", move_at=()):
        size = {"TEST_BATCHES": str(batches)}
        env = site_settings(tmp_path, snapshots={"overhead": "0.001%"}) | {"TEST_FAULTS": faults} | size
        options = ["--snapshot-every", every, *([] if "library" in features else ["--transparent"])]
        job = train(features, move_at, "epochs.py", nodes, spares=len(move_at), options=options, env=env)
        for _ in move_at:
            assert job.migrate("n1").returncode == 0

        assert job.wait(400) == 0
        assert job.results.strikes() == len(faults.split())
        assert not job.events("unprotected") and "Traceback" not in job.stderr
        assert "ran again" not in job.stderr
        expected = reference(features, "epochs.py", nodes, **size)
        job.results.assert_identical_but_for_repeats(expected, len(faults.split()) * 4 * batches)
        assert files(job.results) == files(expected)
        return job

    return run


def assert_live_from_first_epoch(job, count):
    recoveries = job.events("recovery_finished")
    assert [each["rung"] for each in recoveries] == ["live_swap"] * count
    assert recoveries[0]["step"] < BATCHES


@pytest.mark.parametrize(
    "features",
    [
        "library workers persistent",
        pytest.param("library new_loader list evaluate_in_step", marks=long),
        pytest.param("library islice new_loader workers", marks=long),
        pytest.param("workers persistent evaluate_in_step", marks=long),
        pytest.param("new_loader", marks=long),
        pytest.param("library fsdp", marks=long),
        pytest.param("autocast", marks=long),
        pytest.param("section epoch_file dcp", marks=long),
        pytest.param("section new_loader workers persistent", marks=long),
    ],
)
def test_a_survivor_goes_back_from_a_later_epoch(replay, features):
    second = "0:19:evaluation" if "evaluate_in_step" in features else "0:20:forward"
    assert_live_from_first_epoch(replay(features, f"1:14:optimizer:SIGKILL {second}:SIGKILL"), 2)


@pytest.mark.parametrize("features", ["workers persistent", pytest.param("fsdp section", marks=long)])
def test_without_the_library_a_survivor_goes_back_from_between_two_step_loops(replay, features):
    second = "0:14:forward" if "fsdp" in features else "0:2:prologue"
    faults = f"1:1:evaluation:SIGKILL {second}:SIGKILL 1:3:checkpoint:SIGKILL"
    assert_live_from_first_epoch(replay(features, faults), 3)


@long
def test_a_prologue_that_runs_again_straight_after_a_snapshot_leaves_no_second_line(replay):
    job = replay("generator failure_at_boundary", "1:0:boundary:SIGKILL", every=1)
    (recovery,) = job.events("recovery_finished")
    assert (recovery["rung"], recovery["step"]) == ("live_swap", 8)


@long
@pytest.mark.parametrize("features", ["library new_loader workers", "new_loader workers persistent"])
def test_a_process_that_has_moved_goes_back_to_the_epochs_edge_that_it_came_from(replay, features):
    (recovery,) = replay(features, "1:20:forward:SIGKILL", move_at=[5]).events("recovery_finished")
    assert (recovery["rung"], recovery["step"], recovery["ranks"]) == ("live_swap", 6, [1])


@long
@pytest.mark.parametrize("features", ["library new_loader", "new_loader"])
def test_two_new_processes_in_turn_enter_a_late_epoch_whose_values_were_mostly_taken_over(replay, features):
    job = replay(features, "1:19:forward:SIGKILL 1:22:forward:SIGKILL", every=1)
    recoveries = job.events("recovery_finished")
    assert [(each["rung"], each["step"]) for each in recoveries] == [("live_swap", 19), ("live_swap", 22)]


@long
@pytest.mark.parametrize("features", ["library islice workers", "persistent workers"])
def test_a_survivor_goes_back_to_the_jobs_first_boundary(replay, features):
    (recovery,) = replay(features, "1:5:forward:SIGKILL", nodes=3, every=1000).events("recovery_finished")
    assert (recovery["rung"], recovery["step"]) == ("live_swap", 0)


@long
@pytest.mark.parametrize("features", ["library workers rotation", "workers persistent rotation"])
def test_a_replay_of_300_steps_keeps_no_batches(replay, features):
    job = replay(features, "1:350:forward:SIGKILL", batches=110)
    (recovery,) = job.events("recovery_finished")
    assert recovery["rung"] == "live_swap" and recovery["steps_redone"] >= 300
    assert "steps1.log.8" in files(job.results)
    first, *later = (each["count"] for each in job.results.notes(0, "descriptors"))
    assert len(later) == 6 and max(later) < first + 20


@long
@pytest.mark.parametrize(
    ("features", "fault", "reason"),
    [
        ("library section", "1:14:forward", "its step loop runs inside a `with` block"),
        ("library", "1:1:evaluation", "the failure met it outside tp.step()"),
        ("library timer", "1:14:forward", "has made a Timer that cannot be taken back"),
        ("log_file", "1:14:forward", "its loggers write to other files by now"),
    ],
)
def test_what_cannot_be_taken_back_means_a_warm_restart(replay, features, fault, reason):
    (recovery,) = replay(features, f"{fault}:SIGKILL").events("recovery_finished")
    assert recovery["rung"] == "warm_restart" and reason in recovery["reason"]


@long
def test_an_autocast_block_that_keeps_old_weights_is_refused(train, reference):
    job = train("autocast stale_casts", (), "epochs.py", 2, spares=1, options=["--transparent"])
    assert job.wait() == 0
    assert "its cache keeps the weights of an earlier step" in job.events("unprotected")[0]["reason"]
    job.results.assert_identical_but_for_repeats(reference("autocast stale_casts", "epochs.py", 2), 0)
