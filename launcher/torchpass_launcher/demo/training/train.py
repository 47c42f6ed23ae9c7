"""Trains the GPT under torchrun or torchpass-run, and writes each rank's losses to a file of its own."""

import argparse
import gc
import hashlib
import math
import os
import re
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, by the optimizer, it would keep the process group for ever.
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import torchpass_hpc as tp
from torchpass_launcher.demo.training.gpt import CONTEXT, GPT

BATCH_SIZE = 24
LEARNING_RATE = 5e-3
WARM_UP_STEPS = 20


def passages(length: int) -> TensorDataset:
    """The training text: Python's language reference, which every Python carries for `help()`.

    It is copyright the Python Software Foundation, under the PSF License, and is read where it is installed.

    Pairs of `length` bytes and the byte that follows each.
    """
    prose = re.sub(r"[\s*=+|-]{2,}|\s", " ", " ".join(topics.values()))  # Without indents and table rules.
    windows = torch.tensor(list(prose.encode())).unfold(0, length + 1, length)
    return TensorDataset(windows[:, :-1], windows[:, 1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--init-method", default="env://")
    args = parser.parse_args()

    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", args.init_method, rank=rank, world_size=world_size)
    torch.manual_seed(rank)  # Each rank has its own dropout. DDP hands out the first rank's weights.
    gpt = GPT()
    losses = train(DistributedDataParallel(gpt), args.steps)
    if not rank:
        summary = f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}. Weights: sha256 {checksum(gpt)}\n"
        Path("summary.txt").write_text(f"{summary}The model writes: {gpt.eval().write('The ', 64)!a}\n")
    # gloo's threads end only with the group's last user. One that still runs at Python's exit can abort it.
    gc.collect()
    dist.destroy_process_group()


def train(model: nn.Module, steps: int) -> list[float]:
    dataset = passages(CONTEXT)
    sampler: DistributedSampler[int] = DistributedSampler(dataset, shuffle=True)
    loader = DataLoader(dataset, BATCH_SIZE, sampler=sampler, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=WARM_UP_STEPS)
    tp.register(model=model, optimizer=optimizer, scheduler=scheduler)

    losses: list[float] = []
    for epoch in tp.epochs(range(math.ceil(steps / len(loader)))):
        sampler.set_epoch(epoch)
        for _, (inputs, targets) in tp.steps(loader):
            with tp.step():
                loss = nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
                loss.backward()
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                losses.append(loss.item())
                with open(f"losses-{dist.get_rank()}.txt", "a") as log:
                    print(losses[-1].hex(), file=log)
            if len(losses) == steps:
                break
    return losses


def checksum(model: nn.Module) -> str:
    weights = torch.cat([tensor.flatten().view(torch.uint8) for tensor in model.state_dict().values()])
    return hashlib.sha256(bytes(weights.tolist())).hexdigest()


if __name__ == "__main__":
    main()
