"""Has a planted bug: a counter in C's memory, which no snapshot holds. TEST_FEATURES says what it steers."""

import ctypes
import os

import harness
import torch
from harness import FEATURES
from transparent import toy


def lost_count():
    """Goes by a variable of libc's, which starts alike in every process and which nothing restores."""
    counter = ctypes.c_int.in_dll(ctypes.CDLL(None), "optind")
    counter.value += 1
    return counter.value * 383 % 1000 / 1000


def unrepeatable(value):
    return value * (1 + int.from_bytes(os.urandom(2), "big") / 1e6)


toy.start()
model = toy.model()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(24):
    x = torch.randn(4, 8)
    if "rate" in FEATURES:
        optimizer.param_groups[0]["lr"] = lost_count() / 100
    if "input" in FEATURES:
        x += lost_count()
    model.require_backward_grad_sync = not ("local_sgd" in FEATURES and step > 6)
    loss = (model(x) - 1).square().mean()
    if "draws" in FEATURES:
        torch.rand(int(1000 * lost_count()))
    if "noisy_forward" in FEATURES:
        loss = unrepeatable(loss)
    if "noisy_backward" in FEATURES:
        loss.register_hook(unrepeatable)
    optimizer.zero_grad()
    loss.backward()
    if "noisy_backward" in FEATURES:
        optimizer.param_groups[0]["lr"] = 0.01 / (1 + float(model.module[0].weight.grad.norm()))
    optimizer.step()
    if "noisy_forward" in FEATURES:
        optimizer.param_groups[0]["lr"] = 0.01 / (1 + toy.mean_over_ranks(loss.detach()))
    if "decay" in FEATURES:
        model.module[4].weight.data.mul_(1 - lost_count() / 100)
        with torch.no_grad():  # An evaluation must not pass for a step without an all-reduce.
            model(x)
    harness.strike(step, "optimizer")
    harness.end_step(step, loss.detach())
harness.finish(model)
