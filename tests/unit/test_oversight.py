"""When a rank looks for unregistered variables."""

import pytest

from torchpass_hpc.loop.oversight import Oversight
from torchpass_hpc.state.parts import Parts


@pytest.mark.parametrize(("first", "looks"), [(0, [1, 2, 3, 4, 5, 8, 9, 16, 17]), (10, [16, 17])])
def test_a_replacement_skips_the_early_looks(first, looks, mocker):
    look = mocker.patch("torchpass_hpc.transparent.unregistered.Look")
    oversight, found = Oversight(Parts(), pytest.fail), []
    oversight.go_on_from(first)
    for turn in range(first, 20):
        look.reset_mock()
        oversight.note_turn("step")
        found += [turn] * look.call_count

    assert found == looks
