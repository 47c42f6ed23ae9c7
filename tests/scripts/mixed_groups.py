"""Trains over `cpu:gloo,cuda:nccl` groups with a device, made in each way that torch has."""

import os
from unittest import mock

import nccl_double
import torch
import torch.distributed as dist
from harness import FEATURES, OUT, RANK, end_step, finish, strike

import torchpass_hpc as tp

with nccl_double.with_accelerator():
    dist.init_process_group("cpu:gloo,cuda:nccl", device_id=nccl_double.GPU)
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "3"  # As a framework may.
    split = dist.split_group(split_ranks=[[1, 2]])
    urgent = nccl_double.Double.Options()
    urgent.is_high_priority_stream = True
    pair = dist.new_group([0, 1], pg_options=urgent)

if "deep_ep" in FEATURES:
    import deep_ep

    deep_ep.Buffer()
if "benchmark" in FEATURES:
    torch.backends.cudnn.benchmark = True
torch.manual_seed(RANK)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
tp.register(model=model, optimizer=optimizer)

for step in tp.steps(range(12)):
    with tp.step():
        strike(step, "forward")
        if "late_group" in FEATURES and step in (1, 5):
            with nccl_double.with_accelerator():
                dist.new_group([0, 1, 2])
        if (timeout := OUT / f"timeout{RANK}.{step}").exists():
            timeout.unlink()
            nccl = dist.group.WORLD._get_backend(nccl_double.GPU)
            nccl.error = nccl_double.ErrorType.TIMEOUT
            loss = nccl_double.read_behind_stuck_collective()
            print("the loss is", loss)
        else:
            loss = model(torch.randn(4)).square().sum()
            with mock.patch.multiple(
                torch.cuda, is_initialized=lambda: "benchmark" in FEATURES, is_current_stream_capturing=bool
            ):
                loss.backward()
            for group, members in ((None, (0, 1, 2)), (pair, (0, 1)), (split, (1, 2))):
                if RANK in members:
                    dist.all_reduce(model.weight.grad, group=group)
            optimizer.step()
            optimizer.zero_grad()
    if (stuck := OUT / f"stuck{RANK}.{step}").exists():
        stuck.unlink()
        print("the loss is", nccl_double.read_behind_stuck_collective())
    end_step(step, loss.detach())
finish(model)
