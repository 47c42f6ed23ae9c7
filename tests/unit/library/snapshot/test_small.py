"""A small snapshot only reads the weights, and a donor gives them only while they have the same bits."""

import ctypes
import os
import weakref

import pytest
import torch

from torchpass_hpc.refusal import Refusal
from torchpass_hpc.snapshot import small
from torchpass_hpc.snapshot.layout import LiveTensors, SlicePlan
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.values.replicas import replicas
from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker.small_snapshots import SmallSnapshots


@pytest.fixture
def net():
    net = torch.nn.Linear(64, 64)
    net(torch.randn(2, 64)).sum().backward()
    return net


def write(writer, net):
    parameters = dict(net.named_parameters())
    writer.live_tensors = LiveTensors(
        parameters, {}, {id(each): replicas((0, 1)) for each in net.parameters()}
    )
    writer.add("state", [net.state_dict(), [each.grad for each in net.parameters()]])
    return writer.finish()


def small_snapshot(net):
    write(writer := small.SmallWriter(SlicePlan()), net)
    return writer.live_slices()


def donate(live):
    return small.donate(live, live, SnapshotWriter(), lambda: None)


def contents(buffers):
    return {key: os.pread(each.descriptor, each.size, 0) for key, each in buffers.items()}


def test_a_donation_has_the_slices_of_a_full_snapshot_although_the_gradients_are_dropped(net):
    full, live = contents(write(SnapshotWriter(), net)), small_snapshot(net)
    net.zero_grad()
    assert len(full) == 2 and contents(donate(live)) == full


def through_pointer(address):
    ctypes.c_uint8.from_address(address + 1000).value ^= 1


CHANGES = {
    "an earlier pointer": lambda net, addresses: through_pointer(addresses[0]),
    "an earlier pointer to a gradient": lambda net, addresses: through_pointer(addresses[1]),
    "freed memory": lambda net, _: net.weight.untyped_storage().resize_(0),
    "other memory": lambda net, _: setattr(net.weight, "data", net.weight.data * 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_nothing_is_donated_after_a_change(net, change):
    addresses = net.weight.data_ptr(), net.weight.grad.data_ptr()
    live = small_snapshot(net)
    CHANGES[change](net, addresses)
    with pytest.raises(Refusal, match="no longer"):
        donate(live)


def test_a_rank_that_has_changed_its_weights_asks_for_other_slices(net):
    address, before = net.weight.data_ptr(), small_snapshot(net)
    through_pointer(address)
    assert small_snapshot(net).keys() != before.keys()


def test_the_weights_are_neither_flagged_nor_kept_alive(net):
    """Copy-on-write would make native operators and the capture of a CUDA graph raise."""
    live = small_snapshot(net)
    assert not any(map(torch._C._is_cow_tensor, (net.weight, net.weight.grad)))
    storage = weakref.ref(net.weight.untyped_storage())
    del net.weight
    assert live and storage() is None


@pytest.mark.parametrize(("most_seconds", "is_due"), [(1e-3, True), (1e-7, False)])
def test_there_is_no_probe_if_the_weights_are_too_large_to_read_in_time(net, mocker, most_seconds, is_due):
    connection = mocker.Mock()
    snapshots = SmallSnapshots(connection, mocker.Mock(), mocker.Mock(is_handing_over=False))
    write(writer := SnapshotWriter(), net)
    snapshots.note_full(writer, is_manual_loop=False)
    snapshots.obey(m.PlanSnapshot((0, 0), None, 10, 1.0, 0.1, True, most_seconds))
    assert snapshots.is_due() == is_due
    assert connection.send.called != is_due
