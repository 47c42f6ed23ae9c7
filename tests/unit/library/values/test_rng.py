"""The process-wide random states come back, also from the frozen form in which a data position holds them."""

import random
import sys

import pytest
import torch

from torchpass_hpc.data import attributes
from torchpass_hpc.setup import process
from torchpass_hpc.setup.journal import Journal
from torchpass_hpc.setup.seeds import Roots, Seeds
from torchpass_hpc.values import rng


@pytest.mark.parametrize(
    ("capture", "restore"),
    [(rng.capture, rng.restore), (attributes.capture_globals, attributes.restore_globals)],
)
def test_generators_that_are_made_again_with_no_seed_get_the_same_ones(monkeypatch, capture, restore):
    seeds = Seeds(Journal("", "0"), Roots("root"))
    monkeypatch.setattr(process, "_seeds", seeds)

    def draw():
        return seeds._draw(sys._getframe(), 64)

    earlier, states = draw(), capture()
    later = [draw(), draw()]
    restore(states)

    assert [draw(), draw()] == later and earlier not in later


def test_each_gpus_state_is_carried_and_only_one_that_has_changed_is_set(mocker):
    """To set one makes cuDNN seed its dropout anew."""
    states = [[0, 1, 2], [3, 4, 5]]
    mocker.patch.multiple(
        torch.cuda,
        is_initialized=lambda: True,
        device_count=lambda: 2,
        get_rng_state_all=lambda: [torch.tensor(each, dtype=torch.uint8) for each in states],
    )
    setter = mocker.patch.object(torch.cuda, "set_rng_state")
    frozen = attributes.capture_globals()
    assert attributes.capture_globals() == frozen
    with rng.preserved():
        torch.rand(1)
    setter.assert_not_called()

    states[1] = [6, 7, 8]
    attributes.restore_globals(frozen)

    assert [(call.args[0].tolist(), call.args[1]) for call in setter.call_args_list] == [([3, 4, 5], 1)]


def test_setting_an_unchanged_gpus_state_is_caught(mocker):
    mocker.patch.object(rng, "_restore_cuda", lambda states: torch.cuda.set_rng_state(states[0], 0))
    with pytest.raises(AssertionError, match="to not have been called"):
        test_each_gpus_state_is_carried_and_only_one_that_has_changed_is_set(mocker)


def test_a_process_that_has_not_started_cuda_sets_every_gpus_state(mocker):
    mocker.patch.multiple(torch.cuda, is_initialized=lambda: False, device_count=lambda: 2)
    setter = mocker.patch.object(torch.cuda, "set_rng_state")
    rng.restore(rng.capture() | {"cuda": ["first", "second"]})
    assert [call.args for call in setter.call_args_list] == [("first", 0), ("second", 1)]


def test_a_generator_that_the_script_holds_is_set_only_if_it_has_changed():
    class Counting(torch.Generator):
        sets = 0

        def set_state(self, state):
            self.sets += 1
            return super().set_state(state)

    frozen = rng.freeze(generator := Counting())
    rng.set_frozen(generator, frozen)
    assert generator.sets == 0
    drawn = torch.rand(1, generator=generator)
    rng.set_frozen(generator, frozen)
    assert generator.sets == 1 and torch.rand(1, generator=generator) == drawn


def test_the_systems_generator_has_no_state_to_save():
    draws = rng.freeze(random.SystemRandom())
    rng.set_frozen(random.SystemRandom(), draws)
    assert type(rng.from_frozen(draws)) is random.SystemRandom
