"""A plateau scheduler and early stopping, after a warm-up loop, with a probe that one rank trains alone."""

import harness
import torch
import toy


class EarlyStopping:
    __slots__ = ("bad", "best")

    def __init__(self):
        self.best, self.bad = None, 0

    def __call__(self, score):
        self.bad = 0 if self.best is None or score < self.best else self.bad + 1
        self.best = score if not self.bad else self.best
        return self.bad >= 3


rank = toy.start()
model, loader = toy.model(), toy.loader(32)
warm_up = torch.optim.SGD(model.parameters(), lr=0.01)
step = 0
for x, y in toy.loader(16):
    warm_up.zero_grad()
    loss = (model(x) - y).square().mean()
    loss.backward()
    warm_up.step()
    harness.end_step(step, loss.item())
    step += 1

optimizer = torch.optim.Adam(model.parameters(), lr=0.01 + toy.mean_over_ranks(loss.item()) / 1000)
s = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, factor=0.5)
stop = EarlyStopping()
for epoch in range(100):
    optimizer.zero_grad()
    for x, y in loader:
        loss = (model(x) - y).square().mean()
        loss.backward()
        harness.strike(step, "optimizer")
        optimizer.step()
        optimizer.zero_grad()
        harness.end_step(step, loss.item())
        step += 1
    if rank == 0:
        probe = torch.nn.Linear(2, 1)
        probing = torch.optim.SGD(probe.parameters(), lr=0.1)
        for _ in range(3):
            probe(torch.randn(2)).backward()
            probing.step()
    s.step(epoch)
    if stop(epoch):
        break
harness.note("final", rate=optimizer.param_groups[0]["lr"], epoch=epoch)
harness.finish(model)
