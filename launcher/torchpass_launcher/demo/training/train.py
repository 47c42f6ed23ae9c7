"""Trains the GPT under torchrun or torchpass-run, and writes each rank's losses to a file of its own."""

import argparse
import hashlib
import itertools
import json
import os
import re
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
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
    parser.add_argument("--out", type=Path, required=True, help="a directory for the losses")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--go-on-while", type=Path, help="train past --steps while this file exists")
    parser.add_argument("--init-method", default="env://")
    args = parser.parse_args()

    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", args.init_method, rank=rank, world_size=world_size)
    torch.manual_seed(rank)  # Each rank has its own dropout. DDP hands out the first rank's weights.
    gpt = GPT()
    train(DistributedDataParallel(gpt), args)
    record(args.out, kind="final", weights=checksum(gpt), sample=gpt.eval().write("The ", 64))
    dist.destroy_process_group()


def train(model: nn.Module, args: argparse.Namespace) -> None:
    dataset = passages(CONTEXT)
    sampler: DistributedSampler[int] = DistributedSampler(dataset, shuffle=True)
    loader = DataLoader(dataset, BATCH_SIZE, sampler=sampler, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=WARM_UP_STEPS)
    tp.register(model=model, optimizer=optimizer, scheduler=scheduler)

    for epoch in tp.epochs(itertools.count()):
        sampler.set_epoch(epoch)
        for index, (inputs, targets) in tp.steps(loader):
            with tp.step():
                loss = nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
                loss.backward()
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                step = epoch * len(loader) + index
                record(args.out, kind="step", step=step, loss=float(loss.item()).hex(), pid=os.getpid())
                if step + 1 >= args.steps and not is_asked_to_go_on(args.go_on_while):
                    return


def is_asked_to_go_on(flag: Path | None) -> bool:
    """The first rank decides for all, since the file may vanish between two ranks' looks at it."""
    answer = torch.tensor(int(flag is not None and flag.exists()))
    dist.broadcast(answer, src=0)
    return bool(answer)


def checksum(model: nn.Module) -> str:
    weights = torch.cat([tensor.flatten().view(torch.uint8) for tensor in model.state_dict().values()])
    return hashlib.sha256(bytes(weights.tolist())).hexdigest()


def record(directory: Path, **entry: object) -> None:
    with open(directory / f"rank{dist.get_rank()}.jsonl", "a") as file:
        file.write(json.dumps(entry) + "\n")


if __name__ == "__main__":
    main()
