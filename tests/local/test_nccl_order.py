"""The order in which NCCL communicators are ended and rebuilt, against a double. No GPU takes part."""

import json

import pytest

from support.local_job import site_settings

SCRIPT = "mixed_groups.py"


def calls(job, rank, process=0):
    """Those of the rank's n-th process."""
    made = [json.loads(line) for line in (job.directory / f"nccl{rank}.jsonl").read_text().splitlines()]
    pid = list(dict.fromkeys(call["pid"] for call in made))[process]
    return [call for call in made if call["pid"] == pid]


def names(made):
    return " ".join(call["call"] for call in made)


@pytest.mark.long
def test_a_move_shuts_down_and_a_failure_aborts_as_one_group(train, reference, tmp_path):
    (tmp_path / "timeout2.9").touch()
    job = train(holds=[3], script=SCRIPT, env={"TEST_FAULTS": "0:6:forward:SIGKILL"})
    assert job.migrate("n3").returncode == 0
    assert job.wait() == 0

    recoveries = job.events("recovery_finished")
    assert [event["rung"] for event in (*job.events("move_finished"), *recoveries)] == ["live_swap"] * 3
    assert [event["ranks"] for event in recoveries] == [[0], [2]]
    assert "NCCL reports TIMEOUT" in recoveries[1]["cause"]
    assert "the loss is nan" not in job.stdout
    set_up, rebuild = "create connect split create create connect", " ".join(["create connect"] * 3)
    shut_down, abort = (
        "shutdown shutdown shutdown synchronize",
        "group_start abort abort abort group_end synchronize",
    )
    survivor = calls(job, 1)
    assert names(survivor) == " ".join([set_up, shut_down, rebuild, abort, rebuild, abort, rebuild])
    assert names(calls(job, 2)).endswith("shutdown shutdown synchronize")
    assert names(calls(job, 2, 1)).startswith("create create shutdown")
    created = [call for call in survivor if call["call"] == "create"]
    assert {call["handling"] for call in created} == {"0"}
    assert [(call["ranks"], call["is_urgent"], call["is_split"]) for call in created[-3:]] == [
        ([0, 1, 2], False, False),
        ([1, 2], False, False),
        ([0, 1], True, False),
    ]
    job.results.assert_identical_but_for_repeats(reference(script=SCRIPT), 2)


@pytest.mark.long
def test_a_rank_whose_abort_hangs_is_restarted_in_place(train, reference, tmp_path):
    (tmp_path / "abort-hangs1").touch()
    env = site_settings(tmp_path, recovery={"abort_timeout": 3}) | {"TEST_FAULTS": "0:6:forward:SIGKILL"}
    job = train(script=SCRIPT, spares=0, env=env)
    assert job.wait() == 0
    (recovery,) = job.events("recovery_finished")
    assert (recovery["rung"], recovery["ranks"], recovery["to"]) == ("live_swap", [0, 1], [])
    job.results.assert_identical_but_for_repeats(reference(script=SCRIPT), 1)


@pytest.mark.long
def test_a_rank_between_two_steps_is_replaced_and_never_given_garbage(train, reference, tmp_path):
    (tmp_path / "stuck1.5").touch()
    job = train(script=SCRIPT, spares=0, env={"TEST_FAULTS": "0:6:forward:SIGKILL"})
    assert job.wait() == 0
    assert "the loss is nan" not in job.stdout
    assert [event["ranks"] for event in job.events("recovery_finished")] == [[0, 1]]
    assert "abort" not in names(calls(job, 1)) and "abort" in names(calls(job, 2))
    job.results.assert_identical_but_for_repeats(reference(script=SCRIPT), 1)


@pytest.mark.parametrize(
    ("env", "recovery", "move", "cause"),
    [
        ({"TEST_NCCL_VERSION": "2.28.5"}, {}, "warm_restart", "NCCL 2.28.5 can hang or crash"),
        ({}, {"live_swap": False}, "warm_restart", "recovery.live_swap"),
        ({"TEST_GPU_GENERATION": "9"}, {}, "live_swap", "NCCL_NVLS_ENABLE=0"),
    ],
)
@pytest.mark.long
def test_where_an_abort_is_unsafe_all_ranks_restart(train, reference, tmp_path, env, recovery, move, cause):
    env = env | site_settings(tmp_path, recovery=recovery) | {"TEST_FAULTS": "0:6:forward:SIGKILL"}
    job = train(holds=[3], script=SCRIPT, env=env)
    assert job.migrate("n3").returncode == 0
    assert job.wait() == 0
    assert [event["rung"] for event in job.events("move_finished")] == [move]
    assert [event["rung"] for event in job.events("recovery_finished")] == ["warm_restart"]
    assert cause in job.stderr
    assert "abort" not in (tmp_path / "nccl1.jsonl").read_text()
    assert calls(job, 1)[0]["handling"] == ("3" if "TEST_NCCL_VERSION" in env else "0")
    job.results.assert_identical_but_for_repeats(reference(script=SCRIPT), 1)


@pytest.mark.long
def test_after_a_device_fault_only_the_survivors_abort_and_a_spare_takes_over_if_it_lasts(train, reference):
    job = train("benchmark", script=SCRIPT, env={"TEST_FAULTS": "0:6:forward:device:3"})
    assert job.wait() == 0
    recoveries = [(each["rung"], each["ranks"], each["to"]) for each in job.events("recovery_finished")]
    assert recoveries == [("live_swap", [0], to) for to in ([], [], ["n4"])]
    assert ["abort" in names(calls(job, rank)) for rank in range(3)] == [False, True, True]
    assert "may not give the same bits twice: cudnn.benchmark" in job.stderr
    job.results.assert_identical_but_for_repeats(reference("benchmark", script=SCRIPT), 3)


@pytest.mark.long
@pytest.mark.parametrize(
    ("features", "cause"), [("deep_ep", "DeepEP's Buffer"), ("late_group", "an NCCL group during training")]
)
def test_a_communicator_that_cannot_be_rebuilt_means_warm_restarts(
    train, reference, tmp_path, features, cause
):
    (tmp_path / "deep_ep.py").write_text("class Buffer:\n    def __init__(self): pass")
    env = {"PYTHONPATH": str(tmp_path)}
    job = train(features, [3], SCRIPT, env=env | {"TEST_FAULTS": "0:6:forward:SIGKILL"})
    assert job.migrate("n3").returncode == 0
    assert job.wait() == 0
    ended = (*job.events("move_finished"), *job.events("recovery_finished"))
    assert [event["rung"] for event in ended] == ["warm_restart"] * 2 and cause in job.stderr
    job.results.assert_identical_but_for_repeats(reference(script=SCRIPT), 1)
