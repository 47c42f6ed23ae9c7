"""Holds what cannot be carried, as the feature says."""

import hashlib
import os
import queue
import threading

import harness
import numpy as np
import torch
import toy

toy.start()
model = toy.model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def produce():
    while True:
        inbox.put(torch.ones(4, 8))


def one_step(step):
    global carried_over
    x = torch.randn(4, 8)
    if "generator" in harness.FEATURES:
        x = x + next(stream)
    if "native" in harness.FEATURES:
        checksum.update(b"step")
    if "queue" in harness.FEATURES:
        x = x + inbox.get()
    if "urandom" in harness.FEATURES:
        x = x + 0 * table[step]
    loss = model(x).square().mean()
    if "history" in harness.FEATURES:
        loss, carried_over = loss + carried_over, (extra * 2).sum()
    optimizer.zero_grad()
    loss.backward()
    harness.strike(step, "optimizer")
    optimizer.step()
    harness.end_step(step, loss.item())


extra, carried_over = torch.ones(2, requires_grad=True), 0
if "generator" in harness.FEATURES:
    stream = (number / 10 for _ in range(10) for number in range(10))
if "native" in harness.FEATURES:
    checksum = hashlib.sha256()
if "queue" in harness.FEATURES:
    inbox = queue.Queue(2)
    threading.Thread(target=produce, daemon=True).start()
if "urandom" in harness.FEATURES:
    table = torch.from_numpy(np.frombuffer(os.urandom(3_000_000), np.uint8).astype(np.float32))


def trial(first):
    for step in range(first, first + 4):
        one_step(step)


if "comprehension" in harness.FEATURES:
    list(map(one_step, range(12)))
elif "sweep" in harness.FEATURES:
    scores = {first: trial(first) for first in (0, 4, 8)}
else:
    for epoch in range(6):
        if "earlier_epoch" in harness.FEATURES and not epoch:
            model = torch.nn.parallel.DistributedDataParallel(toy.network())
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(2 * epoch, 2 * epoch + 2):
            one_step(step)
harness.finish(model)
