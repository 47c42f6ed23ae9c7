"""The demo says no when it should, and cleans up. test_wheel.py runs it in full."""

import signal
import subprocess
import sys

import pytest

from support.agents import has_ended
from support.waiting import wait_until

ONE_STEP_DEMO = """
import sys
from torchpass_launcher.demo.driver import SCRIPT, run_demo
from torchpass_launcher.demo.driver import Kill, Migration
fault = Kill(int(sys.argv[1])) if sys.argv[1].isdigit() else Migration(sys.argv[1])
status = run_demo(sys.argv[2:] or SCRIPT, steps=1, faults=[fault])
print("imported torch:", "torch" in sys.modules)
sys.exit(status)
"""

DRIFTS_AFTER_A_MOVE = """
import torch
import torchpass_hpc as tp
from torchpass_launcher.demo.training import train
if tp.is_replacement():
    torch.nn.GELU.forward = lambda self, hidden: torch.nn.functional.gelu(hidden, approximate="tanh")
train.main()
"""


@pytest.mark.long
def test_different_results_fail_it_and_a_move_is_in_time_even_for_one_step(launch, tmp_path):
    (script := tmp_path / "drifting.py").write_text(DRIFTS_AFTER_A_MOVE)
    demo = launch("python", "-c", ONE_STEP_DEMO, "n2", script)
    assert demo.wait() == 1
    assert "ok  rank 1 moved n2 -> n3" in demo.stdout
    assert "ok  rank 0 kept its process" in demo.stdout
    assert "FAILED  rank 0's loss differs at step" in demo.stdout
    assert "FAILED  rank 0's final weights differ" in demo.stdout
    assert "Identical" not in demo.stdout
    assert "imported torch: False" in demo.stdout


@pytest.mark.long
def test_a_killed_ranks_replacement_is_compared_too(launch, tmp_path):
    (script := tmp_path / "drifting.py").write_text(DRIFTS_AFTER_A_MOVE)
    demo = launch("python", "-c", ONE_STEP_DEMO, "0", script)
    assert demo.wait() == 1
    assert "$ kill -9 " in demo.stdout
    assert "ok  rank 0 was killed, and came back by a " in demo.stdout
    assert "ok  rank 0 has a new process" in demo.stdout
    assert "FAILED  rank 0's loss differs at step" in demo.stdout


def test_a_refused_move_fails_it_and_shows_why(launch):
    demo = launch("python", "-c", ONE_STEP_DEMO, "n9")
    assert demo.wait() == 1
    assert "n9 holds no ranks" in demo.stderr
    assert "the demo failed: `torchpass migrate n9` ended with status 2" in demo.stderr


def test_a_launcher_that_ends_early_fails_it_and_shows_why(launch):
    demo = launch("python", "-c", ONE_STEP_DEMO, "n2", "missing.py")
    assert demo.wait() == 1
    assert "missing.py" in demo.stderr
    assert "the demo failed: torchpass-run ended with status 2 before step 0" in demo.stderr


def test_ctrl_c_leaves_no_process_and_no_file(launch, tmp_path):
    demo = launch("torchpass", "demo")
    demo.wait_for(lambda: "loss" in demo.stdout, "the first step")
    processes = demo.descendants()
    assert processes and list(tmp_path.glob("torchpass-demo-*"))
    demo.process.send_signal(signal.SIGINT)
    assert demo.wait() == 130
    assert [process for process in processes if process.is_running()] == []
    assert list(tmp_path.glob("torchpass-demo-*")) == []
    assert demo.stderr == ""


def test_training_does_not_outlive_a_killed_demo(launch):
    demo = launch("torchpass", "demo")
    demo.wait_for(lambda: "loss" in demo.stdout, "the first step")
    processes = demo.descendants()
    assert processes
    demo.process.kill()
    wait_until(lambda: all(map(has_ended, processes)), "the demo's processes to end")


def test_other_subcommands_do_not_pay_for_it():
    code = "import sys, torchpass_launcher.cli.main; print(sorted({'rich', 'torch'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
