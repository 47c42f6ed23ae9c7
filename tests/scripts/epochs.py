"""An ordinary script with a function for each epoch, for the library or --transparent.

TEST_FEATURES picks among what such scripts have. Every file but the harness's goes into `run`.
"""

import contextlib
import heapq
import itertools
import logging.handlers
import os
import random
import threading
import time

import torch
import torch.distributed as dist
from harness import FEATURES, OUT, RANK, end_step, finish, note, strike
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from tqdm import tqdm

import torchpass_hpc as tp

BATCH, BATCHES, EPOCHS = 4, int(os.environ.get("TEST_BATCHES", 6)), 4
RUN = OUT / "run"
WORKERS = {"num_workers": 2, "persistent_workers": "persistent" in FEATURES} if "workers" in FEATURES else {}


class Samples(Dataset):
    def __init__(self, length):
        self.x = torch.randn(length, 8, generator=torch.Generator().manual_seed(length))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + random.random() * torch.randn(8), self.x[index].sum(0, keepdim=True)


class Meter:
    def __init__(self):
        self.total, self.count = 0.0, 0

    def follow(self, batches):
        for batch in batches:
            self.count += 1
            yield batch


@contextlib.contextmanager
def section(epoch):
    yield
    with open(RUN / f"sections{RANK}.txt", "a") as file:
        print(epoch, file=file)


def make_loader(seed):
    return DataLoader(samples, BATCH, sampler=DistributedSampler(samples, seed=seed), **WORKERS)


def train_step(step, x, y):
    loss = nn.functional.mse_loss(model(x), y)
    strike(step, "forward")
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if "stale_casts" not in FEATURES:
        torch.clear_autocast_cache()
    strike(step, "optimizer")
    if "evaluate_in_step" in FEATURES and step % 5 == 4:
        loss = loss + evaluate(step)
    if "rotation" in FEATURES:
        logging.getLogger("steps").warning("step %d: %f", step, loss.item())
    return loss.item()


def train_with_library(loader, epoch, scale):
    meter = Meter()
    for index, (x, y) in tp.steps(
        itertools.islice(loader, BATCHES) if "islice" in FEATURES else tqdm(loader, disable=RANK > 0)
    ):
        with tp.step():
            loss = train_step(epoch * BATCHES + index, x * scale, y)
            meter.total += loss
        end_step(epoch * BATCHES + index, loss)
    return meter.total


def train_plainly(loader, epoch, scale):
    meter = Meter()
    name, mode = (f"losses{RANK}.{epoch}", "w") if "epoch_file" in FEATURES else (f"losses{RANK}.txt", "a")
    with open(RUN / name, mode) as losses, tqdm(total=BATCHES, disable=RANK > 0) as bar:
        for x, y in meter.follow(loader):
            loss = train_step(epoch * BATCHES + meter.count - 1, x * scale, y)
            meter.total += loss
            print(epoch, meter.count, loss, file=losses)
            bar.update()
            end_step(epoch * BATCHES + meter.count - 1, loss)
    return meter.total / meter.count


def train_from_generator(loader, epoch):
    step = epoch * BATCHES
    for x, y in heapq.merge(loader):
        end_step(step, train_step(step, x, y))
        step += 1


def meet_failure_at(boundary):
    """The failure comes just after the snapshot there, and the survivor hears of it before its next step."""
    from torchpass_hpc.worker.worker import Worker

    def leave(reached, *arguments):
        stock(reached, *arguments)
        if reached == boundary:
            Worker.current.snapshotter.wait()
            strike(0, "boundary")
            while not Worker.current.mailbox.abort:
                time.sleep(0.01)

    if Worker.current and not Worker.current.replacement:
        stock, Worker.current.snapshotter.leave = Worker.current.snapshotter.leave, leave


def train_one_epoch(epoch):
    loader = make_loader(seed=epoch) if "new_loader" in FEATURES else shared_loader
    loader.sampler.set_epoch(epoch)
    scale = 1 + torch.rand(())
    strike(epoch, "prologue")
    dist.broadcast(scale, 0)
    (RUN / f"began{RANK}.{epoch}").write_text(str(scale))
    with open(RUN / f"prologues{RANK}.txt", "a") as file:
        print(epoch, file=file)
    if "dcp" in FEATURES:
        import torch.distributed.checkpoint as dcp

        dcp.save(model.state_dict(), checkpoint_id=OUT / f"start{epoch}")
    if "autocast" in FEATURES:
        with torch.autocast("cpu"):
            return train_plainly(loader, epoch, scale)
    if "generator" in FEATURES:
        return train_from_generator(loader, epoch)
    if "timer" in FEATURES:
        model.module.timer = threading.Timer(epoch, print)
    if "log_file" in FEATURES:
        logging.basicConfig(filename=RUN / f"epoch{RANK}.{epoch}.log", force=True, format="%(message)s")
    if "library" in FEATURES and "section" in FEATURES:
        with section(epoch):
            return train_with_library(loader, epoch, scale)
    if "section" in FEATURES:
        with section(epoch):
            return train_plainly(loader, epoch, scale)
    if "library" in FEATURES:
        return train_with_library(loader, epoch, scale)
    return train_plainly(loader, epoch, scale)


@torch.no_grad()
def evaluate(when):
    model.eval()
    total = torch.zeros(())
    for x, y in validation:
        loss = nn.functional.mse_loss(model(x), y)
        strike(when, "evaluation")
        dist.all_reduce(loss)
        total += loss
    model.train()
    return total.item()


def end_epoch(epoch):
    global best
    scheduler.step()
    score = evaluate(epoch)
    logging.warning("epoch %d: %f", epoch, score) if "log_file" in FEATURES else None
    if RANK == 0:
        torch.save(
            optimizer.param_groups[0]["lr"] if "fsdp" in FEATURES else model.module.state_dict(),
            RUN / f"epoch{epoch}.pt",
        )
        (RUN / f"epoch{epoch - 2}.pt").unlink(missing_ok=True)
        if score < best:
            (RUN / "best.txt").write_text(f"{epoch} {score}")
    best = min(best, score)
    strike(epoch, "checkpoint")
    dist.barrier()
    note("descriptors", count=len(os.listdir("/proc/self/fd")))


def main():
    means = []
    if "library" in FEATURES:
        for epoch in tp.epochs(list(range(EPOCHS)) if "list" in FEATURES else range(EPOCHS)):
            means.append(train_one_epoch(epoch))
            end_epoch(epoch)
    else:
        for epoch in range(EPOCHS):
            means.append(train_one_epoch(epoch))
            end_epoch(epoch)
    note("final", means=means, best=best)


dist.init_process_group("gloo")
RUN.mkdir(exist_ok=True)
torch.manual_seed(RANK)
random.seed(RANK)
layers = (
    nn.Linear(8, 64),
    nn.BatchNorm1d(64),
    nn.Dropout(0.2),
    nn.Linear(64, 64),
    nn.Tanh(),
    nn.Linear(64, 1),
)
if "fsdp" in FEATURES:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = nn.Sequential(), init_device_mesh("cpu", (dist.get_world_size(),))
    model.module = nn.Sequential(*layers)
    for each in (layers[0], layers[3], model):
        fully_shard(each, mesh=mesh)
else:
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers), bucket_cap_mb=0.005)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
samples = Samples(BATCH * BATCHES * dist.get_world_size())
shared_loader = make_loader(seed=0)
validation = DataLoader(Samples(2 * BATCH), BATCH, shuffle=True, **WORKERS)
best = float("inf")
if "rotation" in FEATURES:
    handler = logging.handlers.RotatingFileHandler(RUN / f"steps{RANK}.log", maxBytes=700, backupCount=8)
    logging.getLogger("steps").addHandler(handler)
if "failure_at_boundary" in FEATURES:
    meet_failure_at((1, 2))
main()
finish(layers[2] if "fsdp" in FEATURES else model.module)  # The losses stand for sharded weights.
