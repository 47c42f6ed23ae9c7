"""Shared by the scripts in this folder. Do not edit any of them: the stored snapshots hold their checksums.

Every CPU must compute the same bits. So the model is elementwise, no sum of tensors that counts has more than
two terms, the optimizer's factors are powers of two, and random numbers are uniform.
"""

import json
import math
import os
import random
import re
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, Dataset, DistributedSampler

WIDTH = 4
EPOCHS = 3
STEPS_PER_EPOCH = 6


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH))
        self.bias = nn.Parameter(torch.rand(WIDTH))

    def forward(self, x):
        return x * self.weight + self.bias


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Scale(), Scale()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        x = self.first(x)
        if self.training:
            self.calls += 1
            x = x * (torch.rand(x.shape) < 0.75)
        return self.second(x)


class Rows(Dataset):
    def __init__(self, count):
        self.rows = torch.rand(count, WIDTH)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return index, self.rows[index] + torch.rand(WIDTH) / 8 + random.random() / 8


class Meter:
    def __init__(self):
        self.total, self.count = 0.0, 0

    def add(self, value):
        self.total += value
        self.count += 1


def is_sharded():
    return os.environ["TEST_FEATURES"] == "fsdp2"


def build(device):
    """The model, its optimizer and its scheduler. Afterwards each rank draws its own random numbers."""
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = Net().to(device)
    if is_sharded():
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for module in (model.first, model.second, model):
            fully_shard(module, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(1 + dist.get_rank())
    optimizer = torch.optim.SGD(model.parameters(), lr=1 / 16, momentum=0.5)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, step_size=4, gamma=0.5)


def make_loaders():
    """For training and for validation. The two layouts shuffle in different ways, to store more kinds."""
    if is_sharded():
        order = torch.Generator().manual_seed(10 + dist.get_rank())
        rows = Rows(2 * STEPS_PER_EPOCH)
        loader = DataLoader(rows, 2, shuffle=True, generator=order, num_workers=1, persistent_workers=True)
    else:
        rows = Rows(2 * STEPS_PER_EPOCH * dist.get_world_size())
        loader = DataLoader(rows, 2, sampler=DistributedSampler(rows))
    return loader, DataLoader(Rows(4), 2, shuffle=True, generator=torch.Generator().manual_seed(20))


def set_epoch(loader, epoch):
    if isinstance(loader.sampler, DistributedSampler):
        loader.sampler.set_epoch(epoch)


def total(tensor):
    return math.fsum(tensor.detach().flatten().tolist())


def train_step(model, optimizer, scheduler, x, target):
    optimizer.zero_grad()
    error = model(x) - target - np.random.random_sample() / 8
    squares = error * error
    squares.sum().backward()
    optimizer.step()
    scheduler.step()
    return total(squares)


def validate(model, loader):
    model.eval()
    with torch.no_grad():
        score = math.fsum(total(model(x)) for _, x in loader)
    model.train()
    return score


def note(kind, **values):
    """`library` lets make.py see whose code the worker has run."""
    library = getattr(sys.modules.get("torchpass_hpc"), "__file__", None)
    who = {"pid": os.getpid(), "host": "", "library": library}
    with open(f"rank{dist.get_rank()}.jsonl", "a") as file:
        file.write(json.dumps({"kind": kind, "who": who, **values}) + "\n")


def end_step(step, loss):
    note("step", step=step, loss=loss.hex())
    while os.environ["TEST_HOLDS"] == str(step) and not Path("go0").exists():
        Path(f"held0.{dist.get_rank()}").touch()
        time.sleep(0.02)


def finish(model, **values):
    tensors = (each.to_local() if hasattr(each, "to_local") else each for each in model.state_dict().values())
    draws = [torch.rand(1).item(), random.random(), np.random.random_sample()]
    note("final", weights=[each.tolist() for each in tensors], draws=draws, **values)
    wait_for_gloo_to_rest()
    dist.destroy_process_group()


def wait_for_gloo_to_rest():
    """Its threads need the GIL to drop their last operation, which can abort a process that is ending."""

    def states():
        with suppress(OSError):
            texts = [status.read_text() for status in Path("/proc/self/task").glob("*/status")]
            pattern = r"State:\s+(\w)|ctxt_switches:\s+(\d+)"
            return [re.findall(pattern, text) for text in texts if "pt_gloo_runloop" in text]

    before = None
    while (now := states()) is None or now != before or any(state[0][0] != "S" for state in now):
        before = now
        time.sleep(0.01)
