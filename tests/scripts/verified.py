"""A small script for `torchpass verify`. It resumes from, overwrites and deletes checkpoints.

Arguments: the folder for its output, and any of `unseeded`, `outside`, `endless` and `server PORT`.
"""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

out, features = Path(sys.argv[1]), sys.argv[2:]
dist.init_process_group("gloo")
rank = dist.get_rank()
if "unseeded" not in features:
    torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
out.mkdir(exist_ok=True)
if (out / "latest.pt").exists():
    model.load_state_dict(torch.load(out / "latest.pt"))
dist.barrier()
started = time.time()
if "outside" in features:
    counting = "n=0; while read line; do n=$((n + 1)); echo $n; done"
    counter = subprocess.Popen(
        ["sh", "-c", counting], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    )
    ask, hear = os.dup2(counter.stdin.fileno(), 900), os.dup2(counter.stdout.fileno(), 901)


def count():
    os.write(ask, b"\n")
    return int(os.read(hear, 64))


def train(step):
    loss = weight * model(torch.randn(8, 4)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if not rank:
        with open(out / "log.txt", "a") as log:
            print(step, loss.item(), file=log)
        with open(out / "times.txt", "a") as log:
            print(step, time.time() - started, file=log)
        torch.save(model.state_dict(), out / "latest.pt")
        torch.save(model.state_dict(), out / f"step-{step}.pt")
        (out / f"step-{step - 2}.pt").unlink(missing_ok=True)
        (out / "old.pt").unlink(missing_ok=True)


steps, weight = range(10**9 if "endless" in features else 7), 1
for step in steps:
    if "outside" in features:
        weight = 1 / count()
    if "server" in features:
        with socket.create_connection(("127.0.0.1", int(features[-1]))) as server:
            weight = 1 / int(server.recv(64))
    train(step)
dist.destroy_process_group()
