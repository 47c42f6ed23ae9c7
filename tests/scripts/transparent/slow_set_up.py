"""Its set-up takes longer than the allowance for starting an interpreter."""

import time

import harness
import torch
import toy

time.sleep(21)
toy.start()
model = toy.model()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for step in range(18):
    loss = model(torch.randn(4, 8)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    harness.strike(step, "optimizer")
    optimizer.step()
    harness.end_step(step, loss.item())
harness.finish(model)
