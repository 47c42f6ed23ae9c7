"""Each parallel layout goes through a kill, a move and a lost node, and ends with torchrun's bits."""

import pytest

from support.agents import lose_while_held

long = pytest.mark.long
# 56 MB of state, and messages of up to 8 MB: more than a socket takes at once.
LARGE = {"TEST_WIDTH": "724", "TEST_STEPS": "10"}
# Here the messages are the activations.
LONG_BATCHES = {"TEST_WIDTH": "64", "TEST_ROWS": "16384", "TEST_STEPS": "10"}


def layout(features, nodes, nproc=1, size=LARGE, rung="live_swap", marks=()):
    return pytest.param(features, nodes, nproc, size, rung, id=features.replace(" ", "-"), marks=marks)


@pytest.mark.parametrize(
    ("features", "nodes", "nproc", "size", "rung"),
    [
        layout("fsdp2 validate", 3),
        layout("fsdp2 get_state_dict", 2, size={}, marks=long),
        layout("fsdp2 gathering_hook", 2, size={}, marks=long),
        layout("hsdp", 2, 2, marks=long),
        layout("tensor", 2, size=LONG_BATCHES, marks=long),
        layout("pipeline", 2, size=LONG_BATCHES),
        layout("pipeline interleaved", 2, size=LONG_BATCHES, marks=long),
        layout("experts", 3, size=LONG_BATCHES, marks=long),
        layout("zero", 3, marks=long),
        layout("fsdp1", 2, rung="warm_restart", marks=long),
        layout("fsdp1 original", 2, size={}, rung="warm_restart", marks=long),
        layout("static_graph unused hook", 3, size={}, marks=long),
        layout("static_graph", 3, marks=long),
        layout("unused hook", 3, marks=long),
        layout("fsdp_tp", 2, 2, marks=long),
        layout("pp_dp_tp", 4, 2, size={"TEST_WIDTH": "512", "TEST_ROWS": "256"}, marks=long),
    ],
)
def test_a_kill_a_move_and_a_lost_node(train, reference, features, nodes, nproc, size, rung):
    faults = {"TEST_FAULTS": "1:0:optimizer:SIGKILL 0:3:forward:SIGKILL"}
    job = train(features, [4, 7], "layouts.py", nodes, nproc, env=size | faults)
    assert job.migrate("n1").returncode == 0
    lose_while_held(job, "n2")

    assert job.wait() == 0
    assert job.results.strikes() == 2
    (move,), recoveries = job.events("move_finished"), job.events("recovery_finished")
    assert [event["rung"] for event in (move, *recoveries)] == [rung] * 4
    assert all(event["steps_redone"] <= 1 for event in recoveries)
    if rung == "live_swap":
        assert [event["ranks"] for event in recoveries] == [[1], [0], list(range(nproc, 2 * nproc))]
    job.results.assert_identical_but_for_repeats(reference(features, "layouts.py", nodes * nproc, **size), 3)


@long
@pytest.mark.parametrize(
    ("features", "size", "victims"),
    [("fsdp2", LARGE, [0, 1, 2, 0, 1, 2]), ("pipeline", LONG_BATCHES, [0, 1, 0, 1])],
    ids=["fsdp2", "pipeline"],
)
def test_kills_in_the_middle_of_large_messages_cost_no_survivor(train, reference, features, size, victims):
    size = size | {"TEST_STEPS": "14"}
    faults = " ".join(f"{rank}:{2 * number + 1}:forward:mid_message" for number, rank in enumerate(victims))
    job = train(features, [], "layouts.py", spares=0, env=size | {"TEST_FAULTS": faults})
    assert job.wait() == 0
    recoveries = job.events("recovery_finished")
    assert [(event["rung"], event["ranks"]) for event in recoveries] == [
        ("live_swap", [each]) for each in victims
    ]
    job.results.assert_identical_but_for_repeats(reference(features, "layouts.py", **size), len(victims))


@long
def test_a_job_stops_if_a_pipelines_extra_pass_cannot_be_taken_back(train):
    job = train("pipeline large_tally", [], "layouts.py", 2, env={"TEST_FAULTS": "1:3:forward:SIGKILL"})
    assert job.wait() == 75 and job.results.strikes() == 1
    assert "`TALLY.counts`" in job.stderr.splitlines()[-1] and "extra pass" in job.stderr.splitlines()[-1]
    assert [event["step"] for event in job.events("snapshot_stored")] == [3]

    options, env = ["--resume", job.state_dir], {"TORCHPASS_LEAVE": "counts"}
    assert train("pipeline large_tally", [], "layouts.py", 2, options=options, env=env).wait() == 0
