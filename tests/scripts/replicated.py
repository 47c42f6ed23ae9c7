"""Trains replicas under DDP or HSDP, with no full snapshot after the first step but those of a recovery."""

import cProfile
import ctypes
import functools
import itertools
import sys
import time

import torch
import torch.distributed as dist
from harness import FEATURES, OUT, RANK, end_step, finish, strike
from torch import nn
from torch.nn.utils import clip_grad_norm_

import torchpass_hpc as tp
from torchpass_hpc.worker import fabric
from torchpass_hpc.worker.worker import Worker

EPOCHS, STEPS = (2, 8) if "epochs" in FEATURES else (1, 40 if "fulls" in FEATURES else 16)
WIDTH = 1024 if "wide" in FEATURES else 32
ODD_STEP = 10
"""Later than the steps after a live swap in which replicas must stay equal."""


def arrange():
    """So that what a failure costs does not depend on the machine's speed."""
    if (worker := Worker.current) and "fulls" not in FEATURES:
        worker.snapshotter.rounds._offer = lambda plan: None
    if worker and "measured" not in FEATURES:
        worker.small.note_cost = lambda seconds: None
    if worker and "wide" in FEATURES:
        worker.recover = note_bytes_read(worker.recover)
        fabric._CHUNK_BYTES = 1 << 20
        worker._fabric._finish = disturb(worker._fabric._finish)


def disturb(finish):
    """The step of a fault at "sending" or "receiving" counts the chunks."""
    chunks = itertools.count()

    def finish_chunk(order, work, device):
        finish(order, work, device)
        strike(next(chunks), "sending" if order.is_sender else "receiving")
        if "flips" in FEATURES and not order.is_sender:
            sys._getframe(1).f_locals["chunk"][0] ^= 1

    return finish_chunk


def wait_for_decision():
    while Worker.current and Worker.current.small._is_on is None and not Worker.current.mailbox.abort:
        time.sleep(0.01)


def corrupt(weight):
    """As failing hardware would, past torch."""
    ctypes.c_uint8.from_address(weight.data_ptr() + weight.nbytes // 2).value ^= 1


@functools.cache
def addresses():
    return [each.data_ptr() for each in net.parameters()]


def edit_later_layer(*_):
    """FSDP has reduced that layer's gradient by now."""
    if RANK == 2 and current_step == ODD_STEP:
        net[3].weight.grad.to_local()[7, 7] += 1


def bytes_read():
    with open("/proc/thread-self/io") as counts:
        return int(counts.readline().split()[1])


def note_bytes_read(recover):
    def counted(*args):
        before, mark = bytes_read(), recover(*args)
        print(
            f"rank {RANK} has read {bytes_read() - before} bytes to go on from step {mark.step}", flush=True
        )
        return mark

    return counted


def train(step):
    global current_step
    current_step = step
    if "pointer" in FEATURES:
        addresses()
    if "passing_obstacle" in FEATURES:
        global profile
        profile = cProfile.Profile() if step == ODD_STEP else None
    if step == 7 and "loses_donated" in FEATURES and Worker.current:
        Worker.current.snapshotter.rounds.give_up((0, 5))
    if f"last_small_at_{step}" in FEATURES and Worker.current:
        Worker.current.small.give_up("")
    if step == 3:
        wait_for_decision()
    if "late_zero" in FEATURES:
        optimizer.zero_grad()
    loss = (model(torch.randn(4, WIDTH)) - 1).square().mean()
    if (RANK, step) == (0, ODD_STEP) and "donor_writes" in FEATURES:
        net[0].weight.data[7, 7] += 1
    if (RANK, step) == (1, ODD_STEP) and "victim_writes" in FEATURES:
        net[0].weight.data[7, 7] += 1
    if (RANK, step) == (2, ODD_STEP) and "corrupt" in FEATURES:
        corrupt(net[0].weight)
    if (RANK, step) == (0, ODD_STEP) and "pointer" in FEATURES:
        ctypes.c_float.from_address(addresses()[0] + 400).value += 1
    dist.barrier()  # Each rank has its small snapshot by now.
    strike(step, "forward")
    if "held" in FEATURES:
        end_step(step, loss.detach())
    loss.backward()
    clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    scheduler.step()
    dist.barrier()  # And each has stepped.
    strike(step, "optimizer")
    if "late_zero" not in FEATURES:
        optimizer.zero_grad()
    with open(OUT / f"log{RANK}.txt", "a") as log:
        print(step, loss.item(), file=log)
    (OUT / f"latest{RANK}.txt").write_text(
        (OUT / f"latest{RANK}.txt").read_text() + f"{step} " if step else ""
    )
    if "held" not in FEATURES:
        end_step(step, loss.detach())
    time.sleep(0.4 if "measured" in FEATURES else 0.01)


def train_epoch(epoch):
    for index in range(8):
        train(epoch * 8 + index)


arrange()
dist.init_process_group("gloo")
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.1), nn.Linear(WIDTH, WIDTH))
if "hsdp" in FEATURES:
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(
        "cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("replicate", "shard")
    )
    fully_shard(net[0], mesh=mesh)
    if "edits" in FEATURES:
        fully_shard(net[3], mesh=mesh)
        net[1].register_full_backward_pre_hook(edit_later_layer)
    model = fully_shard(net, mesh=mesh)
else:
    model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
torch.manual_seed(RANK)
if "two_calls" in FEATURES:
    for epoch in (0, 2):
        train_epoch(epoch)
        if not epoch:
            train_epoch(1)
elif "transparent" in FEATURES:
    for epoch in range(EPOCHS):
        for index in range(STEPS):
            train(epoch * STEPS + index)
else:
    tp.register(model=model, optimizer=optimizer)
    for epoch in tp.epochs(range(EPOCHS)):
        for index in tp.steps(range(STEPS)):
            with tp.step():
                train(epoch * STEPS + index)
if "hsdp" in FEATURES:
    net = nn.ParameterList(each.to_local().detach() for each in net.parameters())
finish(net)
dist.destroy_process_group()
