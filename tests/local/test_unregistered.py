"""In a script that uses the library, what is not registered is saved all the same, or refused by name."""

import pytest

from support.agents import lose_while_held
from support.training import SCRIPTS

SCRIPT = "forgetful.py"
long = pytest.mark.long


@pytest.mark.parametrize(
    ("features", "options", "rung"),
    [
        ("", [], "live_swap"),
        pytest.param("", ["--transparent"], "live_swap", marks=long),
        pytest.param("generator", [], "live_swap", marks=long),
        ("own_loop", [], "warm_restart"),
        pytest.param("own_loop", ["--transparent"], "live_swap", marks=long),
    ],
)
def test_variables_come_through_a_kill_a_move_and_a_lost_node(train, reference, features, options, rung):
    faults = {"TEST_FAULTS": "1:3:forward:SIGKILL"}
    job = train(features, [8, 14], SCRIPT, nodes=2, options=options, env=faults)
    done = job.migrate("n1")
    assert done.returncode == 0, done.stderr
    lose_while_held(job, "n2")

    assert job.wait() == 0
    assert job.results.strikes() == 1
    assert [event["rung"] for event in job.events("move_finished")] == ["live_swap"]
    assert [event["rung"] for event in job.events("recovery_finished")] == [rung] * 2
    assert not job.events("unprotected") + job.events("notice")
    job.results.assert_identical_but_for_repeats(reference(features, SCRIPT, 2), 2)


@long
def test_the_loops_may_be_in_a_package_from_an_index(train, reference, tmp_path):
    (site := tmp_path / "site-packages").mkdir()
    (record := site / "recipes-1.0.dist-info").mkdir()
    (record / "RECORD").write_text("recipes.py,,\n")
    (record / "INSTALLER").write_text("pip\n")
    (site / "recipes.py").write_text((SCRIPTS / SCRIPT).read_text().removesuffix("main()\n"))
    (script := tmp_path / "cook.py").write_text("import harness, numpy, recipes, tqdm\nrecipes.main()\n")
    env = {"PYTHONPATH": f"{SCRIPTS}:{site}"}
    job = train("", [8], script, nodes=2, env=env | {"TEST_FAULTS": "1:3:forward:SIGKILL"})
    done = job.migrate("n1")
    assert done.returncode == 0, done.stderr

    assert job.wait() == 0
    assert job.results.strikes() == 1
    finished = job.events("recovery_finished") + job.events("move_finished")
    assert [event["rung"] for event in finished] == ["live_swap"] * 2
    job.results.assert_identical_but_for_repeats(reference("", SCRIPT, 2), 1)


@pytest.mark.parametrize(
    ("features", "phrases"),
    [
        ("hidden_state", ["checksum`", "whose state cannot be seen", "TORCHPASS_LEAVE="]),
        pytest.param("enumerated", ["reads tp.steps through enumerate"], marks=long),
    ],
)
def test_what_cannot_be_saved_is_refused_and_never_called_protected(train, features, phrases):
    job = train(features, script=SCRIPT, nodes=2)
    assert job.wait() == 0
    (event,) = job.events("unprotected")
    assert all(phrase in event["reason"] for phrase in phrases)
    assert not job.events("protected")


@long
def test_the_library_in_a_branch_that_is_never_taken_leaves_transparent_mode_on(train, reference, tmp_path):
    script = tmp_path / "branch.py"
    unused = "import torchpass_hpc as tp\nif not tp:\n    for _ in tp.steps(range(3)):\n        tp.step()\n"
    script.write_text(unused + (SCRIPTS / "transparent/nested_epochs.py").read_text())
    env = {"PYTHONPATH": f"{SCRIPTS}:{SCRIPTS / 'transparent'}"}
    faults = {"TEST_FAULTS": "1:4:optimizer:SIGKILL"}
    job = train(script=script, nodes=2, env=env | faults)
    assert job.wait() == 0
    assert [event["rung"] for event in job.events("recovery_finished")] == ["live_swap"]
    job.results.assert_identical_but_for_repeats(reference("", script, 2, **env), 1)
