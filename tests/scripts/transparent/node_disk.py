"""Stops if its output folder exists, and has each node's first rank copy the data to that node's disk."""

import os
import time
from pathlib import Path

import harness
import torch
import torch.distributed as dist
import toy

rank = toy.start()
out = harness.OUT / "out"
assert not out.exists(), "the output folder is there already"
dist.barrier()
if rank == 0:
    out.mkdir()
    (out / "log").write_text("header\n")

# The agent stands for the node.
node = Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()[1]
disk = harness.OUT / f"disk{node}"
if os.environ["LOCAL_RANK"] == "0" and not disk.exists():
    disk.mkdir()
    time.sleep(1)
    torch.save(torch.randn(18, 8, generator=torch.Generator().manual_seed(0)), disk / "data.pt")
dist.barrier()
data = torch.load(disk / "data.pt")
del node, disk

torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(18):
    loss = (model(data[step]) - rank).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0:
        with open(out / "log", "a") as log:
            print(step, file=log)
    harness.strike(step, "end")
    harness.end_step(step, loss.item())
harness.finish(model)
