"""Under plain torchrun: trains two replicas in many ways, and notes their bits beside what `Lineage` says."""

import ctypes
import gc
import json
import os
import sys
import weakref
from contextlib import nullcontext, suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from torchpass_hpc.parallel.layouts import Layouts
from torchpass_hpc.snapshot.layout import LiveTensors, SlicePlan
from torchpass_hpc.snapshot.small import SmallWriter
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.state.optimizers import OptimizerTracker
from torchpass_hpc.values import digest
from torchpass_hpc.worker.lineage import Doubt, Lineage, Origin

RANK = int(os.environ["RANK"])
layouts = Layouts(lambda _: None, lambda: None, nullcontext)
tracker = OptimizerTracker(lambda: None)
doubts = []
lineage = Lineage(layouts, tracker, doubts.append)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, batch, is_short=False):
        return self.first(batch) if is_short else self.second(self.first(batch).tanh())


class Homemade(torch.optim.SGD):
    def step(self):
        super().step()
        if RANK:
            self.param_groups[0]["params"][0].data[9, 9] += self.param_groups[0].get("nudge", 0)


class Job:
    def __init__(self, case):
        torch.manual_seed(0)
        self.net, self.case, self.is_odd = Net(), case, False
        self.weight = lambda: self.net.first.weight
        if "in backward" in case:
            early = torch.optim.SGD([self.net.first.weight], 0.1)
            self.weight().register_post_accumulate_grad_hook(lambda _: early.step() if self.is_odd else None)
        if "hsdp" in case:
            self.model = fully_shard(self.net, mesh=MESH)
        else:
            options = {"find_unused_parameters": "unused" in case, "gradient_as_bucket_view": "views" in case}
            self.model = nn.parallel.DistributedDataParallel(self.net, **options)
        if "hook" in case and "optimizer" not in case:
            self.model.register_comm_hook(
                None, self.hook if "own" in case else default_hooks.fp16_compress_hook
            )
        parameters = list(self.net.parameters())
        self.optimizers = [torch.optim.AdamW(parameters, 0.01, fused="fused" in case)]
        if "two optimizers" in case:
            self.optimizers = [torch.optim.Adam(parameters[:2]), torch.optim.SGD(parameters[2:], 0.1, 0.9)]
        elif "homemade" in case:
            self.optimizers = [Homemade(parameters, 0.1)]
        elif "zero redundancy" in case:
            self.optimizers = [ZeroRedundancyOptimizer(parameters, torch.optim.Adam)]
        self.scaler = torch.amp.GradScaler("cpu", enabled="scale" in case)
        self.array = self.weight().detach().numpy() if case == "numpy view" else None
        self.batches = torch.Generator().manual_seed(RANK)

    def hook(self, state, bucket):
        return (debugging_hooks.noop_hook if self.is_odd else default_hooks.allreduce_hook)(state, bucket)

    def has(self, word):
        """In the odd step."""
        return self.is_odd and word in self.case

    def alone(self, word):
        return self.has(word) and RANK == 1

    def loss(self, model=None):
        batch = torch.randn(4, 32, generator=self.batches)
        return (model or self.model)(batch, self.has("unused")).square().mean()

    def step(self):
        optimizer, weight = self.optimizers[0], self.weight()
        for each in self.optimizers:
            each.zero_grad(set_to_none="zeroed" not in self.case)
        if self.alone("unused stale"):
            self.net.second.bias.grad = torch.ones(32)
        if "accumulat" in self.case:
            with nullcontext() if "hsdp" in self.case else self.model.no_sync():
                self.loss().backward()
            if self.alone("dropped"):
                optimizer.zero_grad()
        with self.model.no_sync() if self.has("local sgd") else nullcontext():
            loss = self.loss(self.net if self.has("past the wrapper") else None)
            if self.has("shard in the loss"):
                loss = loss + (1 + RANK) * weight.to_local().sum()
            self.scaler.scale(loss).backward()
        if self.alone("second backward"):
            weight.square().sum().backward()
        if self.alone("gradient noise"):
            weight.grad.data[9, 9] += 1
        if self.alone("other gradient"):
            weight.grad = weight.grad * -1
        if "clip" in self.case:
            self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self.net.parameters(), 0.01 if self.alone("other limit") else 0.02)
        self.meddle(optimizer, weight)
        if self.has("closure"):
            optimizer.step(lambda: weight.data[9, 9].add_(RANK))
        else:
            for each in self.optimizers:
                self.scaler.step(each)
        self.scaler.update()

    def meddle(self, optimizer, weight):
        if self.has("reads"):
            weight.data.norm(), weight.grad.norm(), self.net.state_dict(), weight.detach().clone()
        if self.alone("data write"):
            weight.data[9, 9] += 1
        if self.alone("no_grad write"):
            with torch.no_grad():
                weight.clamp_(-0.1, 0.1)
        if self.alone("numpy view"):
            self.array[9, 9] += 1
        if self.alone("pointer"):
            ctypes.c_float.from_address(weight.data_ptr() + 400).value = 1
        if self.alone("other memory"):
            weight.data = weight.data * 2
        if self.alone("swapped weights"):
            other = self.net.second.weight
            weight.data, other.data = other.data, weight.data
        if self.has("collective"):
            dist.reduce(weight.data, 1)
        if self.alone("moment write"):
            optimizer.state[weight]["exp_avg"].data[9, 9] += 1
        if self.alone("other moment"):
            optimizer.state[weight]["exp_avg"] = torch.zeros_like(weight)
        if self.alone("step count"):
            optimizer.state[weight]["step"] += 5
        if self.alone("own rate"):
            optimizer.param_groups[0]["lr"] *= 1.000001
        if self.alone("homemade"):
            optimizer.param_groups[0]["nudge"] = 1
        if self.alone("optimizer hook"):
            optimizer.register_step_post_hook(lambda *_: weight.data[9, 9].add_(1))

    def state(self):
        return [self.net.state_dict(), [each.state_dict()["state"] for each in self.shards()]]

    def shards(self):
        return [getattr(each, "optim", each) for each in self.optimizers]

    def write(self, writer):
        parameters = dict(self.net.named_parameters())
        optimizers = {str(number): each for number, each in enumerate(self.optimizers)}
        writer.live_tensors = live = LiveTensors(parameters, optimizers, layouts.ddp.replicas())
        writer.add("state", [self.state(), [each.grad for each in parameters.values()]])
        writer.finish()
        return parameters, tracker.alive(), live

    def begin(self):
        self.step()
        self.step()
        with lineage.suspended(), suppress(Doubt):
            writer = SnapshotWriter(SlicePlan(RANK, range(RANK, RANK + 1)))
            lineage.begin(Origin(*self.write(writer)), writer.arrangement, lambda: writer.keys)

    def small_snapshot(self):
        """The names of its slices, without the few bytes that are sampled. None if it has none."""
        writer, names = SmallWriter(SlicePlan(RANK, range(RANK, RANK + 1))), []
        with lineage.suspended(), suppress(Doubt):
            if lineage.origin:
                name_of = lineage.namer()
                writer.name_of = lambda *place: names.append(name_of(*place).hex()) or b""
                self.write(writer)
                named = dict(zip(writer.keys, writer.named, strict=True))
                kept = (each for key, each in named.items() if key.startswith("gradients"))
                lineage.keep(named, [tensor for each in kept for tensor in each.found.values()])
                return names
        return None


def after_steps(case):
    job = Job(case)
    job.begin()
    for job.is_odd in (False, True):
        job.step()
        names = job.small_snapshot()
    return {"names": names, "bits": repr(digest.digest(job.state(), tensors_only=True))}


def as_donor(case):
    job = Job(case)
    job.begin()
    job.step()
    assert job.small_snapshot(), doubts
    optimizer, weight = job.optimizers[0], job.weight()
    optimizer.zero_grad(set_to_none="zeroed" not in case)
    job.loss().backward()
    nn.utils.clip_grad_norm_(job.net.parameters(), 0.02)
    if "stepped" in case:
        optimizer.step()
    if "inside the optimizer" in case:
        optimizer.state[job.net.second.weight]["exp_avg"].data = torch.zeros(1, 1, 1)
        with suppress(RuntimeError):
            optimizer.step()
    if "averaged" in case:
        own, weight.data = weight.data, weight.data * 0.5
        weight.data = own if "and back" in case else weight.data
    if "collective" in case:
        dist.all_reduce(weight.data)
    return bool(lineage.intact())


def is_freed():
    job = Job("plain")
    job.begin()
    job.step()
    assert job.small_snapshot()
    weight = weakref.ref(job.weight())
    del job
    gc.collect()
    gc.collect()
    return weight() is None


def run(function, case):
    lineage.end()
    gc.collect()
    return function(case)


dist.init_process_group("gloo")
MESH = dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
torch.optim.SGD([torch.zeros(1)]).step()  # It imports much, which no collection need look at.
gc.freeze()
folder, trained, donors = Path(sys.argv[1]), json.loads(sys.argv[2]), json.loads(sys.argv[3])
found = {
    "trained": {case: run(after_steps, case) for case in trained},
    "donors": {case: run(as_donor, case) for case in donors},
    "is_freed": run(lambda _: is_freed(), ""),
}
(folder / f"found{RANK}.json").write_text(json.dumps(found))
dist.barrier()
os._exit(0)
