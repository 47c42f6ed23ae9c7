"""A small live swap of DDP and FSDP2 over gloo, which shows whether this torch allows one. It may crash.

Three processes take part: rank 0, which survives; rank 1, which falls silent; and rank 1's replacement.
"""

import ctypes
import functools
import gc
import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from torchpass_hpc.comms import gloo, interruptible
from torchpass_hpc.comms.groups import Groups
from torchpass_hpc.comms.links import Generation
from torchpass_hpc.comms.replay import Recorder, Replayer
from torchpass_hpc.parallel.ddp import DdpWrappers
from torchpass_hpc.parallel.fsdp2 import ShardedModules
from torchpass_hpc.values import dtensor
from torchpass_hpc.wire.messages import Address

_RECORD_LIMIT = 2**20
_M_PERTURB = -6
_STEPS_BEFORE, _STEPS_AFTER = (0, 1), (2, 3)
_FINAL_WEIGHT = [[-6.0, -12.0]]
"""Of the replica, and of each shard: the mean of the two ranks' inputs, summed over the steps, negated."""


class _Rank:
    """One process's small training script, under the parts of the library that depend most on torch."""

    def __init__(self, rank: int, store: Address) -> None:
        with suppress(AttributeError):  # Freed memory is overwritten, so that a stale pointer shows at once.
            ctypes.CDLL(None).mallopt(_M_PERTURB, 0xA5)
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR=store.host, MASTER_PORT=str(store.port))
        os.environ.update(
            GLOO_SOCKET_IFNAME="lo", TORCHELASTIC_USE_AGENT_STORE="True", CUDA_VISIBLE_DEVICES=""
        )
        torch.set_num_threads(1)
        self._rank = rank
        self.generation = Generation(1, store)
        self.groups = Groups(_fail, before_nccl=lambda _: None)
        self._ddp, self._fsdp = DdpWrappers(_fail), ShardedModules(_fail)

    def set_up(self) -> None:
        dist.init_process_group("gloo")
        self.pair = dist.new_group([0, 1])
        replica, sharded = torch.nn.Linear(2, 1, bias=False), torch.nn.Linear(2, 2, bias=False)
        torch.nn.init.constant_(replica.weight, self._rank)  # DDP gives both ranks rank 0's.
        torch.nn.init.zeros_(sharded.weight)
        fully_shard(sharded, mesh=DeviceMesh.from_group(self.pair, "cpu"))
        self.models = DistributedDataParallel(replica), sharded
        self._weights: tuple[Any, ...] = replica.weight, sharded.weight
        self.groups.end_setup()
        interruptible.install()

    def compute_gradient(self, model: torch.nn.Module, step: int) -> None:
        model(torch.tensor([self._rank + 1.0, 2.0 * step])).sum().backward()

    def train(self, steps: tuple[int, ...]) -> None:
        for step in steps:
            for model, weight in zip(self.models, self._weights, strict=True):
                weight.grad = None
                self.compute_gradient(model, step)
                _local(weight).sub_(_local(weight.grad))
            self._ddp.settle()

    def capture(self) -> bytes:
        values = [_local(weight).tolist() for weight in self._weights]
        return pickle.dumps(
            (values, self._ddp.capture(), self._fsdp.capture(), self._fsdp.capture_settings())
        )

    def swap_and_finish(self, state: bytes) -> None:
        values, wrappers, switches, settings = pickle.loads(state)
        self._fsdp.reset()
        for weight, saved in zip(self._weights, values, strict=True):
            _local(weight).copy_(torch.tensor(saved))
        self._ddp.restore(wrappers)
        self._fsdp.restore(switches)
        self._fsdp.restore_settings(settings)
        self.generation.connect(self.groups.setup_specs, self._rank)
        self.groups.switch(self.generation, self.groups.late()).clear()
        gc.collect()
        self.train(_STEPS_AFTER)
        if any(_local(weight).tolist() != _FINAL_WEIGHT for weight in self._weights):
            _fail("the weights were wrong after the swap")
        self.generation.store.set(f"finished/{self._rank}", "")
        self.wait_for_the_end()

    def wait_for_the_end(self) -> None:
        self.generation.store.wait(["finished/0", "finished/1"])


def _survive(store: Address, _: Connection, __: Connection) -> None:
    rank = _Rank(0, store)
    rank.set_up()
    rank.train(_STEPS_BEFORE)
    state = rank.capture()
    rank.generation.store.wait(["silent"])
    unanswered = dist.all_reduce(torch.ones(1), group=rank.pair, async_op=True)
    assert unanswered
    gloo.shut_down_sockets()
    interruptible.give_up()
    _expect_error(unanswered.wait)
    for model in rank.models:
        _expect_error(functools.partial(rank.compute_gradient, model, _STEPS_AFTER[0]))
    gloo.wait_until_idle()
    interruptible.resume()
    rank.swap_and_finish(state)


def _fall_silent(store: Address, _: Connection, outbox: Connection) -> None:
    rank, recorder = _Rank(1, store), Recorder(_RECORD_LIMIT)
    rank.set_up()
    record = recorder.finish()
    rank.train(_STEPS_BEFORE)
    outbox.send_bytes(pickle.dumps((record, rank.groups.setup_specs, rank.capture())))
    rank.generation.store.set("silent", "")
    rank.wait_for_the_end()


def _replace(store: Address, inbox: Connection, _: Connection) -> None:
    rank = _Rank(1, store)
    record, specs, state = pickle.loads(inbox.recv_bytes())
    rank.groups.detach(1, specs, _fail)
    replayer = Replayer(record, "the set-up", _fail)
    rank.set_up()
    replayer.finish()
    rank.swap_and_finish(state)


ROLES = (_survive, _fall_silent, _replace)
"""Each needs a process of its own, a store on loopback, and the two ends of one pipe that they share."""


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return dtensor.local(tensor.detach())


def _expect_error(collective: Callable[[], object]) -> None:
    try:
        collective()
    except RuntimeError:
        return
    _fail("a collective that had no peer raised no error")


def _fail(reason: str) -> NoReturn:
    raise AssertionError(reason)
