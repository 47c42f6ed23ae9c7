"""A light DDP script with all that a recovery has to get right. results.py reads what it writes."""

import argparse
import hashlib
import importlib
import itertools
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchpass_hpc as tp
from torchpass_hpc import guard

WIDTH, BATCH, BATCHES = 32, 8, 300


def record(**entry):
    with open(f"rank{dist.get_rank()}.jsonl", "a") as file:
        file.write(json.dumps(entry) + "\n")


def train(model, totals, steps, go_on, outputs):
    inputs = torch.randn(BATCH * BATCHES, WIDTH)
    loader = DataLoader(TensorDataset(inputs, inputs.roll(1, 1).sin()), BATCH, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.999)
    tp.register(model=model, optimizer=optimizer, scheduler=scheduler, totals=totals)
    for epoch in tp.epochs(itertools.count()):
        for index, (x, y) in tp.steps(loader):
            with tp.step():
                loss = nn.functional.mse_loss(model(x), y)
                loss.backward()
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                # The ranks decide together, since the file may vanish between their looks at it.
                logged = torch.tensor([loss.item(), go_on.exists()])
                dist.all_reduce(logged)
                totals["loss"] += logged[0]
                step = epoch * BATCHES + index
                if outputs:
                    outputs.step(step, loss.item())
                record(kind="step", step=step, loss=loss.item().hex(), pid=os.getpid())
                if step + 1 >= steps and not logged[1]:
                    return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--go-on-while", type=Path, default="go-on", help="train on while this file exists")
    parser.add_argument("--files", action="store_true", help="also write files, in many ways")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    guard.unguarded(f"rank{dist.get_rank()}.jsonl")  # The driver follows it, and counts the repeated steps.
    torch.manual_seed(dist.get_rank())
    net = nn.Sequential(
        nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.1), nn.Tanh(), nn.Linear(WIDTH, WIDTH)
    )
    totals = {"loss": torch.zeros(())}
    outputs = importlib.import_module("outputs").Outputs(net) if args.files else None
    model = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.003)
    train(model, totals, args.steps, args.go_on_while, outputs)
    if outputs:
        outputs.close()
    tensors = (*net.state_dict().values(), totals["loss"], torch.rand(1))
    checksum = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors))
    record(kind="final", weights=checksum.hexdigest(), sample="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
