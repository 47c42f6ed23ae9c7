"""Trains over groups with no `device_id`, on a double of the NCCL backend that came in torch 2.15."""

import os

import nccl_double
import torch
import torch.distributed as dist
from harness import RANK, end_step, finish, strike
from torch.distributed import distributed_c10d as c10d

import torchpass_hpc as tp


class NewDouble(nccl_double.Double):
    """Like the real one, it connects as it is made, unless it is to wait for `reconfigure`."""

    _group_start = _group_end = None

    def __init__(self, store, rank, size, options, device):
        super().__init__(store, rank, size, options)
        connects, is_urgent = (
            not getattr(options, "enable_reconfigure", False),
            options.is_high_priority_stream,
        )
        nccl_double.record(
            "make", ranks=self.ranks, device=str(device), connects=connects, is_urgent=is_urgent
        )
        if connects:
            super().eager_connect_single_device(device)

    def eager_connect_single_device(self, device):
        pass

    def split(self, store, ranks, options):
        return NewDouble(store, ranks.index(RANK), len(ranks), options, nccl_double.GPU)


os.environ["TORCH_DIST_USE_NCCL2"] = "1"
c10d.ProcessGroupNCCL2 = NewDouble
count, torch.cuda.device_count = torch.cuda.device_count, lambda: 1
with nccl_double.with_accelerator():
    dist.init_process_group("cpu:gloo,cuda:nccl")
    urgent = NewDouble.Options()
    urgent.is_high_priority_stream = True
    pair = dist.new_group([0, 1], pg_options=urgent)
torch.cuda.device_count = count
assert dist.group.WORLD.bound_device_id == nccl_double.GPU and not hasattr(urgent, "enable_reconfigure")

torch.manual_seed(RANK)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
tp.register(model=model, optimizer=optimizer)

for step in tp.steps(range(9)):
    with tp.step():
        strike(step, "forward")
        loss = model(torch.randn(4)).square().sum()
        loss.backward()
        dist.all_reduce(model.weight.grad)
        if RANK < 2:
            dist.all_reduce(model.bias.grad, group=pair)
        optimizer.step()
        optimizer.zero_grad()
    end_step(step, loss.detach())
finish(model)
