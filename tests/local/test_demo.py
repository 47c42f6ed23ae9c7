"""The demo says no when it should, and cleans up. test_wheel.py runs it in full."""

import signal
import subprocess
import sys

import pytest

from support.agents import has_ended
from support.waiting import wait_until
from torchpass_launcher.demo import verdict
from torchpass_launcher.demo.results import Final, RankResults, Results, Step

ONE_STEP_DEMO = """
import sys
from torchpass_launcher.demo.driver import SCRIPT, run_demo
from torchpass_launcher.demo.faults import Kill, Migration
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


def two_ranks(*losses, weights="abc"):
    """Only the second one varies. Each loss is a step and a value."""
    return [
        RankResults([Step(0, (1.0).hex(), 7)], Final("abc", "")),
        RankResults([Step(step, loss.hex(), 8) for step, loss in losses], weights and Final(weights, "")),
    ]


@pytest.mark.parametrize(
    ("losses", "holds"),
    [
        pytest.param([(0, 1.0), (1, 0.0)], True, id="same"),
        pytest.param([(0, 1.0), (0, 1.0), (1, 0.0)], True, id="redone alike"),
        pytest.param([(0, 2.0), (0, 1.0), (1, 0.0)], False, id="redone differently"),
        pytest.param([(0, 1.0 + 2**-52), (1, 0.0)], False, id="last bit"),
        pytest.param([(0, 1.0), (1, -0.0)], False, id="sign of zero"),
        pytest.param([(1, 0.0)], False, id="step missing"),
        pytest.param([(0, 1.0), (1, 0.0), (2, 0.0)], False, id="step too many"),
    ],
)
def test_losses_must_match_bit_for_bit(losses, holds):
    assert verdict.compare_losses(two_ranks(*losses), two_ranks((0, 1.0), (1, 0.0))).holds == holds


@pytest.mark.parametrize(("weights", "holds"), [("abc", True), ("abd", False), (None, False)])
def test_every_rank_must_end_with_the_same_weights(weights, holds):
    assert verdict.compare_weights(two_ranks(weights=weights), two_ranks()).holds == holds


@pytest.mark.parametrize(
    ("after", "holds"),
    [
        pytest.param([10, 21], [True, True], id="moved"),
        pytest.param([10, 11], [True, False], id="reported but not moved"),
        pytest.param([20, 21], [False, True], id="survivor restarted"),
    ],
)
def test_only_the_moved_rank_may_have_a_new_pid(after, holds):
    assert [finding.holds for finding in verdict.check_processes([1], [10, 11], after)] == holds


@pytest.mark.parametrize(("redone", "holds"), [(0, True), (1, True), (2, False), (None, False)])
def test_a_fault_may_cost_one_step_at_most(redone, holds):
    closing = {"ranks": [0], "step": 9, "pause_seconds": 0.1, "steps_redone": redone}
    assert verdict.check_cost("rank 0 was killed", closing).holds == holds


def test_a_half_written_line_is_read_when_it_is_whole(tmp_path):
    results = Results(tmp_path, 1)
    with open(tmp_path / "rank0.jsonl", "ab", buffering=0) as file:
        file.write(b'{"kind": "step", "step": 0, "loss": "0x1p+0", "pid": 7}\n{"kind": "step", "st')
        results.read_on()
        assert results.steps_done == 1
        file.write(b'ep": 1, "loss": "0x1p+1", "pid": 7}\n')
        results.read_on()
    assert results.ranks[0].steps == [Step(0, "0x1p+0", 7), Step(1, "0x1p+1", 7)]
