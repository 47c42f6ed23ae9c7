"""`enumerate(tqdm(loader))` and the other way round, with a shuffling loader that is made each epoch."""

import harness
import torch
import toy
from torch.utils.data import DataLoader
from tqdm import tqdm, trange

rank = toy.start()
model, data = toy.model(), toy.Noisy(24)
optimizer = torch.optim.RMSprop(model.parameters(), lr=0.01)
for epoch in trange(3, disable=rank != 0):
    loader = DataLoader(data, batch_size=4, shuffle=True)
    bar = tqdm(loader) if rank else tqdm(enumerate(loader), total=len(loader))
    for i, (x, y) in enumerate(bar) if rank else bar:
        loss = (model(x) - y).square().mean()
        loss.backward()
        harness.strike(6 * epoch + i, "optimizer")
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        bar.set_postfix(loss=loss.item())
        harness.end_step(6 * epoch + i, loss.item())
harness.finish(model)
