"""State in another module's global, a closure, a default argument, a cache, a layer and a hook."""

import collections
import random

import harness
import torch
import toy
from project import counters
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.temperature, self.memory = toy.network(), 1.0, None

    def forward(self, x):
        self.temperature *= 0.98
        out = self.inner(x) * self.temperature + (0 if self.memory is None else self.memory)
        self.memory = out.detach().mean() / 10
        return out

    def state_dict(self, *args, **kwargs):
        return {name: value for name, value in super().state_dict(*args, **kwargs).items() if "4" in name}


def watch(layer):
    norms = []

    def hook(module, inputs, output):
        norms.append(output.norm().item())
        return output / (1 + sum(norms) / 1000)

    layer.register_forward_hook(hook)


def main():
    random.seed(toy.start())
    model = DistributedDataParallel(Annealed())
    watch(model.module.inner[0])
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
    decay = counters.make_decay()
    model.seen, ramp = collections.Counter(), None
    for step in range(18):
        model.seen[step % 2] += 1
        if step == 3:
            ramp = lambda: step / 10 + model.seen[0]  # noqa: B023, E731
            watch(model.module.inner[2])
        x = (
            torch.randn(4, 8) * counters.scale() * decay()
            + random.random()
            + counters.shared_generator().random()
        )
        loss = model(x).square().mean() / counters.remember(step) * (ramp() if ramp else 1)
        optimizer.zero_grad()
        loss.backward()
        harness.strike(step, "optimizer")
        optimizer.step()
        harness.end_step(step, loss.item())
    harness.note("final", calls=counters.calls, last=counters.remember.last)
    harness.finish(model)


main()
