"""`while True`, with a prefetched batch, a learning rate set by hand and configuration in globals."""

import math
import time

import harness
import numpy as np
import torch
import toy

max_iters = 18
learning_rate = 0.02
config = {name: value for name, value in globals().items() if isinstance(value, int | float)}

rank = toy.start()
rng = np.random.default_rng(rank)
data = torch.randn(20000, 9)


def get_batch():
    start = rng.integers(0, len(data) - 4)
    return data[start : start + 4, :8], data[start : start + 4, 8:]


model = toy.model()
optimizer = torch.optim.AdamW(model.parameters())
X, Y = get_batch()
iter_num = 0
t0 = time.time()
while True:
    for group in optimizer.param_groups:
        group["lr"] = config["learning_rate"] * math.cos(iter_num / max_iters)
    for micro_step in range(2):
        model.require_backward_grad_sync = micro_step == 1
        loss = (model(X) - Y).square().mean() / 2
        X, Y = get_batch()
        loss.backward()
    harness.strike(iter_num, "optimizer")
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    dt, t0 = time.time() - t0, time.time()
    harness.end_step(iter_num, loss.item())
    iter_num += 1
    if iter_num >= max_iters:
        break
harness.finish(model)
