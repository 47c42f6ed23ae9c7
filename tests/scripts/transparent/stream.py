"""A stream that packs its samples, and so reads further ahead after `load_state_dict` than it had."""

import itertools

import harness
import torch
import toy
from torch.utils.data import IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader


class Packed(IterableDataset):
    def __init__(self, rank):
        self.position, self.buffer = 1000 * rank, []

    def __iter__(self):
        for number in itertools.count(self.position):
            self.position += 1
            self.buffer += [(number * each) % 7 / 7 for each in range(90)]
            while len(self.buffer) >= 8:
                row, self.buffer = self.buffer[:8], self.buffer[8:]
                yield torch.tensor(row)

    def state_dict(self):
        return {"position": self.position, "buffer": list(self.buffer)}

    def load_state_dict(self, state):
        vars(self).update(state)


rank = toy.start()
model = toy.model()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step, x in enumerate(itertools.islice(StatefulDataLoader(Packed(rank), batch_size=4), 18)):
    loss = model(x).square().mean()
    loss.backward()
    harness.strike(step, "optimizer")
    optimizer.step()
    optimizer.zero_grad()
    harness.end_step(step, loss.item())
harness.finish(model)
