"""A move by live swap leaves every bit as plain torchrun has it, whatever the script is made of."""

import pytest


def move_and_finish(job, *nodes):
    for node in nodes:
        done = job.migrate(node)
        assert done.returncode == 0, done.stderr
    assert job.wait() == 0
    assert [event["rung"] for event in job.events("move_finished")] == ["live_swap"] * len(nodes)


@pytest.mark.parametrize(
    "features",
    [
        pytest.param("augment validate keep_gradients", marks=pytest.mark.long),
        pytest.param("sampler workers augment accumulate", marks=pytest.mark.long),
        "sampler workers persistent augment functions",
        pytest.param("sampler stateful workers scaler", marks=pytest.mark.long),
        pytest.param("iterable augment groups", marks=pytest.mark.long),
        pytest.param("wrapped find_unused_parameters", marks=pytest.mark.long),
        pytest.param("wrapped functions load_forgets", marks=pytest.mark.long),
        pytest.param("scaler no_model no_optimizer no_scaler no_scheduler no_totals", marks=pytest.mark.long),
        pytest.param("compile", marks=pytest.mark.long),
    ],
)
def test_two_moves_in_different_epochs(train, reference, features):
    job = train(features, holds=[4, 17])
    move_and_finish(job, "n2", "n1")
    assert job.results.takeovers() == {0: [18], 1: [5], 2: []}
    job.results.assert_identical_to(reference(features))


@pytest.mark.long
def test_several_ranks_a_node_moved_again_and_again(train, reference):
    job = train("range", holds=[0, 1, 7, 14], script="own_loop.py", nodes=2, nproc=2)
    move_and_finish(job, "n1", "n3", "n2", "n1")
    assert job.results.takeovers() == {0: [1, 2, 15], 1: [1, 2, 15], 2: [8], 3: [8]}
    job.results.assert_identical_to(reference("range", "own_loop.py", 4))
    for rank in range(4):
        # A leaver's files are flushed, but it does not unwind.
        lines = (job.directory / f"buffered{rank}.txt").read_text().split()
        assert sorted(map(int, lines)) == list(range(16))
        assert len(job.results.notes(rank, "finally")) == 1


@pytest.mark.long
def test_a_move_waits_for_the_optimizer_step_and_loads_no_earlier_samples(train, reference):
    job = train("sampler micro_batches count_loads", holds=[12, 15])
    move_and_finish(job, "n1", "n3")
    # Gradients wait at 13 and 14, and again at 16, which opens an epoch, and 17.
    assert job.results.takeovers() == {0: [15], 1: [], 2: [18]}
    job.results.assert_identical_to(reference("sampler micro_batches"))
    loads = [note for note in job.results.notes(2, "load") if note["who"]["replacement"]]
    assert len(loads) == 4 * (24 - 18)
    assert len({note["run_name"] for rank in range(3) for note in job.results.notes(rank, "setup")}) == 1


@pytest.mark.long
def test_only_the_new_process_is_a_replacement_and_the_loop_may_be_the_scripts_own(train, reference):
    job = train(holds=[0, 6], script="own_loop.py")
    move_and_finish(job, "n1", "n2")
    assert job.results.takeovers() == {0: [1], 1: [7], 2: []}
    job.results.assert_identical_to(reference("", "own_loop.py"))
    assert [note["who"]["replacement"] for note in job.results.notes(1, "step")] == [False] * 7 + [True] * 9
