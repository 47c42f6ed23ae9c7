"""A replacement's set-up comes out as the original's did, after its files have been edited or deleted."""

import shutil
import sys
import time

import pytest

from support.agents import lose_while_held
from support.local_job import site_settings
from support.training import SCRIPTS, Results

ENV = {"PYTHONPATH": str(SCRIPTS)}
long = pytest.mark.long


@pytest.fixture
def code(tmp_path):
    return shutil.copytree(SCRIPTS / "edited", tmp_path / "code")


def edit(code, *scripts):
    (code / "making.py").write_text("import os\nos._exit(9)\n")
    (code / "settings.yaml").write_text("width: 5\n")
    shutil.rmtree(code / "parts")
    for script in scripts:
        (code / script).unlink()


def assert_same_setups(results, replaced):
    firsts = []
    for rank in results.ranks:
        first, *others = notes = results.notes(rank, "set-up")
        assert len(others) == replaced[rank]
        for key in ("draws", "hash", "source"):
            assert [note[key] for note in others] == [first[key]] * len(others)
        assert len({each for note in notes for each in note["private"]}) == 3 * len(notes)
        firsts.append(first)
    for draws in zip(*(note["draws"] for note in firsts), strict=True):
        assert len(set(draws)) == len(firsts)


@pytest.mark.parametrize(
    ("script", "options", "env"),
    [
        ("library.py", [], {}),
        pytest.param("plain.py", [], {}, marks=long),
        pytest.param("library.py", [], {"TORCHPASS_COLD_START": "1"}, marks=long),
        pytest.param("library.py", ["--run-path"], {}, marks=long),
        pytest.param("library", ["-m"], {}, marks=long),
    ],
    ids=["library", "transparent", "cold", "run-path", "module"],
)
def test_a_live_swap_after_an_edit(launch, reference, code, tmp_path, script, options, env):
    results, file = Results(tmp_path), script.removesuffix(".py") + ".py"
    env = env | results.environment("", [3]) | {"TEST_FAULTS": "1:8:forward:SIGKILL", "OMP_NUM_THREADS": "1"}
    env["PYTHONPATH"] = f"{SCRIPTS}:{code}"
    program = script if "-m" in options else code / script
    job = launch("torchpass-run", "--standalone", "--nnodes", 3, *options, program, env=env)
    job.wait_for(lambda: results.is_held(0, 3), "the ranks to be held")
    edit(code, file)
    results.let_go(0)

    assert job.wait() == 0
    assert [event["rung"] for event in job.events("recovery_finished")] == ["live_swap"]
    assert_same_setups(results, replaced=[0, 1, 0])
    assert "settings.yaml changed after the job began" in job.stderr
    results.assert_identical_but_for_repeats(reference("", f"edited/{file}", 3, **ENV), 1)


@long
@pytest.mark.parametrize("script", ["library.py", "plain.py"])
def test_a_later_job_gets_the_setup_and_its_clocks_leave_out_the_wait(train, launch, reference, code, script):
    job = train("", [6], code / script, nodes=2, spares=0, env=ENV)
    lose_while_held(job, "n2")
    assert job.wait() == 75
    stopped, steps_before = time.time(), len(job.results.notes(0, "clocks"))
    edit(code)
    (code / script).write_text(f"# A comment.\n{(code / script).read_text()}")

    flags = ["--standalone", "--nnodes", 2, "--resume", job.state_dir, "--state-dir", "second"]
    env = ENV | job.results.environment() | {"OMP_NUM_THREADS": "1"}
    assert launch("torchpass-run", *flags, code / script, env=env, name="second").wait() == 0

    assert_same_setups(job.results, replaced=[1, 1])
    job.results.assert_identical_but_for_repeats(reference("", f"edited/{script}", 2, **ENV), 1)
    notes = job.results.notes(0, "clocks")
    before, after = notes[steps_before - 2], notes[steps_before]
    wait = job.results.notes(0, "set-up")[1]["at"] - stopped
    for earlier, later in zip(before["clocks"], after["clocks"], strict=True):
        assert 0 < later - earlier < after["true"] - before["true"] - wait


@long
def test_a_move_and_a_warm_restart_after_an_edit(train, reference, code, tmp_path):
    env = ENV | site_settings(tmp_path, recovery={"live_swap": False})
    job = train("", [3], code / "plain.py", nodes=2, env=env | {"TEST_FAULTS": "1:8:forward:SIGKILL"})
    job.wait_until_held()
    edit(code, "plain.py")
    assert job.migrate("n1").returncode == 0

    assert job.wait() == 0
    ended = (*job.events("move_finished"), *job.events("recovery_finished"))
    assert [event["rung"] for event in ended] == ["warm_restart"] * 2
    assert_same_setups(job.results, replaced=[2, 2])
    job.results.assert_identical_but_for_repeats(reference("", "edited/plain.py", 2, **ENV), 1)
    for readings in zip(*(note["clocks"] for note in job.results.notes(0, "clocks")), strict=True):
        assert list(readings) == sorted(readings)


@long
def test_a_start_from_the_top_reads_the_files_as_they_now_are_and_draws_anew(launch, tmp_path):
    (tmp_path / "helper.py").write_text("WORD = 'first'\n")
    (tmp_path / "again.py").write_text(
        "import pathlib, random, sys, helper\n"
        "print(helper.WORD, random.random())\n"
        "pathlib.Path('helper.py').write_text(\"WORD = 'other'\\n\")\n"
        "sys.exit(helper.WORD == 'first')\n"
    )
    job = launch("torchpass-run", "--standalone", "--max-restarts", 1, "again.py")
    assert job.wait() == 0
    first, draw, second, next_draw = job.stdout.split()
    assert (first, second) == ("first", "other") and draw != next_draw


@long
def test_a_late_import_behind_no_python_is_refused_by_name(launch, code, tmp_path):
    env = ENV | {"TEST_OUT": str(tmp_path)}
    flags = ["--standalone", "--nnodes", 2, "--no-python", sys.executable, code / "library.py"]
    job = launch("torchpass-run", *flags, env=env)
    assert job.wait() == 0
    assert "imported after a DistributedDataParallel had been made" in job.stderr
    assert not job.events("protected")


@long
def test_a_python_wrapper_leaves_the_rank_to_the_program_that_it_starts(train, reference, tmp_path):
    (wrapper := tmp_path / "wrapper.py").write_text(
        "import subprocess, sys, torch\n"
        f"def train():\n    return subprocess.call([sys.executable, '{SCRIPTS}/train.py'])\n"
        "sys.exit(train())\n"
    )
    job = train("", [4], wrapper)
    assert job.migrate("n1").returncode == 0
    assert job.wait() == 0
    assert [event["rung"] for event in job.events("move_finished")] == ["live_swap"]
    job.results.assert_identical_to(reference(""))
