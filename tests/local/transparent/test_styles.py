"""Scripts that know nothing of torchpass keep torchrun's bits through a kill, a drain and a lost node."""

import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.agents import lose_while_held
from support.training import SCRIPTS

ENV = {"PYTHONPATH": str(SCRIPTS)}
long = pytest.mark.long


@pytest.fixture
def survive(train, reference):
    def run(style, env=ENV):
        script = f"transparent/{style}.py"
        faults = {"TEST_FAULTS": "1:4:optimizer:SIGKILL"}
        job = train("", [8, 14], script, nodes=2, env=env | faults)
        done = job.migrate("n1")
        assert done.returncode == 0, done.stderr
        lose_while_held(job, "n2")

        assert job.wait() == 0
        assert job.results.strikes() == 1
        assert job.events("protected") and not job.events("unprotected")
        (move,), recoveries = job.events("move_finished"), job.events("recovery_finished")
        assert [event["rung"] for event in (move, *recoveries)] == ["live_swap"] * 3
        assert move["steps_redone"] == 0 and all(event["steps_redone"] <= 1 for event in recoveries)
        assert job.results.takeovers()[0] == [9]
        expected = reference("", script, 2, **env)
        job.results.assert_identical_but_for_repeats(expected, 2)
        return job, expected

    return run


@pytest.mark.parametrize(
    "style",
    [
        "nested_epochs",
        pytest.param("while_true", marks=long),
        pytest.param("trainer_class", marks=long),
        pytest.param("imported_loop", marks=long),
        pytest.param("step_closure", marks=long),
        pytest.param("progress_bar", marks=long),
        pytest.param("plateau", marks=long),
        pytest.param("range_test", marks=long),
        pytest.param("two_optimizers", marks=long),
        pytest.param("hidden_counters", marks=long),
        pytest.param("native_draws", marks=long),
        pytest.param("endless_generator", marks=long),
        pytest.param("own_checkpoint", marks=long),
        pytest.param("stream", marks=long),
        pytest.param("late_loaders", marks=long),
        pytest.param("cached_samples", marks=long),
        pytest.param("sharded", marks=long),
        pytest.param("compiled_model", marks=long),
    ],
)
def test_a_style(survive, style):
    survive(style)


def test_subclasses_of_loaders_and_the_globals_of_an_installed_library(survive, tmp_path):
    (site := tmp_path / "site-packages").mkdir()
    (site / "schedules-1.0.dist-info").mkdir()
    (site / "schedules.py").write_text(
        "CALLS = 0\ndef next_rate():\n  global CALLS\n  CALLS += 1\n  return 0.01 / CALLS"
    )
    survive("loader_subclasses", {"PYTHONPATH": f"{SCRIPTS}:{site}"})


@long
def test_a_training_loop_in_the_users_installed_package(survive, tmp_path):
    site = tmp_path / "site-packages"
    (site / "trainer-1.0.dist-info").mkdir(parents=True)
    shutil.copy(SCRIPTS / "transparent/nested_epochs.py", site / "trainer.py")
    survive("entry_point", {"PYTHONPATH": f"{SCRIPTS}:{site}"})


@long
def test_a_slow_set_up_is_waited_for_when_no_original_node_is_left(train, reference):
    script, faults = "transparent/slow_set_up.py", {"TEST_FAULTS": "1:14:optimizer:SIGKILL"}
    job = train("", [4, 10], script, nodes=1, nproc=2, env=ENV | faults)
    assert job.migrate("n1").returncode == 0
    job.wait_until_held()
    job.wait_for(lambda: job.events("coordinator_changed"), "the new node to coordinate")
    job.let_go()

    assert job.wait() == 0
    assert [event["rung"] for event in job.events("recovery_finished")] == ["live_swap"]
    job.results.assert_identical_but_for_repeats(reference("", script, 2, **ENV), 1)


@long
def test_a_head_that_runs_again_does_not_overwrite_the_best_model(survive):
    job, expected = survive("ema_and_best")
    for rank in range(2):
        saved = [[note["checksum"] for note in each.notes(rank, "saved")] for each in (job.results, expected)]
        assert saved[0] == saved[1] and len(set(saved[0])) == 3


@long
def test_logs_keep_what_the_job_has_written(survive):
    job, expected = survive("open_logs")
    for rank in range(2):
        folder = job.directory / f"logs{rank}"
        for original in (expected.directory / f"logs{rank}").glob("*.[tcl]*"):
            assert (folder / original.name).read_text() == original.read_text()
        (named_anew,) = folder.glob("run-*")
        assert named_anew.read_text().split() == list(map(str, range(18)))
        board = EventAccumulator(str(folder / "board")).Reload()
        assert {event.step for event in board.Scalars("loss")} == set(range(18))
