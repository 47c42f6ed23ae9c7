"""One rank first tries a rate on a model of its own, with the function that all ranks then train with."""

import harness
import torch
import toy

step = 0


def train_one_epoch(model, optimizer, loader, is_trial=False):
    global step
    for x, y in loader:
        loss = (model(x) - y).square().mean()
        optimizer.zero_grad()
        loss.backward()
        if not is_trial:
            harness.strike(step, "optimizer")
        optimizer.step()
        if not is_trial:
            harness.end_step(step, loss.item())
            step += 1


rank = toy.start()
model, loader = toy.model(), toy.loader(48)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
if rank == 0:
    trial = toy.network()
    train_one_epoch(trial, torch.optim.SGD(trial.parameters(), lr=0.1), loader, is_trial=True)
torch.distributed.barrier()
for _ in range(3):
    train_one_epoch(model, optimizer, loader)
harness.finish(model)
