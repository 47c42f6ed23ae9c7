"""A critic that steps twice for each of the generator's steps, over two loaders at once."""

import itertools

import harness
import torch
import toy
from torch import nn
from torch.nn.parallel import DistributedDataParallel

toy.start()
generator = DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.Tanh()))
critic = DistributedDataParallel(
    nn.Sequential(nn.utils.spectral_norm(nn.Linear(8, 1))), broadcast_buffers=False
)
opt_g = torch.optim.Adam(generator.parameters(), lr=0.01)
opt_d = torch.optim.Adam(critic.parameters(), lr=0.02)
real, conditions = toy.loader(), itertools.cycle(toy.loader(32))
counter = itertools.count()
for epoch in range(3):
    real.sampler.set_epoch(epoch)
    for (x, _), (z, _) in zip(real, conditions, strict=False):
        step = next(counter)
        for _ in range(2):
            fake = generator.module(z + torch.randn(4, 8)).detach()
            scores = critic(torch.cat([x, fake]))
            opt_d.zero_grad()
            (scores[4:].mean() - scores[:4].mean()).backward()
            opt_d.step()
        loss = -critic.module(generator(z)).mean()
        opt_g.zero_grad()
        loss.backward()
        harness.strike(step, "optimizer")
        opt_g.step()
        harness.end_step(step, loss.item())
harness.finish(generator, critic)
