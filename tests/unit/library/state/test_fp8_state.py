"""FP8 state that lies in a pickle, or on a tensor subclass, is restored and checked."""

import importlib
import os
import sys
from contextlib import closing
from types import ModuleType

import pytest
import torch
from torch import nn

from support.training import SCRIPTS
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.snapshot.layout import LiveTensors
from torchpass_hpc.snapshot.reader import SnapshotReader
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.state.registry import StateRegistry
from torchpass_hpc.values import tensors

VARIABLE = "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"


@pytest.fixture
def doubles(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    monkeypatch.setitem(sys.modules, "transformer_engine", ModuleType("transformer_engine"))
    monkeypatch.delenv(VARIABLE, raising=False)
    return importlib.import_module("float8_doubles")


def reopened(fill):
    with closing(SnapshotWriter()) as writer:
        fill(writer)
        writer.finish()
        return closing(SnapshotReader([os.dup(writer.local.descriptor)]))


def carry(doubles, target):
    source, old, new = doubles.DelayedScaling(3, 3), StateRegistry(), StateRegistry()
    source(5 + torch.rand(3))
    old.add({"model": source})
    new.add({"model": target})
    with reopened(lambda writer: old.write(old.capture(), writer)) as reader:
        new.check(new.restore_all(reader))
    return source


def test_a_pickled_extra_state_is_restored(doubles):
    source = carry(doubles, target := doubles.DelayedScaling(3, 3))
    assert torch.equal(target.meta["amax_history"], source.meta["amax_history"])
    assert VARIABLE not in os.environ


def test_one_that_does_not_come_back_is_refused(doubles):
    target = doubles.DelayedScaling(3, 3)
    target(torch.rand(3))
    target.set_extra_state = lambda _: None
    with pytest.raises(Refusal, match=r"does not bring back _extra_state\.amax_history"):
        carry(doubles, target)


def test_a_user_who_forbids_the_pickle_is_obeyed(doubles, monkeypatch):
    monkeypatch.setenv(VARIABLE, "0")
    with pytest.raises(Refusal, match="Refusing to load pickled"):
        carry(doubles, doubles.DelayedScaling(3, 3))


@pytest.mark.parametrize("saved", [None, 2.0])
@pytest.mark.parametrize("own", [None, 3.0])
def test_a_weights_scale_is_restored_and_its_values_are_read_in_place(doubles, saved, own):
    source, target = (nn.Parameter(doubles.ScaledWeight(torch.rand(4, 4))) for _ in range(2))
    source.scale, target.scale = (each and torch.tensor(each) for each in (saved, own))
    inner = target.inner

    def fill(writer):
        writer.live_tensors = LiveTensors({"weight": source})
        writer.add("weight", source)

    with reopened(fill) as reader:
        loaded = reader.load("weight", LiveTensors({"weight": target}))
    tensors.overwrite(target, loaded)

    assert loaded.inner.data_ptr() == inner.data_ptr()
    assert target.inner is inner and torch.equal(inner, source.inner) and target.scale == saved


def test_the_memory_that_a_wrapper_lacks_is_never_read(doubles):
    weight = doubles.ScaledWeight(values := torch.rand(4))
    assert not tensors.has_memory(weight) and tensors.unwrapped(weight) is values
    with pytest.raises(TypeError, match="ScaledWeight has no memory"):
        tensors.memory(weight)
