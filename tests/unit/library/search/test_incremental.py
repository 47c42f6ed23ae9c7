"""A snapshot that takes over what is unchanged is the same as one from a whole walk."""

import decimal
import gc
import pickle
import random
import weakref

import pytest
import torch

from support.pictures import assert_is_as_a_whole_walk, settle, snapshot
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.search.codecs.variables import Roots, Scope
from torchpass_hpc.search.graph import addresses, chunks, comparison, packing
from torchpass_hpc.search.graph.encoder import Encoder, Purpose
from torchpass_hpc.search.graph.nodes import Block
from torchpass_hpc.search.incremental import IncrementalWalks
from torchpass_hpc.search.libraries.variables import LibraryVariables
from torchpass_hpc.search.script_state import ScriptState
from torchpass_hpc.snapshot.reader import SnapshotReader
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.state import in_place
from torchpass_hpc.state.registry import StateRegistry
from torchpass_hpc.values import digest
from torchpass_hpc.worker.state import Registered, WorkerState

SETUP = """
import collections, random, types
import numpy as np, torch
from torch import nn
torch.manual_seed(0)

class Layer(nn.Module):
    gain = 1.0
    def __init__(self):
        super().__init__()
        self.inner, self.norm, self.notes = nn.Linear(2, 2), nn.BatchNorm1d(2), {"calls": 0, "of": [1, [2]]}
        self.register_buffer("mask", torch.ones(2, 2), persistent=False)
        self.act = self.twice
    def twice(self, x, by=2): return x * by
    def forward(self, x): return self.act(self.norm(self.inner(x)))
class Other(Layer): pass
class Box:
    def __init__(self, value): self.value = value
def counter():
    count = 0
    def add():
        nonlocal count
        count += 1
    return add
def plain(): pass
def hook(*_): pass

model = nn.Sequential(*(Layer() for _ in range(3)))
optimizer = torch.optim.Adam(model.parameters())
add, box = counter(), Box(Box([Box(0.5)]))
ordered, default = collections.OrderedDict(a=1, b=[2], c=3), collections.defaultdict(list)
pair, names, table = [[1.5, 2.5], [3.5]], {"a", "b"}, {"f": plain, "t": torch.zeros(3)}
history, losses, by_step, late, held = [{"step": -1}], [], {}, {}, None

def train():
    optimizer.zero_grad()
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=len(history) % 3 > 0)
def grow(n):
    history.extend({"step": n + at, "loss": at / 7, "phase": PHASE} for at in range(40))
    losses.extend((n + at) / 3 for at in range(600))
    by_step.update({len(by_step) + at: (at, at / 3) for at in range(40)})
PHASE = "".join(["tr", "ain"])
train()
def summary():
    tensors = [*model.state_dict().values(), *(t for s in optimizer.state.values() for t in s.values())]
    entries = [each for each in history if type(each) is not Box]
    values = [each.tolist() for each in tensors]
    return repr((entries, losses, by_step, ordered, dict(default), pair, sorted(names), values))
"""

MUTATIONS = [
    "pass",
    "train()",
    "grow(n)",
    "optimizer.param_groups[0]['lr'] = n / 1000",
    "optimizer.state.clear(); train()",
    "optimizer.state[model[0].inner.bias]['exp_avg'] = torch.full((2,), 1.0 * n)",
    "layer.train(not layer.training)",
    "layer.notes['calls'] += 1",
    "layer.notes['of'][1].append(n)",
    "layer.notes[f'k{n}'] = layer.notes.pop(next(reversed(layer.notes))) if len(layer.notes) > 2 else 0",
    "layer.extra = n / 3; layer.extra = n / 7",
    "vars(layer).pop('extra', 0)",
    "layer.__class__ = Other if type(layer) is Layer else Layer",
    "layer.mask = torch.full((2, 2), 1.0 * n)",
    "layer.mask.transpose_(-1, -2)",
    "layer.mask.data = layer.mask.double()",
    "layer.mask.unsqueeze_(0)",
    "layer.mask.tag = n",
    "layer._non_persistent_buffers_set ^= {'mask'}",
    "layer.register_buffer(f'b{n}', torch.ones(1))",
    "layer.inner.weight.data = torch.randn(2, 2)",
    "layer.norm.bias.requires_grad_(not layer.norm.bias.requires_grad)",
    "layer.inner.weight.register_hook(hook)",
    "late['handle'] = layer.register_forward_hook(hook)",
    "'handle' in late and late.pop('handle').remove()",
    "layer.inner = layer.inner if n % 2 else model[0].inner",
    "model[1], model[2] = model[2], model[1]",
    "Layer.gain = n / 3",
    "Layer.twice.__defaults__ = (1 + n / 100,)",
    "plain.calls = n",
    "add()",
    "box.value.value[0].value += 1; box.value.value[0].value += 1",
    "box.value = None; box.value = Box([Box(n / 3)])",
    "ordered.move_to_end(next(iter(ordered)))",
    "default[n % 3].append(n)",
    "default.default_factory = list if n % 2 else collections.deque",
    "pair[0] and pair[1].insert(0, pair[0].pop())",
    "pair.reverse()",
    "names.symmetric_difference_update({f'n{n % 3}'})",
    "table['t'] = None; table['t'] = torch.zeros(1 + n % 3)",
    "held = layer.inner.weight",
    "held = layer.inner.weight.detach()[0]",
    "held = layer.notes",
    "held = layer.inner.weight.grad",
    "held = layer.inner.weight.grad = table['g'] = torch.ones(2, 2)",
    "held = None",
    "held = entry",
    "held = {id(entry): n, id(layer): n}",
    "late[n % 3] = Box([torch.ones(2), {'n': n}])",
    "late.pop(n % 3, 0)",
    "late[n % 3] = nn.Sequential(nn.Linear(1, 1))",
    "type(entry) is dict and entry.update(loss=n / 3)",
    "type(entry) is dict and entry.update(more=[n])",
    "type(entry) is dict and entry.update({f'k{n}': entry.popitem()[1]})",
    "type(entry) is list and entry.append(n)",
    "history.append(entry)",
    "history.insert(len(history) // 2, Box(n))",
    "history.extend([at, at / 3] for at in range(n, n + 40))",
    "history[-1] = None; history[-1] = {'step': n}",
    "del history[1 : len(history) // 3]",
    "losses and losses.__setitem__(n, -0.0 if n % 2 else 0)",
    "del losses[-5:]",
    "by_step[0] = [n]",
]


@pytest.fixture
def start(load, monkeypatch):
    monkeypatch.setattr(LibraryVariables, "watch", lambda *_: None)

    def run(setup=SETUP):
        module = load(setup)
        program = ScriptState(lambda: Roots({"module script": Scope(module)}))
        program.end_setup([])
        return module, program

    return run


def mutate(module, statement, n, dice):
    local = {"n": n, "layer": dice.choice(list(module.model)), "entry": dice.choice(module.history)}
    exec(f"global held\n{statement}", vars(module), local)


@pytest.mark.parametrize("seed", range(3))
def test_after_any_mutation_the_snapshot_is_that_of_a_whole_walk(start, monkeypatch, seed):
    monkeypatch.setattr(chunks, "_MOST_ITEMS", 256)
    if seed == 0:
        monkeypatch.setattr(addresses, "has_dict_versions", lambda: False)
    module, program = start()
    dice, taken_over = random.Random(seed), 0
    module.grow(0)
    for n, statement in enumerate(dice.sample(MUTATIONS, len(MUTATIONS))):
        if seed < 2:
            assert settle(program), n
        for _ in range(0 if seed < 2 else 5):  # The reviews keep their own schedule.
            snapshot(program)
        mutate(module, statement, n, dice)
        assert program.prepare(), program.obstacle
        taken_over += program.unchanged() is not None
        saved, members = snapshot(program), list(map(id, program.members()))
        assert_is_as_a_whole_walk(program, saved(), statement)
        program._note_members(program._look(Purpose.CHECK))
        assert list(map(id, program.members())) == members, statement
    assert taken_over > 5
    settle(program)
    second, other = start()
    other.restore(snapshot(program)())
    assert second.summary() == module.summary()


def as_comparable(graph):
    """A restore never compares a graph that leaves tensors out."""
    graph.blocks = [Block("constant") if each.how == "absent" else each for each in graph.blocks]
    return graph


def test_after_any_mutation_an_epochs_values_are_those_of_a_whole_walk(start, mocker):
    module, program = start()
    dice, values = random.Random(0), mocker.spy(Encoder, "take_over")
    module.grow(0)
    no_longer_a_buffer = ["held = model[0].mask", "model[0].mask = torch.ones(2, 2)"]
    for n, statement in enumerate([*no_longer_a_buffer, *dice.sample(MUTATIONS, len(MUTATIONS))]):
        program._epoch_walks = IncrementalWalks(program._setup)
        for _ in range(2):
            program.small_values()
        mutate(module, statement, n, dice)
        tree = pickle.loads(pickle.dumps(program.small_values(), 4))
        saved, whole = as_comparable(packing.unpack(tree)), as_comparable(program._look(Purpose.EPOCH).graph)
        for one, other in ((saved, whole), (whole, saved)):
            assert not comparison.first_difference(one, comparison.checksums(one), other, ()), statement
    assert values.call_count > len(MUTATIONS) / 2


def test_an_epoch_does_not_encode_the_model_again_and_a_replacement_follows_it(start, mocker):
    module, program = start()
    module.grow(0)
    for _ in range(3):
        program.small_values()
    module.box.value.value[0].value = 7
    for _ in range(3):
        program.small_values()
    described = mocker.spy(Encoder, "_describe")
    values = program.small_values()
    assert not any(
        isinstance(call.args[1], torch.nn.Module | torch.nn.Parameter) for call in described.call_args_list
    )
    module.table["t"] += 1
    second, other = start()
    other.follow(values)
    assert (second.box.value.value[0].value, second.losses) == (7, module.losses)
    assert not second.table["t"].any()


@pytest.mark.parametrize("entry", ["n / 3", "(n, n / 3)", "{'step': n, 'loss': n / 3}", "[n, n / 3]"])
def test_neither_a_model_nor_old_entries_are_encoded_again(start, mocker, entry):
    setup = f"import torch\nhistory = []\ndef add(count): history.extend({entry} for n in range(count))\n"
    module, program = start(
        setup + "model = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(50)))"
    )
    module.add(5000)
    settle(program)
    values, packed = mocker.spy(Encoder, "value"), mocker.spy(chunks.Chunk, "__init__")
    module.add(1)
    snapshot(program)
    assert values.call_count < 20
    assert [len(call.args[1]) for call in packed.call_args_list] == [1]


@pytest.fixture
def rank(start, mocker):
    """A script whose model and optimizer are registered, and a function that takes its rank's snapshot."""
    module, program = start()
    registry, optimizers, layouts = StateRegistry(), mocker.MagicMock(), mocker.MagicMock()
    registry.add({"model": module.model, "optimizer": module.optimizer})
    optimizers.from_setup.return_value, optimizers.stateless.return_value = {}, set()
    layouts.ddp.alive.return_value, layouts.ddp.replicas.return_value = [], {}
    layouts.capture.return_value = None
    state, writer = WorkerState(registry, optimizers, layouts), SnapshotWriter()
    state._search, state._is_searched = program, True

    def take(is_whole=False, meanwhile=lambda: None):
        assert program.prepare(), program.obstacle
        if is_whole:
            program._unchanged = None
        meanwhile()
        writer.restart()
        state.write(writer, Registered({}, state.capture_registry(is_audited=True)))
        writer.finish()
        program.release()
        reader = SnapshotReader([writer.local.descriptor])
        extras, places = reader.load("unlisted"), reader.table(reader._sections["variables"].table)
        trees = [reader.load("part/model"), reader.load("part/optimizer"), vars(extras)]
        return digest.digest(trees), {place[-1] for place in places}

    yield module, program, take
    writer.close()


def test_registered_state_and_the_roles_of_tensors_follow_any_mutation(rank):
    module, program, take = rank
    dice = random.Random(0)
    of_the_model = [each for each in MUTATIONS if any(word in each for word in ("layer", "optim", "train"))]
    hook = "layer.register_state_dict_post_hook(lambda _, state, *__: state.update(n=len(history)))"
    for n, statement in enumerate([*of_the_model, hook, "history.append(0)"]):
        assert settle(program)
        take()
        mutate(module, statement, n, dice)
        assert take() == take(is_whole=True), statement


def test_an_unchanged_model_is_not_listed_again_and_its_values_are_new(rank, mocker):
    module, program, take = rank
    settle(program)
    before = take()
    listed = mocker.spy(WorkerState, "_survey"), mocker.spy(in_place, "_capture_module")
    module.model[0].inner.weight.data.add_(1)
    after = take()
    assert [each.call_count for each in listed] == [0, 0]
    assert before != after == take(is_whole=True)


def test_a_tensor_that_is_given_other_memory_during_a_snapshot_is_not_read(rank):
    module, program, take = rank
    settle(program)
    take()
    with pytest.raises(Refusal, match="saving one object writes to a tensor"):
        take(meanwhile=lambda: setattr(module.table["t"], "data", torch.ones(1)))


def test_what_the_script_drops_is_freed_at_once(start):
    module, program = start()
    module.late["state"] = {"moments": [torch.ones(2)], "box": module.Box(torch.ones(2))}
    module.grow(0)
    module.history.insert(3, torch.ones(2))
    module.history.insert(4, {"step": 0})
    settle(program)
    state = module.late["state"]
    watched = [weakref.ref(each) for each in (state["moments"][0], state["box"], module.history[3])]
    module.history[4]["image"] = image = torch.ones(2)
    watched.append(weakref.ref(image))
    gc.disable()
    try:
        del state, image, module.late["state"], module.history[3:5]
        assert [each() for each in watched] == [None] * 4
    finally:
        gc.enable()


def test_tensors_that_are_taken_over_can_still_be_swapped(start):
    module, program = start()
    module.late["pair"] = [torch.ones(2), torch.zeros(3)]
    settle(program)
    torch.utils.swap_tensors(*module.late["pair"])
    assert_is_as_a_whole_walk(program, snapshot(program)())


def test_a_string_in_several_parts_stays_one_object(start):
    module, program = start()
    module.grow(0)
    module.late["phase"] = module.history[-1]["phase"] = module.history[1]["phase"] = "".join(["a", "b"])
    settle(program)
    module.history.append({"phase": module.late["phase"]})
    second, other = start()
    other.restore(snapshot(program)())
    first, restored = ([each.late, each.history[1:]] for each in (module, second))
    assert pickle.dumps(restored) == pickle.dumps(first)


def test_an_array_in_an_unchanged_object_can_still_be_resized(start):
    module, program = start()
    module.late["box"] = box = module.Box(module.np.ones(2))
    assert settle(program)
    box.value.resize(50, refcheck=False)
    assert_is_as_a_whole_walk(program, snapshot(program)())


def test_an_inference_tensor_in_the_place_of_another_is_a_change(start):
    module, program = start()
    module.late["cache"] = cache = torch.ones(2)
    assert settle(program)
    with torch.inference_mode():  # As if it had been freed, and a new one had got both of its addresses.
        torch.utils.swap_tensors(cache, torch.empty(0).set_(cache.untyped_storage()))
    assert cache.is_inference()
    assert_is_as_a_whole_walk(program, snapshot(program)())


@pytest.mark.parametrize("inner", [1 << 50, tuple(range(600))])
def test_a_tuple_that_leads_to_a_node_does_not_cost_a_whole_walk(start, inner):
    module, program = start()
    module.late["seed"] = (inner, 1)
    assert settle(program)
    module.late["seed"] = (inner, 2)
    assert_is_as_a_whole_walk(program, snapshot(program)())


def test_the_keys_of_a_long_dict_stay_one_object_with_the_scripts_words(start):
    module, program = start()
    module.late["metrics"] = {"loss": 0.5, **dict.fromkeys(range(600), 0.25)}
    second, other = start()
    other.restore(snapshot(program)())
    assert pickle.dumps([second.late, "loss"]) == pickle.dumps([module.late, "loss"])


def test_a_string_is_not_taken_for_a_passing_one_that_had_its_address(start):
    """To pickle a Decimal makes a string. Once loaded, that is one object with any other "1"."""
    module, program = start()
    module.late["old"] = ["1", *(decimal.Decimal(1) for _ in range(600))]
    snapshot(program)
    module.late["new"] = [f"n{number}" for number in range(20_000)]
    second, other = start()
    other.restore(snapshot(program)())
    assert second.late == module.late


def test_a_script_that_goes_through_all_tensors_finds_none_that_spans_the_memory(start):
    module, program = start()
    module.grow(0)
    settle(program)
    found = (each for each in gc.get_objects() if type(each) is torch.Tensor and each.is_cpu)
    assert max(each.numel() for each in found) < 1 << 50
