"""Loaders that keep a pass open across epochs, and a schedule in an installed library's globals."""

import harness
import schedules
import torch
import toy
from torch.utils.data import DataLoader


class Repeat:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from iter(self.sampler)


class Infinite(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        object.__setattr__(self, "batch_sampler", Repeat(self.batch_sampler))
        self.iterator = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        for _ in range(len(self)):
            yield next(self.iterator)


class Endless(DataLoader):
    def __next__(self):
        try:
            return next(self._iterator)
        except (TypeError, StopIteration):
            self._iterator = super().__iter__()
            return next(self._iterator)


toy.start()
model = toy.model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = Infinite(toy.Noisy(24), batch_size=4, shuffle=True, num_workers=1)
noise = Endless(torch.randn(20, 8), batch_size=4, shuffle=True)
step = 0
for _ in range(3):
    for x, y in loader:
        optimizer.param_groups[0]["lr"] = schedules.next_rate()
        loss = (model(x + next(noise)) - y).square().mean()
        optimizer.zero_grad()
        loss.backward()
        harness.strike(step, "optimizer")
        optimizer.step()
        harness.end_step(step, loss.item())
        step += 1
harness.finish(model)
