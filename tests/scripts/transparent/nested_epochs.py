"""Epochs around a loader with workers, at the top level, with accumulation, a scaler and validation."""

import harness
import torch
import torch.nn.functional as F
import toy

toy.start()
model = toy.model()
loader, validation = toy.loader(96, num_workers=2), toy.loader(16, num_workers=1, persistent_workers=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.95**step)
scaler = torch.amp.GradScaler("cpu", growth_interval=4)
step = 0
for epoch in range(3):
    loader.sampler.set_epoch(epoch)
    model.train()
    for i, (x, y) in enumerate(loader):
        loss = F.mse_loss(model(x), y)
        scaler.scale(loss).backward()
        if i % 2:
            harness.strike(step, "optimizer")
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scheduler.step()
            harness.end_step(step, loss.item())
            step += 1
    model.eval()
    with torch.no_grad():
        score = toy.mean_over_ranks(sum(F.mse_loss(model(x), y) for x, y in validation))
harness.note("final", score=score, scale=scaler.get_scale())
harness.finish(model)
