"""A write that is in flight when its rank fails is begun again, and a move waits for it."""

import pytest

from support.agents import lose_while_held
from support.training import SCRIPTS

SCRIPT = "transparent/background_writes.py"
ENV = {"PYTHONPATH": str(SCRIPTS)}
PERIOD, BEGIN, END = 16, 2, 8
long = pytest.mark.long


def assert_same(job, expected):
    def saved(directory):
        return {path.name: path.read_text() for path in directory.glob("*.saved")}

    assert saved(job.directory) == saved(expected.directory)
    job.results.assert_identical_but_for_repeats(expected, 100)


@pytest.mark.parametrize(
    ("features", "options"),
    [
        ("shell late_queue monitor sqlite", ["--transparent"]),
        pytest.param(
            "unkept thread subclass future queue process pool executor", ["--transparent"], marks=long
        ),
        pytest.param("library unkept monitor future queue shell sqlite", [], marks=long),
    ],
)
def test_a_failure_goes_back_to_before_the_write(train, reference, features, options):
    ways = features.removeprefix("library").split()
    # Five steps into each write, when the peers have used all their buffers, and once after the last.
    steps = [PERIOD * number + END - 1 for number in range(len(ways))]
    faults = [f"0:{step}:optimizer:SIGKILL" for step in steps] + [f"1:{steps[-1] + 7}:optimizer:SIGKILL"]
    job = train(features, [], SCRIPT, nodes=2, options=options, env=ENV | {"TEST_FAULTS": " ".join(faults)})

    assert job.wait() == 0
    assert job.results.strikes() == len(faults) and not job.events("unprotected")
    recoveries = [(event["rung"], event["step"]) for event in job.events("recovery_finished")]
    before = [PERIOD * number + BEGIN for number in range(len(ways))]
    assert recoveries == [("live_swap", step) for step in (*before, steps[-1] + 7)]
    assert_same(job, reference(features, SCRIPT, 2, **ENV))


@long
def test_a_move_waits_for_it_and_a_lost_node_has_its_snapshot_on_another(train, reference):
    features = "unkept thread"
    job = train(
        features, [BEGIN + 1, PERIOD + END - 1], SCRIPT, 2, spares=2, options=["--transparent"], env=ENV
    )
    assert job.migrate("n1").returncode == 0
    lose_while_held(job, "n3")

    assert job.wait() == 0
    (move,), (recovery,) = job.events("move_finished"), job.events("recovery_finished")
    assert move["rung"] == "live_swap" and move["step"] > END and not move["steps_redone"]
    assert (recovery["rung"], recovery["step"]) == ("live_swap", PERIOD + BEGIN)
    assert_same(job, reference(features, SCRIPT, 2, **ENV))
