"""Under --transparent a script starts as under torchrun, and other ways in lead to the same protection."""

import shutil

import pytest

from support.agents import lose_while_held
from support.training import SCRIPTS

ENV = {"PYTHONPATH": str(SCRIPTS)}
long = pytest.mark.long
PROBE = """
import sys
print([__name__, __file__, __package__, sys.argv, sys.path[0], sys.modules["__main__"].__dict__ is globals()])
class optimizer:
    step = print
for n in range(2):
    optimizer.step()
    1 / (n - 1)
"""


@pytest.mark.parametrize("way", [["package/probe.py"], pytest.param(["-m", "package.probe"], marks=long)])
def test_the_script_sees_the_same_and_its_traceback_has_its_lines(launch, tmp_path, way):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/probe.py").write_text(PROBE)
    ours = launch("torchpass-run", "--standalone", "--transparent", *way, "-x", "a b", name="ours")
    theirs = launch("torchrun", "--standalone", "--local-addr", "127.0.0.1", *way, "-x", "a b", name="theirs")

    assert ours.wait() == theirs.wait() == 1
    assert ours.stdout == theirs.stdout and "'__main__'" in ours.stdout
    trace = f'last):\n  File "{tmp_path}/package/probe.py", line 8, in <module>\n    1 / (n - 1)\n'
    assert trace in ours.stderr


@long
def test_one_line_in_the_script_does_the_same_as_the_flag(train, reference, tmp_path):
    script = shutil.copytree(SCRIPTS / "transparent", tmp_path / "code") / "imported_loop.py"
    script.write_text("import torchpass_hpc as tp; tp.protect()\n" + script.read_text())
    job = train("", [7], script, nodes=2, env=ENV)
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
    job = train("", [9], script, nodes=2, spares=0, options=["--transparent"], env=ENV)
    lose_while_held(job, "n2")
    assert job.wait() == 75

    flags = [
        "--standalone",
        "--nnodes",
        2,
        "--transparent",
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
