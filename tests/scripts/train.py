"""A DDP script with what real ones have. TEST_FEATURES picks among them."""

import contextlib
import datetime
import itertools
import os
import random
import threading
import uuid

import numpy as np
import torch
import torch.distributed as dist
from harness import FEATURES, OUT, RANK, end_step, finish, note, strike
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

import torchpass_hpc as tp

WIDTH, BATCH, BATCHES, EPOCHS = 32, 4, 8, 3
CHECKPOINT = OUT / "checkpoint.pt"


def sample(index):
    x = torch.sin(torch.arange(WIDTH) * (index + 1.0))
    if "augment" in FEATURES:
        x = x + torch.randn(WIDTH) * random.random() * np.random.rand()
    if "urandom_data" in FEATURES:
        x = x + random.SystemRandom().random()
    return x.float(), torch.cos(x).float()


class Samples(Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if "count_loads" in FEATURES:
            note("load", index=index)
        return sample(index)


class Stream(IterableDataset):
    def __iter__(self):
        return (sample(index * 7 + RANK) for index in range(BATCH * BATCHES))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.1), nn.Tanh())
            for _ in range(3)
        )
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def make_loader():
    workers = (
        {"num_workers": 2, "persistent_workers": "persistent" in FEATURES} if "workers" in FEATURES else {}
    )
    kind = DataLoader
    if "stateful" in FEATURES:
        from torchdata.stateful_dataloader import StatefulDataLoader as kind
    if "iterable" in FEATURES:
        return kind(Stream(), BATCH, **workers)
    if "sampler" in FEATURES:
        dataset = Samples(BATCH * BATCHES * dist.get_world_size())
        return kind(dataset, BATCH, sampler=DistributedSampler(dataset), **workers)
    return kind(Samples(BATCH * BATCHES), BATCH, shuffle=True, **workers)


def register(parts):
    def save():
        if "save_raises" in FEATURES:
            raise OSError("the disk is on fire")
        if "save_is_collective" in FEATURES:
            dist.barrier()
        if "save_returns_nothing" in FEATURES:
            return None
        return {name: dict(part) if name == "totals" else part.state_dict() for name, part in parts.items()}

    def load(tree):
        strike(int(tp.is_replacement()), "load")
        if "load_raises" in FEATURES:
            raise KeyError("no such thing")
        for name, part in parts.items():
            if name == "totals":
                part.update(tree[name])
            elif not (name == "optimizer" and "load_forgets" in FEATURES):
                part.load_state_dict(tree[name])

    for name in list(parts):
        if f"no_{name}" in FEATURES:
            del parts[name]
    if "functions" in FEATURES:
        tp.register(save=save, load=load)
    else:
        for name, part in parts.items():
            tp.register(**{name: part})
    if "unpicklable" in FEATURES:
        tp.register(extras={"lock": threading.Lock()})


def validate(model, loader, totals):
    model.eval()
    with torch.no_grad():
        loss = sum(nn.functional.mse_loss(model(x), y) for x, y in loader)
    dist.all_reduce(loss)
    totals["best"] = min(totals["best"], loss.item())
    model.train()


def use_groups(step, loss, groups):
    world = list(range(dist.get_world_size()))
    if RANK in world[1:]:
        dist.all_reduce(loss, group=groups["from_setup"])
    if step >= 2:
        if "on_first_use" not in groups:
            groups["on_first_use"] = dist.new_group(world)
        dist.all_reduce(loss, group=groups["on_first_use"])
    if step % 3 == 0:
        passing = dist.new_group(world[:2])
        if RANK in world[:2]:
            dist.all_reduce(loss, group=passing)
            dist.destroy_process_group(passing)
    if step % 4 == 0:
        dist.all_reduce(loss, group=dist.new_group(world))


def main():
    dist.init_process_group(
        "gloo", timeout=datetime.timedelta(seconds=int(os.environ.get("TEST_TIMEOUT", 1800)))
    )
    strike(int(tp.is_replacement()), "setup")
    run_name = [uuid.uuid4().hex]
    dist.broadcast_object_list(run_name)
    note("setup", run_name=run_name[0])
    if tp.is_replacement() and "replacement_crashes" in FEATURES:
        raise FileExistsError("the output folder exists")
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(100 + RANK)
    net = Net()
    # Several buckets, except that the compiler wants none under 1 MB.
    ddp = nn.parallel.DistributedDataParallel(
        net,
        bucket_cap_mb=1 if "compile" in FEATURES else 0.005,
        find_unused_parameters="find_unused_parameters" in FEATURES,
    )
    model = torch.compile(ddp, backend="aot_eager") if "compile" in FEATURES else ddp
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19, growth_interval=3, enabled="scaler" in FEATURES)
    totals = {"loss": torch.zeros(()), "best": float("inf"), "step": 0}
    groups = {"from_setup": dist.new_group(range(1, dist.get_world_size()))} if "groups" in FEATURES else {}
    loader = make_loader()
    validation = DataLoader(Samples(2 * BATCH), BATCH, num_workers=1, persistent_workers=True)
    if "finds_checkpoint" in FEATURES and CHECKPOINT.exists():
        net.load_state_dict(torch.load(CHECKPOINT))
    if "finds_checkpoint" in FEATURES and tp.is_replacement():  # The guard would hide the file.
        dist.barrier()
    register(
        {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler, "totals": totals}
    )
    endless = itertools.cycle(DataLoader(Samples(2 * BATCH), BATCH)) if "cycle" in FEATURES else None
    micro_batches = 3 if "micro_batches" in FEATURES else 1

    def backward(step, x, y, is_last):
        with contextlib.nullcontext() if is_last else ddp.no_sync():
            with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
                loss = nn.functional.mse_loss(model(x), y)
            strike(step, "forward")
            loss.register_hook(lambda _: strike(step, "backward"))
            scaler.scale(loss).backward()
        return loss.detach()

    epochs = range(EPOCHS)
    for epoch in epochs if "plain_epochs" in FEATURES else tp.epochs(epochs):
        if "sampler" in FEATURES:
            loader.sampler.set_epoch(epoch)
        offset = torch.rand(())
        dist.broadcast(offset, 0)
        if "head_finds_checkpoint" in FEATURES and epoch == 0 and CHECKPOINT.exists():
            dist.barrier()
        for _, (x, y) in tp.steps(itertools.islice(loader, 99) if "wrapped" in FEATURES else loader):
            step = totals["step"]
            with tp.step():
                is_last = (step + 1) % micro_batches == 0
                if "accumulate" in FEATURES:
                    backward(step, x.flip(1), y, is_last=False)
                loss = backward(step, x + offset, y, is_last)
                if is_last:
                    scaler.unscale_(optimizer)
                    strike(step, "before_optimizer")
                    scaler.step(optimizer)
                    strike(step, "optimizer")
                    scaler.update()
                    scheduler.step()
                    optimizer.zero_grad(set_to_none="keep_gradients" not in FEATURES)
                if groups:
                    use_groups(step, loss, groups)
                if "mutate" in FEATURES:
                    x.mul_(0)
                if "log_reduce" in FEATURES:
                    strike(step, "log_reduce")
                    dist.all_reduce(loss)
                if "cycle" in FEATURES:
                    next(endless)
                totals["loss"] += loss
                totals["step"] += 1
            strike(step, "between")
            if "validate" in FEATURES and step % 3 == 1:
                validate(ddp, validation, totals)
            if RANK == 0 and step % 3 == 1:
                torch.save(net.state_dict(), OUT / "draft.pt")
                os.replace(OUT / "draft.pt", CHECKPOINT)
            end_step(step, loss)
        strike(epoch, "epoch_end")
    note("final", total=totals["loss"].item(), best=totals["best"], scale=scaler.get_scale())
    if "compile" in FEATURES:
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
    finish(net)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
