"""FSDP2 with weights that carry a precomputed scale, beside a layer with delayed scaling."""

import os

import torch
import torch.distributed as dist
from float8_doubles import DelayedScaling, ScaledWeight
from harness import RANK, end_step, finish, strike
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torchpass_hpc as tp

os.environ["NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"] = "1"
dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), DelayedScaling(8, 2))
model[0].weight = nn.Parameter(ScaledWeight(model[0].weight.detach()))
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
for each in (model[0], model):
    fully_shard(each, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
tp.register(model=model, optimizer=optimizer)
torch.manual_seed(RANK)

for step in tp.steps(range(10)):
    with tp.step():
        loss = model(3 * torch.randn(4, 8)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scale = model[0].weight._local_tensor.inner.abs().max() + step
        dist.all_reduce(scale, dist.ReduceOp.MAX)
        model[0].weight._local_tensor.scale = scale
        strike(step, "end")
    end_step(step, loss)
finish()
dist.destroy_process_group()
