"""How the soak reads its results and judges them."""

import pytest

from soak import results
from soak.results import Final, RankResults, Results, Step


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


def test_a_half_written_line_is_read_when_it_is_whole(tmp_path):
    results = Results(tmp_path, 1)
    with open(tmp_path / "rank0.jsonl", "ab", buffering=0) as file:
        file.write(b'{"kind": "step", "step": 0, "loss": "0x1p+0", "pid": 7}\n{"kind": "step", "st')
        results.read_on()
        assert results.steps_done == 1
        file.write(b'ep": 1, "loss": "0x1p+1", "pid": 7}\n')
        results.read_on()
    assert results.ranks[0].steps == [Step(0, "0x1p+0", 7), Step(1, "0x1p+1", 7)]
