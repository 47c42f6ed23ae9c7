"""Draws from the C library's generators, in the steps and in loader workers."""

import ctypes

import harness
import torch
import toy
from torch.utils.data import DataLoader, DistributedSampler

LIBC = ctypes.CDLL(None)


class Jittered(toy.Noisy):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + LIBC.rand() % 100 / 1000, y


LIBC.srand(toy.start() + 1)
model, data = toy.model(), Jittered()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data), num_workers=1)
step = 0
for _ in range(3):
    for x, y in loader:
        loss = (model(x) - y).square().mean() * (1 + (LIBC.rand() + LIBC.lrand48()) % 10 / 10)
        optimizer.zero_grad()
        loss.backward()
        harness.strike(step, "optimizer")
        optimizer.step()
        harness.end_step(step, loss.item())
        step += 1
harness.finish(model)
