"""The step loop is in another module, and reads its loader through a logger's generator."""

import harness
import torch
import toy
from project.engine import train_one_epoch as run


def main():
    toy.start()
    model, loader = toy.model(), toy.loader(num_workers=1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    stats = []
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        stats.append(run(model, optimizer, loader, epoch))
    harness.note("final", stats=stats)
    harness.finish(model)


main()
