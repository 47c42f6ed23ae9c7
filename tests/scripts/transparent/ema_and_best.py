"""Averaged weights, a running loss, and the best model kept in memory and saved before each epoch."""

import copy
import hashlib

import harness
import torch
import toy


def main():
    rank = toy.start()
    model, loader = toy.model(), toy.loader()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    ema = copy.deepcopy(model.module).requires_grad_(False)
    live, averaged = model.module.state_dict(), ema.state_dict()
    slow = {id(each): each.detach().clone() for each in model.parameters()}
    visits = torch.zeros(100_000)
    best, best_model, total, step = float("inf"), None, 0.0, 0
    path = harness.OUT / f"best{rank}.pt"
    for epoch in range(3):
        with torch.no_grad():
            score = toy.mean_over_ranks(sum(each.square().sum() for each in ema.parameters()) - 100 * epoch)
        if score < best:
            best, best_model = score, copy.deepcopy(model.module)
            torch.save(model.module.state_dict(), path)
        running = 0.0
        for x, y in loader:
            loss = (model(x) - y).square().mean()
            optimizer.zero_grad()
            loss.backward()
            harness.strike(step, "optimizer")
            optimizer.step()
            for name, value in averaged.items():
                if value.is_floating_point():
                    value.data.lerp_(live[name], 0.1)
            for each in model.parameters():
                slow[id(each)] = 0.5 * slow[id(each)] + 0.5 * each.detach()
            if step > 5:
                visits.numpy()[step * 1000] += loss.item()
            running += loss.item()
            total += loss
            harness.end_step(step, running)
            step += 1
        saved = b"".join(each.numpy().tobytes() for each in torch.load(path).values())
        harness.note("saved", checksum=hashlib.sha256(saved).hexdigest())
    sums = [each.sum().item() for each in (*slow.values(), visits, total)]
    harness.note("final", best=best, sums=sums, saved=hashlib.sha256(saved).hexdigest())
    harness.finish(model, ema, best_model)


main()
