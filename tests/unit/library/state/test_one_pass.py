"""A restore reads each large tensor once, and still notices one that does not come out as it was saved."""

import functools
import os
import sys
import types
from contextlib import closing

import pytest
import torch
import xxhash
from torch import nn

from torchpass_hpc.garbage import gc_paused
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.search.codecs.variables import Roots, Scope
from torchpass_hpc.search.libraries.variables import LibraryVariables
from torchpass_hpc.search.script_state import ScriptState
from torchpass_hpc.snapshot.layout import LiveTensors
from torchpass_hpc.snapshot.reader import SnapshotReader
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.state.registry import StateRegistry
from torchpass_hpc.values import known_sums
from torchpass_hpc.values.replicas import replicas

WIDTH = 512
WEIGHT_BYTES = 4 * WIDTH**2


class Rank:
    """Restores as a worker does: the registered parts, and then the variables."""

    def __init__(self, parts=lambda model: {"model": model}):
        self.model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
        self.registry = StateRegistry()
        self.registry.add(parts(self.model))
        script = sys.modules["script"]
        script.model = self.model
        self.search = ScriptState(lambda: Roots({"module script": Scope(script)}))
        self.search.end_setup([])
        assert self.search.prepare(), self.search.obstacle
        self.saved = [each.detach().clone() for each in self.model.parameters()]
        with closing(SnapshotWriter()) as writer:
            writer.live_tensors = self.live_tensors()
            self.registry.write(self.registry.capture(), writer)
            writer.add("variables", self.search.capture())
            writer.finish()
            self.reader = SnapshotReader([os.dup(writer.local.descriptor)])
        self.search.release()
        for each in self.model.parameters():
            each.data.add_(1)

    def live_tensors(self):
        return LiveTensors(dict(self.model.named_parameters()))

    def restore(self):
        with closing(self.reader), known_sums.remembering():
            incomplete = self.registry.restore_all(self.reader, self.live_tensors())
            self.search.restore(self.reader.load("variables", self.live_tensors()))
            self.registry.check(incomplete)

    def restore_without_script(self):
        """No function of this file is called meanwhile, which would count as the script's code."""
        live, again = self.live_tensors(), self.live_tensors()
        self.search._find_roots = functools.partial(Roots, self.search._find_roots())
        with closing(self.reader), known_sums.remembering():
            incomplete = self.registry.restore_all(self.reader, live)
            self.search.restore(self.reader.load("variables", again))
            self.registry.check(incomplete)

    def is_as_saved(self):
        return all(map(torch.equal, self.saved, self.model.parameters()))


@pytest.fixture(autouse=True)
def script(monkeypatch, tmp_path):
    module = types.ModuleType("script")
    module.__file__ = str(tmp_path / "script.py")
    (tmp_path / "script.py").write_text("model.train()")
    monkeypatch.setitem(sys.modules, "script", module)
    monkeypatch.setattr(LibraryVariables, "watch", lambda *_: None)


@pytest.fixture(autouse=True)
def no_collections():
    """One would call Hypothesis's callback and other tests' finalizers, which rightly count as other code."""
    with gc_paused():
        yield


def test_each_weight_is_read_once_and_not_summed_again(monkeypatch):
    rank, summed = Rank(), []
    # Neither a function of this file nor a mock: calling it must not count as running the script's code.
    scope = {"__name__": "torchpass_hpc", "summed": summed, "stock": xxhash.xxh3_64_intdigest}
    spy = eval("lambda data: summed.append(len(data)) or stock(data)", scope)
    monkeypatch.setattr(xxhash, "xxh3_64_intdigest", spy)
    read = []
    scope |= {"read": read, "preadv": os.preadv}
    monkeypatch.setattr(os, "preadv", eval("lambda *given: read.append(preadv(*given)) or read[-1]", scope))
    rank.restore_without_script()

    assert rank.is_as_saved()
    assert 2 * WEIGHT_BYTES < sum(read) < 3 * WEIGHT_BYTES
    assert summed and max(summed) < WEIGHT_BYTES


def test_a_load_function_that_writes_past_torchs_count_does_not_have_the_last_word():
    def parts(model):
        def load(state):
            model.load_state_dict(state)
            model[0].weight.data[3, 3] = 7

        return {"save": model.state_dict, "load": load}

    (rank := Rank(parts)).restore()
    assert rank.is_as_saved()


def test_a_load_function_of_torchs_does_not_have_the_last_word():
    def parts(model):
        return {"model": model, "save": model[0].weight.detach, "load": model[1].weight.data.copy_}

    (rank := Rank(parts)).restore_without_script()
    assert rank.is_as_saved()


def test_a_module_of_the_scripts_is_not_trusted_for_having_the_name_of_one_of_pythons(tmp_path):
    weight = torch.zeros(WIDTH**2)
    function = eval("lambda: None", {"__name__": "sched", "__file__": str(tmp_path / "sched.py")})
    with known_sums.remembering():
        known_sums.note(weight, 1)
        os.path.join("a", "b")
        before = known_sums.get(weight)
        function()
        after = known_sums.get(weight)
    assert (before, after) == (1, None)


def test_a_write_by_the_scripts_code_during_the_search_is_caught():
    rank = Rank()
    rank.search._put_back = lambda _: rank.model[1].weight.data[5].zero_()
    with pytest.raises(Refusal, match=r"weight.*does not come out as it was saved"):
        rank.restore()


def test_a_sum_goes_with_any_write_that_overlaps_it_and_with_its_memory():
    flat = torch.zeros(3 * WIDTH**2)
    first, second, _ = flat.chunk(3)
    with known_sums.remembering():
        known_sums.note(first, 1)
        known_sums.note(second, 2)
        known_sums.note(second[:10], None)
        found = [known_sums.get(first), known_sums.get(second)]
        known_sums.note(gone := torch.zeros(WIDTH**2), 3)
        del gone
        count = len(known_sums.by_address())
        flat.numpy()
        can_keep = known_sums.can_keep(first)
    assert (found, count, can_keep, known_sums.get(first)) == ([1, None], 1, False, None)


class Replica:
    """Its weights are one slice, which a restore may find intact."""

    def __init__(self):
        self.model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
        self.saved = [each.detach().clone() for each in self.model.parameters()]
        with closing(SnapshotWriter()) as writer:
            writer.live_tensors = self.live_tensors()
            writer.add("model", self.model.state_dict())
            buffers = (writer.local, *writer.finish().values())
            self.reader = SnapshotReader([os.dup(each.descriptor) for each in buffers])

    def live_tensors(self):
        under_ddp = {id(each): replicas((0, 1)) for each in self.model.parameters()}
        return LiveTensors(dict(self.model.named_parameters()), {}, under_ddp)

    def restore(self, monkeypatch):
        """Returns how many bytes it has read."""
        live, scope = self.live_tensors(), {"__name__": "torchpass_hpc", "read": [], "preadv": os.preadv}
        monkeypatch.setattr(
            os, "preadv", eval("lambda *given: read.append(preadv(*given)) or read[-1]", scope)
        )
        with closing(self.reader), known_sums.remembering():
            self.model.load_state_dict(self.reader.load("model", live))
        assert all(map(torch.equal, self.saved, self.model.parameters()))
        return sum(scope["read"])


def test_replicated_weights_that_are_intact_are_not_read(monkeypatch):
    assert Replica().restore(monkeypatch) < WEIGHT_BYTES / 10


def test_a_slice_is_read_if_its_last_bit_has_changed(monkeypatch):
    replica = Replica()
    replica.model[1].weight.data.view(torch.uint8)[-1, -1] ^= 1
    assert replica.restore(monkeypatch) > 2 * WEIGHT_BYTES


def test_intact_weights_that_have_changed_places_are_read(monkeypatch):
    replica = Replica()
    first, second = (each.weight for each in replica.model)
    first.data, second.data = second.data, first.data
    assert replica.restore(monkeypatch) > 2 * WEIGHT_BYTES
