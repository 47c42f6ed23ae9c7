"""The step is a closure, which is made in each epoch and handed to the function that has the loop."""

import harness
import torch
import toy


def make(model, optimizer, weight):
    def learn(number, x, y):
        loss = weight * (model(x) - y).square().mean()
        optimizer.zero_grad()
        loss.backward()
        harness.strike(number, "optimizer")
        optimizer.step()
        return loss.item()

    return learn


def sweep(loader, epoch, fn):
    for number, (x, y) in enumerate(loader, epoch * len(loader)):
        harness.end_step(number, fn(number, x, y))


def main():
    toy.start()
    model, loader = toy.model(), toy.loader()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        learn = make(model, optimizer, 1 / (1 + epoch))
        sweep(loader, epoch, learn)
    harness.finish(model)


main()
