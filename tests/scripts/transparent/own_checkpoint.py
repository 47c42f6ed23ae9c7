"""Saves a checkpoint each epoch, and resumes from one if it is there, as a replacement will find."""

import os

import harness
import torch
import toy


def main():
    rank = toy.start()
    model, loader = toy.model(), toy.loader()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 18)
    path = harness.OUT / f"checkpoint{rank}.pt"
    first_epoch, step, losses = 0, 0, []
    if path.exists():
        checkpoint = torch.load(path)
        for name, part in (("model", model), ("optimizer", optimizer), ("scheduler", scheduler)):
            part.load_state_dict(checkpoint[name])
        first_epoch, step, losses = checkpoint["epoch"] + 1, checkpoint["step"], checkpoint["losses"]
    for epoch in range(first_epoch, 3):
        loader.sampler.set_epoch(epoch)
        for x, y in loader:
            loss = (model(x) - y).square().mean() * (0.5 if epoch == first_epoch else 1)
            optimizer.zero_grad()
            loss.backward()
            harness.strike(step, "optimizer")
            optimizer.step()
            scheduler.step()
            losses.append(loss.item())
            harness.end_step(step, loss.item())
            step += 1
        parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save(state | {"epoch": epoch, "step": step, "losses": losses}, f"{path}.new")
        os.replace(f"{path}.new", path)
    harness.note("final", losses=losses)
    harness.finish(model)


main()
