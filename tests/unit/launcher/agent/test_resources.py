"""Spare GPUs take a failed one's index, whatever Slurm calls them."""

import pytest

from torchpass_launcher.agent.resources import Gpus
from torchpass_launcher.errors import UsageError

VISIBLE = "CUDA_VISIBLE_DEVICES"


def test_spares_are_used_in_order_until_none_is_left():
    gpus = Gpus(2, {VISIBLE: "GPU-a,GPU-b, GPU-c,GPU-d"})
    assert gpus.variables() == {VISIBLE: "GPU-a,GPU-b"}
    assert [bool(gpus.replace(index)) for index in (5, 0, 0, 1)] == [False, True, True, False]
    assert gpus.variables() == {VISIBLE: "GPU-d,GPU-b"}


def test_without_the_flag_nothing_is_changed():
    gpus = Gpus(0, {VISIBLE: "0"})
    gpus.check_fits(8)
    assert (gpus.variables(), gpus.replace(0)) == ({}, "")


def test_ranks_that_do_not_fit_are_refused_with_the_count_that_would():
    with pytest.raises(UsageError, match=r"need 5 GPUs, and a node has 4.*--nproc-per-node 3"):
        Gpus(1, {VISIBLE: "0,1,2,3"}).check_fits(4)
