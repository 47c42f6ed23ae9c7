"""One long step loop, which goes slowly for as long as the test has a file named `slow`."""

import time

import torch
import torch.distributed as dist
from harness import FEATURES, OUT, RANK, end_step, finish, guard, strike
from torch import nn

import torchpass_hpc as tp

STEPS, WIDTH = 200, 64

guard.unguarded(OUT / "slow")
dist.init_process_group("gloo")
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
if "fsdp2" in FEATURES:
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(net, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
else:
    model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
torch.manual_seed(RANK)
tp.register(model=model, optimizer=optimizer)
for step in tp.steps(range(STEPS)):
    with tp.step():
        loss = (model(torch.randn(4, WIDTH)) - 1).square().mean()
        strike(step, "forward")
        loss.backward()
        optimizer.step()
        strike(step, "optimizer")
        optimizer.zero_grad()
        with open(OUT / f"log{RANK}.txt", "a") as log:
            print(step, loss.item(), file=log)
    end_step(step, loss.detach())
    if (OUT / "slow").exists():
        time.sleep(0.25)
if "fsdp2" in FEATURES:
    net = nn.ParameterList(each.to_local().detach() for each in net.parameters())
finish(net)
dist.destroy_process_group()
