"""The script's own choice about Python's collector outlasts a snapshot."""

import gc

import pytest

from torchpass_hpc.garbage import gc_paused


@pytest.mark.parametrize("choose", [gc.enable, gc.disable])
def test_the_collector_rests_and_is_left_as_it_was_even_after_an_error(choose):
    choose()
    try:
        with pytest.raises(KeyError, match="False"), gc_paused():
            raise KeyError(gc.isenabled())
        assert gc.isenabled() == (choose is gc.enable)
    finally:
        gc.enable()
