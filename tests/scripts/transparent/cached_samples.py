"""Persistent workers that cache what they have decoded, and augment it afterwards."""

import os

import harness
import torch
import toy
from torch.utils.data import DataLoader, DistributedSampler


class Cached(toy.Noisy):
    def __init__(self):
        super().__init__()
        self.cache = {}

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = self.x[index].repeat(1 << 13)
            if os.environ.get("CACHES_DRAWS"):
                self.cache[index] += torch.randn(())
        x = self.cache[index][:8]
        return x + 0.1 * torch.randn(8), x.sum(0, keepdim=True)


toy.start()
model, data = toy.model(), Cached()
loader = DataLoader(data, 4, sampler=DistributedSampler(data), num_workers=1, persistent_workers=True)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
step = 0
for epoch in range(3):
    loader.sampler.set_epoch(epoch)
    for x, y in loader:
        loss = (model(x) - y).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        harness.strike(step, "optimizer")
        harness.end_step(step, loss.detach())
        step += 1
harness.finish(model)
