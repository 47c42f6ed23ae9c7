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
        "augment validate keep_gradients",
        "sampler workers augment accumulate",
        "sampler workers persistent augment functions",
        "sampler stateful workers scaler",
        "iterable augment groups",
        "wrapped find_unused_parameters",
        "compile",
    ],
)
def test_two_moves_in_different_epochs(train, reference, features):
    job = train(features, holds=[4, 17])
    move_and_finish(job, "n2", "n1")
    assert job.results.takeovers() == {0: [18], 1: [5], 2: []}
    job.results.assert_identical_to(reference(features))
