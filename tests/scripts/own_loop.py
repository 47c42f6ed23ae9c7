"""Loops over step numbers: `tp.steps(range(...))`, and the shortest form, in a loop of the script's own."""

import os
import random

import torch
import torch.distributed as dist
from harness import FEATURES, OUT, RANK, end_step, finish, guard, note, strike
from torch import nn

import torchpass_hpc as tp

STEPS = int(os.environ.get("TEST_STEPS", 16))
WIDTH = int(os.environ.get("TEST_WIDTH", 16))

dist.init_process_group("gloo")
torch.manual_seed(RANK)
net = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.2), nn.Linear(WIDTH, 1))
model = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.001)
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
position = {"next": 0}


def save():
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "next": position["next"]}


def load(tree):
    model.load_state_dict(tree["model"])
    optimizer.load_state_dict(tree["optimizer"])
    position["next"] = tree["next"]


progress = OUT / "progress"
if "only_appends" in FEATURES:  # Or a node that is lost with the guard's notes stops the job.
    guard.unguarded(progress)
if "range" in FEATURES:
    tp.register(model=model, optimizer=optimizer)
    # As a script does that has found its own checkpoint.
    numbers = tp.steps(
        range(int(progress.read_text()) if progress.exists() and tp.is_replacement() else 0, STEPS)
    )
else:
    if "finds_checkpoint" in FEATURES and tp.is_replacement():  # The guard would hide the file.
        dist.barrier()
    tp.register(save=save, load=load)
    numbers = range(0 if "starts_over" in FEATURES else position["next"], STEPS)
if "draws_after_register" in FEATURES:
    torch.rand(1)
if "unseeded" in FEATURES:
    note("unseeded", step=-1, draw=random.Random().random())

try:
    with open(OUT / f"buffered{RANK}.txt", "a") as buffered:
        for step in numbers:
            x = torch.randn(4, WIDTH)
            with tp.step():
                if "unseeded" in FEATURES:
                    note("unseeded", step=step, draw=random.Random().random())
                optimizer.zero_grad()
                loss = (model(x) - step / STEPS).square().mean()
                strike(step, "forward")
                loss.backward()
                optimizer.step()
                strike(step, "optimizer")
                if "range" not in FEATURES:
                    position["next"] = step + 1
                if RANK == 0 and step == 1:
                    progress.write_text("2")
                print(step, file=buffered)
                end_step(step, loss.detach())
finally:
    note("finally")
finish(net)
dist.destroy_process_group()
