"""Has 72 MiB of state in each rank, and takes TEST_PEAK MiB more in each step from TEST_PEAK_FROM on."""

import os
import time

import torch
import torch.distributed as dist
from harness import FEATURES, OUT, RANK, end_step, finish, strike
from torch import nn

import torchpass_hpc as tp

STEPS, WIDTH, LAYERS = 8, 1024, 6
PEAK, PEAK_FROM = int(os.environ.get("TEST_PEAK", "0")), int(os.environ.get("TEST_PEAK_FROM", "0"))

dist.init_process_group("gloo")
torch.manual_seed(RANK)
net = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
optimizer = torch.optim.AdamW(net.parameters(), 1e-3)
tp.register(model=net, optimizer=optimizer)


def swell():
    """Like activations, which are gone by the boundary. With `gradually`, slowly enough for any machine."""
    pieces = []
    for _ in range(PEAK // 40):
        pieces.append(torch.ones(10 << 20))
        time.sleep(0.5 if "gradually" in FEATURES and not (OUT / "go1").exists() else 0)


for step in tp.steps(range(STEPS)):
    with tp.step():
        loss = (net(torch.randn(4, WIDTH)) - 1).square().mean()
        if step >= PEAK_FROM:
            swell()
        strike(step, "forward")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss = loss.detach()
        dist.all_reduce(loss)
    end_step(step, loss)
finish(net)
dist.destroy_process_group()
