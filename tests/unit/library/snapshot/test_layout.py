"""A writer that reuses its arrangement must store what a new writer would."""

import os
from contextlib import closing

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.tensor import DTensor, Replicate, Shard

from torchpass_hpc.refusal import Refusal
from torchpass_hpc.snapshot import writer as writing
from torchpass_hpc.snapshot.layout import LiveTensors, SlicePlan
from torchpass_hpc.snapshot.reader import SnapshotReader
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.values.replicas import replicas

CHANGES = {
    "values": lambda held, _: held[0].detach().neg_() if held[0].is_contiguous() else None,
    "address": lambda held, _: held.__setitem__(0, held[0].detach().clone()),
    "order": lambda held, _: held.append(held.pop(0)),
    "tie": lambda held, _: held.__setitem__(0, held[1].detach()),
    "strides": lambda held, _: held.__setitem__(0, held[0].detach().t()),
    "gaps": lambda held, _: held.__setitem__(0, torch.rand(4, 8)[:, ::2]),
    "shape": lambda held, _: held.__setitem__(0, held[0].detach().reshape(2, -1)),
    "dtype": lambda held, _: held.__setitem__(0, torch.rand(4, 4).view(torch.int32)),
    "tracked": lambda held, _: held.__setitem__(0, torch.rand(4, 4, requires_grad=True)),
    "complex": lambda held, _: held.__setitem__(0, torch.rand(4, 4, dtype=torch.complex64)),
    "conjugate": lambda held, _: held.__setitem__(0, held[0].detach().conj()),
    "count": lambda held, _: held.append(torch.rand(4, 4)),
    "veto": lambda _, slice_plan: slice_plan.vetoed.add(f"parameters-cpu-{replicas((0, 1)).name}"),
    "alone": lambda _, slice_plan: setattr(slice_plan, "is_alone", not slice_plan.is_alone),
}


def write(writer, tree, parameters=(), replicated=()):
    writer.restart()
    under_ddp = {id(each): replicas((0, 1)) for each in replicated}
    writer.live_tensors = LiveTensors(
        {f"{number}": each for number, each in enumerate(parameters)}, {}, under_ddp
    )
    writer.add("tree", tree)
    return {"head": writer.local, **writer.finish()}


def read(blocks):
    with closing(SnapshotReader([os.dup(buffer.descriptor) for buffer in blocks.values()])) as reader:
        return reader.load("tree")


def table_of(writer):
    return SnapshotReader([writer.local.descriptor]).table(writer._sections["tree"].table)


@settings(deadline=None)
@given(st.lists(st.tuples(st.sampled_from(list(CHANGES)), st.integers(0, 2), st.integers(0, 2)), max_size=8))
def test_whatever_changes_a_used_writer_agrees_with_a_new_one(changes):
    held, slice_plan = [torch.rand(4, 4) for _ in range(3)], SlicePlan(0, range(2))
    with closing(SnapshotWriter(slice_plan)) as used:
        for change, parameters, replicated in changes:
            write(used, held, held[:parameters], held[:replicated])
            CHANGES[change](held, slice_plan)
            blocks = write(used, held, held[:parameters], held[:replicated])
            with closing(SnapshotWriter(slice_plan)) as new:
                assert list(write(new, held, held[:parameters], held[:replicated])) == list(blocks)
                assert table_of(used) == table_of(new)
            if len(blocks) > len(used.replica_slices):
                torch.testing.assert_close(read(blocks), held, rtol=0, atol=0, equal_nan=True)


def test_new_values_at_new_addresses_need_no_new_arrangement(mocker):
    arranged, weight = mocker.spy(writing, "TensorLayout"), torch.nn.Parameter(torch.rand(3))
    with closing(SnapshotWriter()) as writer:
        for passing in [torch.rand(5) for _ in range(3)]:
            tree = [weight.detach().add_(1), passing]
            torch.testing.assert_close(read(write(writer, tree, [weight], [weight])), tree, rtol=0, atol=0)
    assert arranged.call_count == 1


def test_parameters_that_swap_their_memory_are_restored_each_into_its_own():
    memory = [torch.zeros(2), torch.ones(2)]
    first, second = map(torch.nn.Parameter, memory)
    with closing(SnapshotWriter()) as writer:
        write(writer, memory, [first, second])
        first.data, second.data = second.data, first.data
        write(writer, memory, [first, second])
        assert [reference[-1] for reference in table_of(writer)] == ["1", "0"]


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_a_spec_that_is_changed_in_place_is_packed_again(mesh):
    tensor = DTensor.from_local(torch.ones(2), mesh, [Shard(0)])
    with closing(SnapshotWriter()) as writer:
        assert read(write(writer, tensor)).placements == (Shard(0),)
        tensor._spec.placements, tensor._spec.shard_order = (Replicate(),), ()
        assert read(write(writer, tensor)).placements == (Replicate(),)


class Scribbler:
    def __init__(self, scratch, value):
        self.scratch, self.value = scratch, value

    def __getstate__(self):
        return {"value": self.scratch.fill_(self.value)}


def test_a_tensor_that_is_overwritten_before_its_copy_is_refused():
    scratch = torch.zeros(2)
    with closing(SnapshotWriter()) as writer:
        with pytest.raises(Refusal, match="return a clone"):
            write(writer, [Scribbler(scratch, 1), Scribbler(scratch[:], 2)])
        with torch.inference_mode():
            uncounted = torch.ones(2)
        first, second = read(write(writer, [Scribbler(scratch, 3), uncounted]))
    assert (first.value.tolist(), second.tolist()) == ([3, 3], [1, 1])
