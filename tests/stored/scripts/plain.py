"""A script that does not know of torchpass, with many kinds of variables for `--transparent` to carry."""

import itertools
import random
import time
from collections import Counter, deque

import common
import numpy as np
import torch

# Large and unchanged since the set-up, so a snapshot holds only their fingerprints.
TABLE = (torch.arange(70_000) % 251).float() / 256
OFFSETS = np.arange(40_000) % 241 / 256
WORDS = [f"word {number}" for number in range(600)]

scores = []


def make_average():
    value = 0.0

    def update(loss):
        nonlocal value
        value = (value + loss) / 2
        return value

    return update


def make_shift(amount):
    return lambda x: x + amount


def positions():
    position = 0
    while True:
        position = (position * 31 + 7) % len(OFFSETS)
        yield position


def main():
    device = torch.device("cpu")
    started = last_tick = time.perf_counter()
    model, optimizer, scheduler = common.build(device)
    loader, validation = common.make_loaders()
    noise, rng, dice = torch.Generator().manual_seed(3), np.random.default_rng(4), random.Random(5)
    meter, seen, recent, counts = common.Meter(), set(), deque(maxlen=12), Counter()
    trained, kinds = set(model.parameters()), {"weight", "bias", "calls"}
    visits, input_sum = np.zeros(len(loader.dataset), dtype=np.int64), torch.zeros(common.WIDTH)
    update_average, shift, places, signs = make_average(), make_shift(0), positions(), itertools.count()
    step, average, seconds = 0, 0.0, 0.0

    for epoch in range(common.EPOCHS):
        common.set_epoch(loader, epoch)
        epoch_meter = common.Meter()
        for index, (rows, x) in enumerate(loader):
            place = next(places)
            target = torch.rand(common.WIDTH, generator=noise) + rng.random() / 4 + dice.random() / 4
            target = target + TABLE[place] - float(OFFSETS[place]) + next(signs) % 2 / 8
            loss = common.train_step(model, optimizer, scheduler, shift(x.to(device)), target)
            shift = make_shift(index / 32)
            meter.add(loss)
            epoch_meter.add(loss)
            seen.add(WORDS[place % len(WORDS)])
            recent.append(loss)
            counts.update(rows.tolist())
            visits[rows.numpy()] += 1
            input_sum += x[0]
            average += update_average(loss)
            seconds += time.perf_counter() - last_tick
            last_tick = time.perf_counter()
            common.end_step(step, loss)
            step += 1
        scores.append([epoch_meter.total, common.validate(model, validation)])

    print(f"took {time.perf_counter() - started:.1f} s, {seconds:.1f} s of them training")
    common.finish(
        model,
        meter=vars(meter),
        seen=sorted(seen | kinds),
        trained=len(trained),
        recent=list(recent),
        counts=sorted(counts.items()),
        scores=scores,
        visits=visits.tolist(),
        input_sum=input_sum.tolist(),
        average=average,
    )


if __name__ == "__main__":
    main()
