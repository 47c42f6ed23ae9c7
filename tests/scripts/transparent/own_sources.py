"""Data that is shuffled with a seed from the clock, or with none, and files that are kept as descriptors."""

import os
import pickle
import random
import tempfile
import time

import harness
import numpy as np
import torch
import toy
from torch.utils.data import DataLoader, Dataset, IterableDataset

FEATURES = harness.FEATURES


class Shuffled(IterableDataset):
    def __iter__(self):
        seed = hash((os.getpid(), time.time_ns(), int.from_bytes(os.urandom(4), "big")))
        shards = random.Random(seed)
        buffer = random.Random(int((os.getpid() + time.time()) * 1e9))
        for _ in range(24 // max(workers, 1)):
            yield torch.tensor([each.random() for each in (shards, buffer) * 4])


class Augmented(Dataset):
    def __init__(self):
        self.source, self.opened = None, {}

    def __len__(self):
        return 24

    def __getitem__(self, index):
        if self.source is None:
            self.source = os.open(__file__, os.O_RDONLY)
        if index % 2 not in self.opened:
            self.opened[index % 2] = os.open(__file__, os.O_RDONLY)
        assert os.pread(self.source, 3, 0) == os.pread(self.opened[index % 2], 3, 0) == b'"""'
        return torch.tensor(np.random.default_rng().random(8) + random.Random().random()).float()


workers = 0 if "inline" in FEATURES else 2

if __name__ == "__main__":
    rank = toy.start()
    loader = DataLoader(
        Augmented() if "augmented" in FEATURES else Shuffled(),
        batch_size=4,
        num_workers=workers,
        persistent_workers="persistent" in FEATURES,
        multiprocessing_context="spawn" if "spawn" in FEATURES else None,
    )
    model = toy.model()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    # Each process has other numbers.
    os.environ.get("TORCHPASS_REPLACEMENT") and [os.dup(1) for _ in range(3)]
    shards = [os.open(__file__, os.O_RDONLY)]
    log = os.open(harness.OUT / f"bytes{rank}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    assert pickle.loads(pickle.dumps(log)) == log
    lines = os.open(harness.OUT / f"lines{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    unlinked = os.open(harness.OUT / f"scratch{os.getpid()}", os.O_RDWR | os.O_CREAT)
    os.write(unlinked, b"own")
    os.unlink(harness.OUT / f"scratch{os.getpid()}")
    last, step = None, 0
    for _ in range(3):
        torch.manual_seed(rank)  # So every pass has the same base seed.
        for batch in loader:
            loss = model(batch).square().mean()
            loss.backward()
            harness.strike(step, "optimizer")
            optimizer.step()
            optimizer.zero_grad()
            os.write(log, os.read(shards[0], 3))
            os.write(lines, b"%d\n" % step)
            assert os.pread(unlinked, 3, 0) == b"own"
            if last is not None:
                assert os.pread(last, 9, 0) == bytes([step - 1])
                os.close(last)
            last, path = tempfile.mkstemp(dir=harness.OUT)
            os.write(last, bytes([step]))
            os.replace(path, harness.OUT / f"last{rank}")
            harness.note("batch", step=step, total=batch.sum().item())
            harness.end_step(step, loss.item())
            step += 1
    harness.finish(model)
