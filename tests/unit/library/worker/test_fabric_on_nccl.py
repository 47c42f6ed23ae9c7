"""A transfer's NCCL communicator never outlives it. Tensors stay on the CPU, and NCCL is a mock."""

import os
import queue

import pytest
import torch
import torch.distributed as dist

from torchpass_hpc.comms import nccl
from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire import shared_memory
from torchpass_hpc.worker.fabric import FabricTransfers


class Sender:
    """Its peer never receives."""

    def __init__(self, mocker):
        self.replies, self.sends = queue.Queue(), queue.Queue()
        self.create, self.abort = (
            mocker.patch.object(nccl, name, autospec=True) for name in ("create", "abort")
        )
        self.work = mocker.Mock(is_completed=lambda: False)
        self.create.return_value.send = lambda *_: self.sends.put(1) or self.work
        self.transfers = FabricTransfers(mocker.Mock(send=self.replies.put), lambda: [object()])
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True)

    def begin(self, patience, is_peer_ready=True):
        if is_peer_ready:
            self._store.set("piece/ready/False", "")
        order = m.Transfer(3, "piece", m.Address("127.0.0.1", self._store.port), patience, False, True, 100)
        self.transfers.obey(order, [shared_memory.create()])

    def failure(self):
        return self.replies.get(timeout=60).failure


@pytest.fixture
def sender(mocker):
    empty = torch.empty
    mocker.patch("torch.empty", lambda size, dtype, device: empty(size, dtype=dtype))
    mocker.patch("torch.cuda.set_device")
    mocker.patch("torchpass_hpc.comms.devices.in_use", lambda: [0, 2])
    mocker.patch("torch.cuda.memory_reserved", {0: 2 << 20, 2: 70 << 30}.get)
    mocker.patch("torch.cuda.mem_get_info", return_value=(10 << 30, 80 << 30))
    mocker.patch("torch.cuda.empty_cache")
    mocker.patch.dict(os.environ, nccl.LENIENT_WATCHDOG)
    return Sender(mocker)


def test_a_silent_peer_ends_in_an_abort_and_no_stream_waits_for_it(sender):
    sender.begin(patience=2.0)
    assert "silent for 2 s" in sender.failure()
    sender.abort.assert_called_once_with([sender.create.return_value])
    assert sender.create.call_args.args[-1] == torch.device("cuda", 2) and not sender.work.wait.called


@pytest.mark.parametrize("order", [m.Cancel(3), m.Abort(4), m.Restore(3, (0, 0))])
def test_the_end_of_its_attempt_aborts_it(sender, order):
    sender.begin(patience=600.0)
    sender.sends.get(timeout=60)
    sender.transfers.obey(order, [])
    assert "called off" in sender.failure() and sender.abort.called


def test_an_order_that_comes_after_its_attempt_connects_nothing_beside_the_training(sender):
    sender.transfers.obey(m.Cancel(3), [])
    sender.begin(patience=600.0)
    assert "called off" in sender.failure() and not sender.create.called


def test_nccl_is_not_left_waiting_for_a_peer_that_never_comes(sender):
    sender.begin(patience=1.0, is_peer_ready=False)
    assert "silent for 1 s" in sender.failure() and not sender.create.called
    assert not torch.cuda.empty_cache.called


@pytest.mark.parametrize(("cached", "failure"), [(0, "only 100 MiB free"), (20 << 30, "silent")])
def test_a_full_gpu_gives_up_its_cache_or_connects_nothing(sender, cached, failure):
    torch.cuda.mem_get_info.side_effect = lambda _: ((100 << 20) + cached * torch.cuda.empty_cache.called, 0)
    sender.begin(patience=1.0)
    assert failure in sender.failure() and sender.create.called == bool(cached)


def test_nothing_is_sent_where_a_peers_death_would_end_the_process(sender):
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "3"
    sender.begin(patience=600.0)
    assert "watchdog" in sender.failure() and not sender.create.called
