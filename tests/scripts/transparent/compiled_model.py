"""A model of the script's own that is compiled, with a graph break."""

import harness
import torch
import toy
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = toy.network()

    def forward(self, x):
        x = nn.functional.gelu(x)
        torch._dynamo.graph_break()
        return self.layers(x)


toy.start()
model, loader = nn.parallel.DistributedDataParallel(Net()), toy.loader()
compiled = torch.compile(model, backend="aot_eager")
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
step = 0
for _ in range(3):
    for x, y in loader:
        loss = (compiled(x) - y).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        harness.strike(step, "optimizer")
        harness.end_step(step, loss.detach())
        step += 1
harness.finish(model)
