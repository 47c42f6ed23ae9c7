"""In transparent mode a script starts as under torchrun, and other ways in lead to the same protection."""

import re
import shutil
import sys

import pytest

from support.agents import lose_while_held
from support.puppets import NOT_PROTECTED, our_lines
from support.training import SCRIPTS, Results

ENV = {"PYTHONPATH": str(SCRIPTS)}
long = pytest.mark.long
PROBE = """
import os, sys
print([__name__, __file__, __package__, sys.argv, sys.path[0], sys.modules["__main__"].__dict__ is globals()])
print(__spec__ and __spec__.name, type(__loader__).__name__, sys.orig_argv[-3:])
print("Rewritten:", "__torchpass__" in dir(__builtins__))
class optimizer:
    step = print
for n in range(2):
    optimizer.step()
    1 / (n - 1)
"""
IDLE = """
import sys, traceback, torch
def lines():
    yield from iter(traceback.format_stack())
print(*lines(), lines.__code__.co_varnames, sorted(globals()))
sys.exit(3)
"""
EVALUATION = """
import os, torch
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
def run_epoch(is_training):
    for batch in torch.ones(3, 1):
        loss = model(batch)
        if is_training:
            loss.backward()
            optimizer.step()
with torch.no_grad():
    run_epoch(False)
with open("scores", "a") as file:
    file.write("score\\n")
os.kill(os.getpid(), 9)
"""


def run_both(launch, *words):
    ours = launch("torchpass-run", "--standalone", *words, name="ours")
    theirs = launch("torchrun", "--standalone", "--local-addr", "127.0.0.1", *words, name="theirs")
    assert ours.wait() == theirs.wait() == 1
    return ours, theirs


@pytest.mark.parametrize(
    "way",
    [
        ["./package/probe.py"],
        pytest.param(["-m", "package.probe"], marks=long),
        pytest.param(["package"], marks=long),
    ],
    ids=" ".join,
)
def test_a_rewritten_script_sees_the_same_and_has_the_same_traceback(launch, tmp_path, way):
    (tmp_path / "package").mkdir()
    for name in ("probe", "__main__"):
        (tmp_path / f"package/{name}.py").write_text(PROBE)
    ours, theirs = run_both(launch, *way, "-x", "a b")

    assert ours.stdout == theirs.stdout.replace(" False\n", " True\n") != theirs.stdout
    trace = re.search("Traceback.*?ZeroDivisionError", theirs.stderr, re.S)[0]
    assert trace in ours.stderr or sys.version_info < (3, 11)  # There it has one more frame.


@long
def test_a_script_that_does_not_train_is_left_as_it_is_and_one_line_says_so(launch, tmp_path):
    (tmp_path / "idle.py").write_text(IDLE)
    ours, theirs = run_both(launch, "idle.py")

    assert ours.stdout == theirs.stdout and "in lines" in ours.stdout
    assert [line for line in our_lines(ours.stderr) if "protected" in line] == [NOT_PROTECTED]


@long
def test_one_line_says_that_the_flag_has_left_a_training_unprotected(launch, tmp_path):
    (tmp_path / "short.py").write_text("import torch; torch.optim.SGD([torch.zeros(1)]).step()")
    job = launch("torchpass-run", "--standalone", "--no-transparent", "short.py")

    assert job.wait() == 0
    [line] = [line for line in our_lines(job.stderr) if "protected" in line]
    assert "not protected: " in line and "--no-transparent" in line


@pytest.mark.parametrize(
    ("steps", "every", "line"),
    [
        (1, "auto", "ended within its first steps"),
        (8, "auto", "protected by a live"),
        (8, 0, "With snapshots"),
    ],
)
def test_the_log_says_what_protected_a_loop_that_is_over_at_once(launch, tmp_path, steps, every, line):
    (tmp_path / "short.py").write_text(
        "import torch\nweight = torch.zeros(1, requires_grad=True)\noptimizer = torch.optim.SGD([weight])\n"
        f"for step in range({steps}):\n    weight.sum().backward()\n    optimizer.step()\n"
    )
    job = launch("torchpass-run", "--standalone", "--spares", 1, "--snapshot-every", every, "short.py")

    assert job.wait() == 0
    [said] = job.events("protected") + job.events("unprotected")
    assert line in said["reason"]


@long
@pytest.mark.parametrize("restarts", [0, 1])
def test_a_script_that_only_looks_like_training_runs_as_often_as_under_torchrun(launch, tmp_path, restarts):
    (tmp_path / "evaluate.py").write_text(EVALUATION)
    job = launch("torchpass-run", "--standalone", "--max-restarts", restarts, "evaluate.py")

    assert job.wait() == 1 and "killed by SIGKILL" in job.stderr
    assert (tmp_path / "scores").read_text() == "score\n" * (1 + restarts)


@long
@pytest.mark.parametrize("way", ["--run-path", "-m", "by name", "by path"])
def test_other_ways_to_the_loop_are_protected_with_no_flag(launch, reference, tmp_path, way):
    script = SCRIPTS / "transparent/while_true.py"
    (tmp_path / "by name").write_text("import importlib, torch\nimportlib.import_module('while' + '_true')\n")
    (tmp_path / "by path").write_text(
        f"import importlib.util as u\nspec = u.spec_from_file_location('job', '{script}')\n"
        "spec.loader.exec_module(u.module_from_spec(spec))\n"
    )
    words = {"--run-path": [way, script], "-m": [way, script.stem]}.get(way, [way])
    results = Results(tmp_path)
    env = results.environment() | {"TEST_FAULTS": "1:8:optimizer:SIGKILL", "OMP_NUM_THREADS": "1"}
    env["PYTHONPATH"] = f"{SCRIPTS}:{script.parent}"
    job = launch("torchpass-run", "--standalone", "--nnodes", 2, *words, env=env)

    assert job.wait() == 0 and results.strikes() == 1
    assert [event["rung"] for event in job.events("recovery_finished")] == ["live_swap"]
    results.assert_identical_but_for_repeats(reference("", "transparent/while_true.py", 2, **ENV), 1)


@long
def test_one_line_in_the_script_does_the_same_as_the_flag(train, reference, tmp_path):
    script = shutil.copytree(SCRIPTS / "transparent", tmp_path / "code") / "imported_loop.py"
    script.write_text("import torchpass_hpc as tp; tp.protect()\n" + script.read_text())
    job = train("", [7], script, nodes=2, options=["--no-transparent"], env=ENV)
    assert job.migrate("n1").returncode == 0

    assert job.wait() == 0
    assert [event["rung"] for event in job.events("move_finished")] == ["live_swap"]
    job.results.assert_identical_to(reference("", script, 2, **ENV))


@long
def test_that_line_is_refused_where_it_would_repeat_something(launch, tmp_path):
    (tmp_path / "late.py").write_text("import torchpass_hpc as tp\nprint('once')\ntp.protect()\n")
    job = launch("torchpass-run", "--standalone", "late.py")
    assert job.wait() == 1
    assert job.stdout == "once\n" and "Move it up, or use torchpass-run --transparent" in job.stderr


@long
@pytest.mark.parametrize("script", ["train.py", "own_loop.py"])
def test_a_script_that_uses_the_library_is_left_to_it(train, reference, script):
    job = train("", [4], script, options=["--transparent"])
    assert job.migrate("n1").returncode == 0
    assert job.wait() == 0
    assert [event["rung"] for event in job.events("move_finished")] == ["live_swap"]
    assert not job.events("unprotected")
    job.results.assert_identical_to(reference("", script))


@long
def test_a_later_job_goes_on_from_a_stored_snapshot(train, launch, reference, tmp_path):
    script = "transparent/endless_generator.py"
    job = train("", [9], script, nodes=2, spares=0, env=ENV)
    lose_while_held(job, "n2")
    assert job.wait() == 75

    flags = [
        "--standalone",
        "--nnodes",
        2,
        "--resume",
        job.state_dir,
        "--state-dir",
        "second",
    ]
    env = ENV | job.results.environment() | {"OMP_NUM_THREADS": "1"}
    second = launch("torchpass-run", *flags, SCRIPTS / script, env=env, name="second")
    assert second.wait() == 0
    job.results.assert_identical_but_for_repeats(reference("", script, 2, **ENV), 1)


@long
@pytest.mark.parametrize("method", ["env://", "tcp://127.0.0.1:1"])
def test_a_script_that_names_a_store_of_its_own_meets_at_the_launchers(launch, tmp_path, method):
    (tmp_path / "own.py").write_text(f"""
import os, torch.distributed as dist
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
dist.init_process_group("gloo", "{method}", rank=int(os.environ["RANK"]), world_size=2)
dist.barrier()
os.write(1, b"met\\n")  # In one piece, since both ranks share the output.
dist.destroy_process_group()
""")
    job = launch("torchpass-run", "--standalone", "--nnodes", 2, "--transparent", "own.py")
    assert job.wait(60) == 0 and job.stdout.split() == ["met", "met"]
