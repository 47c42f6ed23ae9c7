"""Each framework and layout goes through a drain and a lost node, and ends with torchrun's bits."""

import shutil

import pytest

from frameworks.cases import CASES, ENVIRONMENT, assert_same_run, under_torchrun
from support.agents import lose_while_held
from support.local_job import Training, site_settings


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_drain_and_a_lost_node(train, reference, case):
    expected = reference(case)
    job = train(case, holds=[2, 8])
    assert job.migrate("n1").returncode == 0
    job.wait_until_held()
    for rank in range(case.world_size):
        steps = [note["step"] for note in job.results.notes(rank, "step")]
        assert steps == list(range(len(steps))), "the drain redid a step"
        assert len(job.results.processes(rank)) == (2 if rank < case.nproc else 1)
    lose_while_held(job, "n2")

    assert job.wait() == 0
    (move,), (recovery,) = job.events("move_finished"), job.events("recovery_finished")
    assert move["rung"] == "live_swap"
    assert not job.events("unprotected")
    assert recovery["rung"] == "live_swap" and recovery["steps_redone"] <= 1
    assert [event["node"] for event in job.events("node_lost")] == ["n2"]
    assert_same_run(job.results, expected, most_repeats=1)


def test_a_torchtitan_job_that_began_from_a_checkpoint_is_swapped_live(train, reference, tmp_path):
    case = CASES["torchtitan-fsdp"]
    earlier, resumed = reference(case).directory / "checkpoints/step-6", tmp_path / "reference"
    for directory in (resumed, tmp_path):
        shutil.copytree(earlier, directory / "checkpoints/step-6")
    expected = under_torchrun(case, resumed)
    job = train(case, holds=[9])
    assert job.migrate("n2").returncode == 0

    assert job.wait() == 0
    assert [event["rung"] for event in job.events("move_finished")] == ["live_swap"]
    assert job.results.notes(1, "step")[0]["step"] == 6
    assert_same_run(job.results, expected)


def test_one_line_in_the_script_attaches_the_adapter(reference, tmp_path):
    case, script = CASES["lightning"], tmp_path / "attached.py"
    expected = reference(case)
    script.write_text("import torchpass_hpc as tp; tp.protect()\n" + case.script.read_text())
    layout = (case.nodes, case.nproc, 1)
    job = Training(tmp_path, script, case.features, [7], *layout, ["--no-transparent"], ENVIRONMENT)
    try:
        assert job.migrate("n1").returncode == 0
        assert job.wait() == 0
    finally:
        job.kill()
    assert [event["rung"] for event in job.events("move_finished")] == ["live_swap"]
    assert_same_run(job.results, expected)


@pytest.mark.parametrize(
    ("name", "rung"),
    [("lightning", "warm_restart"), ("huggingface", "warm_restart"), ("torchtitan-fsdp", "live_swap")],
)
def test_a_replay_from_the_first_step_gives_the_same_run(train, reference, tmp_path, name, rung):
    """A framework's own loops do not go back across an epoch's edge."""
    case, settings = CASES[name], site_settings(tmp_path, snapshots={"overhead": "0.0001%"})
    options = ["--snapshot-every", "auto"]
    job = train(case, holds=[], options=options, TEST_FAULTS="1:9:forward:SIGKILL", **settings)
    assert job.wait() == 0
    (recovery,) = job.events("recovery_finished")
    assert recovery["rung"] == rung and recovery["steps_redone"] >= 7
    assert_same_run(job.results, reference(case), most_repeats=9)
