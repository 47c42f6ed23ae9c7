"""Validation loaders that are made during training: one that is kept, and one for each validation."""

import harness
import torch
import toy
from torch.utils.data import DataLoader

toy.start()
model, loader, held_out = toy.model(), toy.loader(), toy.Noisy(8)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
kept, used = None, []
step = 0
for _ in range(3):
    for x, y in loader:
        loss = (model(x) - y).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        harness.strike(step, "optimizer")
        if step % 3 == 1:
            kept = kept or DataLoader(held_out, 4, shuffle=True, num_workers=1, persistent_workers=True)
            used.append(DataLoader(held_out, 4, shuffle=True, generator=torch.Generator().manual_seed(1)))
            loss = loss + sum(inputs[0].sum() for each in (kept, used[-1]) for inputs, _ in each)
        harness.end_step(step, loss.detach())
        step += 1
harness.finish(model)
