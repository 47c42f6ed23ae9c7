"""`tp.epochs` and `tp.steps` over a shuffled loader, with each kind of part that can be registered."""

import random
import time
from collections import deque

import common
import numpy as np
import torch

import torchpass_hpc as tp


def make_average():
    value = 0.0

    def update(loss):
        nonlocal value
        value = (value + loss) / 2
        return value

    def load(tree):
        nonlocal value
        value = tree["value"]

    return update, lambda: {"value": value}, load


device = torch.device("cpu")
started = last_tick = time.perf_counter()
model, optimizer, scheduler = common.build(device)
loader, validation = common.make_loaders()
noise, rng, dice = torch.Generator().manual_seed(3), np.random.default_rng(4), random.Random(5)
meter, seen, recent, scores = common.Meter(), set(), deque(maxlen=12), []
visits, input_sum = np.zeros(len(loader.dataset), dtype=np.int64), torch.zeros(common.WIDTH)
progress = {"average": 0.0, "seconds": 0.0}
update_average, save_average, load_average = make_average()

tp.register(model=model, optimizer=optimizer, scheduler=scheduler, noise=noise, rng=rng, dice=dice)
tp.register(meter=meter, seen=seen, recent=recent, scores=scores, visits=visits, input_sum=input_sum)
tp.register(progress=progress)
tp.register(save=save_average, load=load_average)

for epoch in tp.epochs(range(common.EPOCHS)):
    common.set_epoch(loader, epoch)
    for index, (rows, x) in tp.steps(loader):
        with tp.step():
            target = torch.rand(common.WIDTH, generator=noise) + rng.random() / 4 + dice.random() / 4
            loss = common.train_step(model, optimizer, scheduler, x.to(device), target)
            meter.add(loss)
            seen.add(f"epoch {epoch} row {int(rows[0])}")
            recent.append(loss)
            visits[rows.numpy()] += 1
            input_sum += x[0]
            progress["average"] += update_average(loss)
            # `last_tick` changes and is not registered, as in many scripts.
            progress["seconds"] += time.perf_counter() - last_tick
            last_tick = time.perf_counter()
            common.end_step(epoch * len(loader) + index, loss)
    scores.append(common.validate(model, validation))

print(f"took {time.perf_counter() - started:.1f} s")
common.finish(
    model,
    meter=vars(meter),
    seen=sorted(seen),
    recent=list(recent),
    scores=scores,
    visits=visits.tolist(),
    input_sum=input_sum.tolist(),
    average=progress["average"],
)
