"""How the demo reads its results and judges them."""

import pytest

from torchpass_launcher.demo import results
from torchpass_launcher.demo.results import Final, RankResults, Results, Step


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
    assert results.compare_losses(two_ranks(*losses), two_ranks((0, 1.0), (1, 0.0))).holds == holds


@pytest.mark.parametrize(("weights", "holds"), [("abc", True), ("abd", False), (None, False)])
def test_every_rank_must_end_with_the_same_weights(weights, holds):
    assert results.compare_weights(two_ranks(weights=weights), two_ranks()).holds == holds


@pytest.mark.parametrize(
    ("after", "holds"),
    [
        pytest.param([10, 21], [True, True], id="moved"),
        pytest.param([10, 11], [True, False], id="reported but not moved"),
        pytest.param([20, 21], [False, True], id="survivor restarted"),
    ],
)
def test_only_the_moved_rank_may_have_a_new_pid(after, holds):
    assert [finding.holds for finding in results.check_processes([1], [10, 11], after)] == holds


@pytest.mark.parametrize(("redone", "holds"), [(0, True), (1, True), (2, False), (None, False)])
def test_a_fault_may_cost_one_step_at_most(redone, holds):
    closing = {"ranks": [0], "step": 9, "pause_seconds": 0.1, "steps_redone": redone}
    assert results.check_cost("rank 0 was killed", closing).holds == holds


def test_a_half_written_line_is_read_when_it_is_whole(tmp_path):
    results = Results(tmp_path, 1)
    with open(tmp_path / "rank0.jsonl", "ab", buffering=0) as file:
        file.write(b'{"kind": "step", "step": 0, "loss": "0x1p+0", "pid": 7}\n{"kind": "step", "st')
        results.read_on()
        assert results.steps_done == 1
        file.write(b'ep": 1, "loss": "0x1p+1", "pid": 7}\n')
        results.read_on()
    assert results.ranks[0].steps == [Step(0, "0x1p+0", 7), Step(1, "0x1p+1", 7)]
