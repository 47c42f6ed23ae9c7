"""Uses the library's loops, but registers little of its state. TEST_FEATURES picks the form of the loop."""

import hashlib
import itertools

import harness
import numpy as np
import torch
from harness import FEATURES
from transparent import toy

import torchpass_hpc as tp

TOKENS = 0
guard, batches_of = tp.step, tp.steps


class Curriculum:
    """Its state_dict forgets the level."""

    def __init__(self):
        self.level, self.seen = 0, 0

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class Tally:
    """Nothing can see into its generator, but `load` builds that again."""

    def __init__(self):
        self.go_to(0)

    def go_to(self, count):
        self.count, self.squares = count, (n * n + m for n in itertools.count(count) for m in [0])

    def take(self):
        self.count += 1
        return next(self.squares)


class Fading(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + 1 / self.calls)


def annealing():
    value = 1.0
    while True:
        for factor in (0.9, 0.95):
            value *= factor
            yield value


def main():
    toy.start()
    model, fading, loader = toy.model(), Fading(), toy.loader()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    stats, curriculum, tally, position = {"loss": 0.0}, Curriculum(), Tally(), {"next": 0}
    tp.register(fading=fading, variables=stats, curriculum=curriculum, position=position)
    tp.register(save=lambda: tally.count, load=lambda count: tally.go_to(count))
    rng, average, ticks = np.random.default_rng(0), torch.zeros(1), annealing()
    checksum = hashlib.sha1() if "hidden_state" in FEATURES else None
    best, running = 9.0, 0.0

    def train(x, y):
        global TOKENS
        nonlocal stats, running
        step = position["next"]
        TOKENS += len(x)
        curriculum.level += 1
        shift = rng.random() + (TOKENS + curriculum.level + tally.take() + next(ticks)) / 1000 + best
        loss = (model(fading(x) + shift) - y - average).square().mean()
        harness.strike(step, "forward")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        harness.strike(step, "optimizer")
        scheduler.step()
        average.lerp_(loss.detach(), 0.01)
        running += loss.item()
        stats = {"loss": stats["loss"] + loss.item()}
        if checksum:
            checksum.update(b"step")
        position["next"] += 1
        harness.end_step(step, loss.detach())

    if "own_loop" in FEATURES:
        offset, rows = position["next"], torch.arange(18 * 32.0).sin().view(18, 4, 8)
        for number, x in enumerate(rows[offset:]):
            with guard():
                train(x, x.sum(1, True) + (offset + number))
    elif "enumerated" in FEATURES:
        for number, (_, (x, y)) in enumerate(batches_of(loader)):
            with guard():
                train(x + number, y)
    else:
        for epoch in tp.epochs(range(3)):
            loader.sampler.set_epoch(epoch + TOKENS)
            best = min(best, running / 100)
            source = (each for each in loader) if "generator" in FEATURES else loader
            for _, (x, y) in batches_of(source):
                with guard():
                    train(x, y)
    harness.note("final", stats=stats, running=running, best=best, tokens=TOKENS)
    harness.finish(model)


main()
