"""Registered parts come back exactly, and in place."""

import os
import random
from collections import OrderedDict, deque
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from torchpass_hpc.parallel.modules import ModuleIndex
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.snapshot.reader import SnapshotReader
from torchpass_hpc.snapshot.staging import SharedBuffer
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.state.registry import StateRegistry
from torchpass_hpc.values import digest
from torchpass_hpc.wire import shared_memory


def reopened(fill):
    with closing(SnapshotWriter()) as writer:
        fill(writer)
        writer.finish()
        return SnapshotReader([os.dup(writer.local.descriptor)])


def carry(source, target):
    old, new = StateRegistry(), StateRegistry()
    old.add(source)
    new.add(target)
    with closing(reopened(lambda writer: old.write(old.capture(), writer))) as reader:
        new.check(new.restore_all(reader))


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(-0.0),
        torch.tensor([float("nan"), float("inf")], dtype=torch.bfloat16),
        torch.empty(0, 3),
        torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        torch.rand(4, 6).t(),
        torch.tensor([True, False]),
        torch.rand(3, dtype=torch.complex64).conj(),
    ],
)
def test_a_tensor_keeps_its_bits_dtype_and_strides(tensor):
    with closing(reopened(lambda writer: writer.add("x", [tensor, tensor]))) as reader:
        first, second = reader.load("x")
    assert first is second
    assert (digest.checksum(first), first.stride()) == (digest.checksum(tensor), tensor.stride())


def test_views_sparse_tensors_parameters_and_arrays_come_back_equal():
    tree = OrderedDict(
        view=torch.arange(1000.0)[::100],
        sparse=torch.eye(3).to_sparse(),
        parameter=nn.Parameter(torch.ones(2)),
        array=np.arange(6).reshape(2, 3).T,
    )
    with closing(reopened(lambda writer: writer.add("x", tree))) as reader:
        loaded = reader.load("x")
    assert digest.digest(loaded) == digest.digest(tree)
    assert isinstance(loaded["parameter"], nn.Parameter) and loaded["sparse"].is_sparse


def test_a_load_function_that_forgets_a_tensor_is_refused_by_name():
    def functions(value):
        tree = {"kept": torch.tensor(value), "forgotten": torch.tensor(value)}
        return {"save": lambda: tree, "load": lambda given: tree.update(kept=given["kept"])}

    with pytest.raises(Refusal, match="does not bring back forgotten"):
        carry(functions(1), functions(0))


def test_tensors_and_arrays_do_not_go_through_pickle():
    with closing(SnapshotWriter()) as writer:
        writer.add("x", {"tensor": torch.rand(100_000), "array": np.random.rand(100_000)})
        writer.flush()
        assert writer._sections["x"].skeleton[1] < 1000 < 1_200_000 < writer.size


def test_what_set_up_put_in_a_container_is_restored_in_place_and_the_rest_is_replaced():
    def make(value):
        return {"weight": torch.full((2,), value), "nested": [torch.Generator(), random.Random()], "gone": 1}

    old, new, dataset = make(1.0), make(0.0), torch.zeros(4)
    weight, (generator, stream) = new["weight"], new["nested"]
    parts, target = StateRegistry(), StateRegistry()
    parts.add({"state": old})
    target.add({"state": new})
    del old["gone"]
    old["batch"], new["batch"] = torch.ones(2), dataset[:2]
    old["nested"][0].manual_seed(5)
    with closing(reopened(lambda writer: parts.write(parts.capture(), writer))) as reader:
        target.restore_all(reader)

    assert list(new) == ["weight", "nested", "batch"]
    assert new["weight"] is weight and weight.tolist() == [1, 1]
    assert new["batch"].tolist() == [1, 1] and not dataset.any()
    assert generator.initial_seed() == 5 and stream.random() == old["nested"][1].random()


def test_meters_arrays_queues_and_parameter_groups_stay_the_objects_that_the_script_holds():
    def make(value):
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], value)
        plain = {
            "meter": SimpleNamespace(total=value),
            "array": np.full(2, value),
            "queue": deque([value], 2),
        }
        return {"optimizer": optimizer, "plain": plain, "seen": {value}}

    new = make(1.0)
    group, held = new["optimizer"].param_groups[0], dict(new["plain"])
    carry(make(2.0), new)
    assert new["optimizer"].param_groups[0] is group and group["lr"] == 2
    assert all(new["plain"][name] is held[name] for name in held)
    assert (held["meter"].total, list(held["array"]), list(held["queue"]), new["seen"]) == (
        2,
        [2, 2],
        [2],
        {2},
    )


def test_float32_moments_of_bfloat16_weights_are_not_rounded():
    def make():
        parameter = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
        return parameter, torch.optim.SGD([parameter], 0.1)

    (old_parameter, old), (new_parameter, new) = make(), make()
    old.state[old_parameter]["moment"] = moment = torch.rand(3)
    carry({"optimizer": old}, {"optimizer": new})
    assert torch.equal(new.state[new_parameter]["moment"], moment)


@pytest.mark.parametrize(
    ("source", "target", "phrase"),
    [
        ({"count": 3}, {"count": 0}, "part 'count' cannot be saved: a int cannot be restored in place"),
        ({"save": dict}, {"save": dict}, "save= and load= go together"),
        ({"a": [1]}, {"b": [1]}, "is registered in only one of the two processes"),
        ({"model": nn.Linear(2, 2)}, {"model": nn.Linear(2, 3)}, "part 'model' cannot be loaded"),
        ({"model": nn.Linear(2, 2)}, {"model": nn.Linear(2, 2).half()}, "does not bring back weight"),
    ],
)
def test_what_cannot_be_carried_is_refused_by_name(source, target, phrase):
    with pytest.raises(Refusal, match=phrase):
        carry(source, target)


def test_a_digest_sees_into_objects_and_names_what_differs():
    class Batch:
        def __init__(self, label):
            self.image, self.label, self.itself = torch.zeros(2), label, self

    assert digest.first_difference(digest.digest(Batch("a")), digest.digest(Batch("a"))) is None
    assert digest.first_difference(digest.digest(Batch("a")), digest.digest(Batch("b"))) == "state.label"


def test_a_writer_that_is_used_again_maps_its_memory_and_keeps_up_as_the_state_grows(mocker):
    unmapped = mocker.spy(shared_memory, "write")
    with closing(SnapshotWriter()) as writer:
        for size, is_mapped in ((1000, False), (1000, True), (9000, False), (9000, True)):
            writer.restart()
            unmapped.reset_mock()
            writer.add("state", tensor := torch.rand(size))
            writer.finish()
            assert unmapped.called != is_mapped
            assert SnapshotReader([writer.local.descriptor]).load("state").equal(tensor)


def test_a_block_is_written_inside_its_touched_pages_and_across_their_end():
    with closing(SharedBuffer()) as buffer:
        buffer.touch(6)
        buffer.write(memoryview(b"abcd"), 0)
        buffer.write(memoryview(b"efgh"), 4)
        buffer.touch(8)
        buffer.write(memoryview(b"H"), 7)
        assert os.pread(buffer.descriptor, 9, 0) == b"abcdefgH"


def test_a_census_agrees_with_torch_on_ties_gaps_and_names():
    net = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2), nn.ModuleDict({"a": nn.Linear(2, 2)}))
    net[2]["a"].weight, net[2]["again"] = net[0].weight, net[1]
    index = ModuleIndex({"net": net, "alias": net})
    for found, expected in (
        (index.modules, net.named_modules(prefix="net")),
        (index.parameters, net.named_parameters("net")),
        (index.buffers, net.named_buffers("net")),
    ):
        assert [(name, id(each)) for name, each in found.items()] == [
            (name, id(each)) for name, each in expected
        ]
