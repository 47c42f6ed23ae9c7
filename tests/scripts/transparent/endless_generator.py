"""An endless generator over one loader, and another loader that is opened again when it runs out."""

import harness
import torch
import toy


def forever(loader):
    epoch = 0
    while True:
        loader.sampler.set_epoch(epoch)
        yield from loader
        epoch += 1


def main():
    toy.start()
    model, extra = toy.model(), toy.loader(56)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    batches, extras = forever(toy.loader(num_workers=2)), iter(extra)
    step = 0
    while step < 18:
        x, y = next(batches)
        try:
            more, _ = next(extras)
        except StopIteration:
            extras = iter(extra)
            more, _ = next(extras)
        loss = (model(x + more) - y).square().mean()
        loss.backward()
        harness.strike(step, "optimizer")
        optimizer.step()
        optimizer.zero_grad()
        harness.end_step(step, loss.item())
        step += 1
    harness.finish(model)


main()
