"""What cannot be carried exactly cancels the move by name, and training goes on untouched."""

import pytest


def assert_stayed(job, done, *phrases):
    assert done.returncode == 1
    assert job.wait() == 0
    for phrase in phrases:
        assert phrase in done.stderr
        assert phrase in job.stderr
    assert not job.events("move_finished")
    assert not any(job.results.takeovers().values())


@pytest.mark.parametrize(
    ("features", "phrases"),
    [
        pytest.param("functions save_raises", ["save()", "the disk is on fire"], marks=pytest.mark.long),
        pytest.param(
            "functions save_returns_nothing", ["save()", "returned nothing"], marks=pytest.mark.long
        ),
        pytest.param(
            "functions save_is_collective", ["save()", "calls a collective (barrier)"], marks=pytest.mark.long
        ),
        pytest.param(
            "functions load_raises", ["save()", "cannot be loaded", "no such thing"], marks=pytest.mark.long
        ),
        ("unpicklable", ["part 'extras'", "cannot be serialised"]),
        pytest.param(
            "replacement_crashes",
            ["rank 1 exited with status 1 before it could take over"],
            marks=pytest.mark.long,
        ),
    ],
)
def test_a_move_is_cancelled(train, reference, features, phrases):
    job = train(features, holds=[4], nodes=2)
    assert_stayed(job, job.migrate("n2"), *phrases)
    assert len(job.events("move_cancelled")) == 1
    job.results.assert_identical_to(reference(world_size=2))


def test_a_loader_that_is_read_beside_the_loop_even_after_it_has_run_out(train):
    job = train("cycle", holds=[4], nodes=2)
    assert_stayed(job, job.migrate("n2"), "the script reads the DataLoader made in", "beside its step loop")


def test_data_that_a_new_process_cannot_repeat(train):
    job = train("urandom_data", holds=[4], nodes=2)
    assert_stayed(job, job.migrate("n2"), "batch 5 comes out differently")


@pytest.mark.parametrize(
    ("features", "phrase"),
    [
        ("plain_epochs", "put the loop or the phases around them in tp.epochs"),
    ],
)
def test_a_script_that_cannot_move_is_told_before_anyone_asks(train, features, phrase):
    job = train(features, holds=[9], nodes=2)
    job.wait_until_held()
    job.wait_for(lambda: phrase in job.stderr, "the warning")
    assert_stayed(job, job.migrate("n2"), phrase)
    assert not job.events("move_started")


@pytest.mark.long
@pytest.mark.parametrize(
    ("features", "phrase"),
    [
        ("starts_over", "the loop's variable differs"),
        ("draws_after_register", "random generators differs"),
    ],
)
def test_a_plain_loop_that_does_not_come_to_the_same_place(train, reference, features, phrase):
    job = train(features, holds=[4], script="own_loop.py", nodes=2)
    assert_stayed(job, job.migrate("n1"), phrase)
    job.results.assert_identical_to(reference(features, "own_loop.py", 2))
