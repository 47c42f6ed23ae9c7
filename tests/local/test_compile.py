"""A replacement gets the same compiled kernels on every rung, and in a move it compiles before the pause."""

import shutil

import pytest

from support.agents import kill_agents, lose_while_held
from support.local_job import Training, site_settings
from support.training import SCRIPTS


@pytest.mark.long
@pytest.mark.parametrize(
    ("features", "leavers"),
    [
        ("", ["n2"]),
        ("inside", ["n2", "n3"]),
        ("inductor", ["n2"]),
    ],
)
def test_a_replacement_compiles_nothing_in_its_steps(train, reference, features, leavers):
    job = train(features, holds=[2, 5][: len(leavers)], script="compiled.py", nodes=2)
    for node in leavers:
        assert job.migrate(node).returncode == 0
    assert job.wait() == 0
    assert [event["rung"] for event in job.events("move_finished")] == ["live_swap"] * len(leavers)
    assert job.results.takeovers() == {0: [], 1: [3, 6][: len(leavers)]}
    job.results.assert_identical_to(reference(features, "compiled.py", 2))
    notes = job.results.notes(1, "compiler")
    assert [note["graphs"] > 0 for note in notes] == [True] + [False] * 7
    if features == "inductor":
        assert [note["cache_hits"] > 0 for note in notes] == [False] * 3 + [True] * 5


def assert_tuned_once(results, rank, processes):
    notes = results.notes(rank, "kernel")
    assert len({note["who"]["pid"] for note in notes}) == processes
    assert [note["is_cached"] for note in notes] == [False] + [True] * (len(notes) - 1)
    assert {note["tuned_by"] for note in notes} == {notes[0]["who"]["pid"]}


@pytest.mark.long
@pytest.mark.parametrize("rung", ["live_swap", "warm_restart"])
def test_a_lost_nodes_kernels_reach_its_spare(train, reference, tmp_path, rung):
    settings = site_settings(tmp_path, recovery={"live_swap": rung == "live_swap"})
    job = train(holds=[5], script="tuned.py", nodes=2, env=settings)
    lose_while_held(job, "n2")
    assert job.wait() == 0
    assert [event["rung"] for event in job.events("recovery_finished")] == [rung]
    assert_tuned_once(job.results, 1, processes=2)
    job.results.assert_identical_but_for_repeats(reference("", "tuned.py", 2), 1)


@pytest.mark.long
def test_ranks_that_go_back_past_a_recompilation_run_the_earlier_kernels(train, reference):
    faults = {"TEST_FAULTS": "1:3:forward:SIGKILL"}
    job = train(script="tuned.py", nodes=2, options=["--snapshot-every", "5"], env=faults)
    assert job.wait() == 0
    assert [event["rung"] for event in job.events("recovery_finished")] == ["live_swap"]
    assert job.results.takeovers() == {0: [], 1: [0]}
    job.results.assert_identical_but_for_repeats(reference("", "tuned.py", 2), 4)


@pytest.mark.long
def test_the_kernels_are_stored_with_the_snapshot(launches, train, reference, tmp_path):
    launches.append(first := Training(tmp_path / "first", SCRIPTS / "tuned.py", "", [5], 2, 1, 0))
    first.wait_until_held()
    kill_agents(first, "n2")
    first.let_go()
    assert first.wait() == 75
    for notes in first.directory.glob("rank*.jsonl"):
        shutil.copy(notes, tmp_path)

    options, leave = ["--resume", first.state_dir], {"TORCHPASS_LEAVE": "HOLDS"}
    job = train(script="tuned.py", nodes=2, spares=0, options=options, env=leave)

    assert job.wait() == 0
    assert [event["rung"] for event in job.events("resumed")] == ["requeue"]
    for rank in range(2):
        assert_tuned_once(job.results, rank, processes=2)
    job.results.assert_identical_but_for_repeats(reference("", "tuned.py", 2), 1)
