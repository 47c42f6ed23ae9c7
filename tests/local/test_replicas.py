"""Replicated state is copied once for each node and never sent, unless it turns out to differ."""

import os

import pytest

from support.agents import agents, lose_while_held

WIDTH = 256
WEIGHTS = 4 * 9 * WIDTH**2
"""Of layouts.py, in bytes. AdamW's moments take twice that, and each rank's set-up record once."""
NOTES = 768 << 10
"""What a rank notes of its latest steps, to check them if they run again. It is the same for any model."""


def snapshot_memory(agent):
    links = (f"/proc/{agent.pid}/fd/{number}" for number in os.listdir(f"/proc/{agent.pid}/fd"))
    blocks = (os.stat(link) for link in links if "memfd:torchpass" in os.path.realpath(link))
    return sum({block.st_ino: block.st_size for block in blocks}.values())


@pytest.mark.parametrize(
    ("features", "copies"),
    [("", 1), pytest.param("own_rates", 4, marks=pytest.mark.long)],
    ids=["equal", "unequal"],
)
def test_a_lost_nodes_replicated_state_comes_from_a_replica(train, reference, features, copies):
    size = {"TEST_WIDTH": str(WIDTH)}
    job = train(features, [6], "layouts.py", 2, 2, env=size | {"TEST_FAULTS": "2:2:optimizer:SIGKILL"})
    job.wait_until_held()
    expected = (3 * (copies + 2) + 4) * WEIGHTS + 2 * NOTES
    assert snapshot_memory(agents(job)["n1"]) == pytest.approx(expected, rel=0.05)
    lose_while_held(job, "n2")

    assert job.wait() == 0
    recoveries = job.events("recovery_finished")
    assert [(event["rung"], event["ranks"]) for event in recoveries] == [
        ("live_swap", [2]),
        ("live_swap", [2, 3]),
    ]
    assert recoveries[1]["bytes"] == pytest.approx((min(copies, 2) + 2 + 2) * WEIGHTS, rel=0.05)
    assert ("replicas differ" in (job.state_dir / "n1.log").read_text()) == bool(features)
    job.results.assert_identical_but_for_repeats(reference(features, "layouts.py", 4, **size), 2)


@pytest.mark.long
def test_survivors_and_the_replacement_reshard_alike_in_repeated_steps(train, reference):
    features = "fsdp2 validate coalesced"
    env = {"TEST_FAULTS": "1:7:forward:SIGKILL"}
    job = train(features, [], "layouts.py", 2, options=["--snapshot-every", 4], env=env)
    assert job.wait() == 0
    assert [(event["rung"], event["step"]) for event in job.events("recovery_finished")] == [("live_swap", 4)]
    job.results.assert_identical_but_for_repeats(reference(features, "layouts.py", 2), 3)


@pytest.mark.long
def test_stale_gathered_weights_stay_as_under_torchrun(train, reference):
    features = "fsdp2 validate stale"
    job = train(features, [2], "layouts.py", 2, env={"TEST_FAULTS": "1:7:backward:SIGKILL"})
    assert job.migrate("n1").returncode == 0
    assert job.wait() == 0
    changes = (*job.events("move_finished"), *job.events("recovery_finished"))
    assert job.results.strikes() == 1 and [event["rung"] for event in changes] == ["live_swap"] * 2
    job.results.assert_identical_but_for_repeats(reference(features, "layouts.py", 2), 1)


@pytest.mark.long
def test_gradients_that_fsdp_holds_back_make_a_boundary_unsafe(train, reference):
    features = "fsdp2 micro_batches"
    job = train(features, [4], "layouts.py", 2, env={"TEST_FAULTS": "1:9:forward:SIGKILL"})
    assert job.migrate("n2").returncode == 0
    assert job.wait() == 0
    changes = (*job.events("move_finished"), *job.events("recovery_finished"))
    assert [(event["rung"], event["step"]) for event in changes] == [("live_swap", 6), ("live_swap", 8)]
    job.results.assert_identical_but_for_repeats(reference(features, "layouts.py", 2), 1)


@pytest.mark.parametrize("features", ["fsdp2 full_state", "fsdp1 full_state"])
@pytest.mark.long
def test_a_save_function_that_gathers_is_told_what_to_register(train, reference, features):
    job = train(features, [1], "layouts.py", 2)
    job.wait_until_held()
    job.wait_for(lambda: "tp.register(model=model, optimizer=optimizer)" in job.stderr, "the advice")
    done = job.migrate("n2")
    assert done.returncode == 1 and "calls a collective" in done.stderr
    assert job.wait() == 0
    job.results.assert_identical_to(reference(features, "layouts.py", 2))
