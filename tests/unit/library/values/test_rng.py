"""The process-wide random states come back, also from the frozen form in which a data position holds them."""

import random
import sys
from types import SimpleNamespace

import pytest
import torch

from torchpass_hpc.data import attributes
from torchpass_hpc.setup import process
from torchpass_hpc.setup.journal import Journal
from torchpass_hpc.setup.seeds import Seeds
from torchpass_hpc.values import rng


@pytest.mark.parametrize(
    ("capture", "restore"),
    [(rng.capture, rng.restore), (attributes.capture_globals, attributes.restore_globals)],
)
def test_generators_that_are_made_again_with_no_seed_get_the_same_ones(monkeypatch, capture, restore):
    seeds = Seeds(Journal("", "0"), "root")
    monkeypatch.setattr(process, "_process", SimpleNamespace(seeds=seeds))

    def draw():
        return seeds._draw(sys._getframe(), 64)

    earlier, states = draw(), capture()
    later = [draw(), draw()]
    restore(states)

    assert [draw(), draw()] == later and earlier not in later


def test_each_gpus_state_is_thawed_and_equal_states_freeze_alike(mocker):
    states = [[0, 1, 2], [3, 4, 5]]
    mocker.patch.multiple(
        torch.cuda,
        is_initialized=lambda: True,
        device_count=lambda: 2,
        get_rng_state_all=lambda: [torch.tensor(each, dtype=torch.uint8) for each in states],
    )
    setter = mocker.patch.object(torch.cuda, "set_rng_state_all")
    frozen = attributes.capture_globals()
    assert attributes.capture_globals() == frozen

    states[1] = [6, 7, 8]
    attributes.restore_globals(frozen)

    assert [each.tolist() for each in setter.call_args.args[0]] == [[0, 1, 2], [3, 4, 5]]


def test_the_systems_generator_has_no_state_to_save():
    draws = rng.freeze(random.SystemRandom())
    rng.set_frozen(random.SystemRandom(), draws)
    assert type(rng.from_frozen(draws)) is random.SystemRandom
