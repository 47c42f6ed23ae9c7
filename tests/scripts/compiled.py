"""A compiled DDP model, which notes how much the compiler has done in each step."""

import os
import tempfile

import torch
import torch.distributed as dist
from harness import FEATURES, OUT, RANK, end_step, finish, note
from torch import nn

import torchpass_hpc as tp


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))

    def forward(self, x):
        return self.layers(x).square().mean()


def counted():
    """Not a variable, which a replacement would get from the snapshot."""
    return torch._dynamo.utils.counters


# As on a node of its own.
os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=OUT)
dist.init_process_group("gloo")
torch.manual_seed(RANK)
net = Net()
backend = "inductor" if "inductor" in FEATURES else "aot_eager"
if "inside" in FEATURES:
    model = nn.parallel.DistributedDataParallel(torch.compile(net, backend=backend))
else:
    model = torch.compile(nn.parallel.DistributedDataParallel(net), backend=backend)
optimizer = torch.optim.AdamW(net.parameters(), 1e-2)
tp.register(net=net, optimizer=optimizer)

for step in tp.steps(range(8)):
    with tp.step():
        graphs = counted()["stats"]["unique_graphs"]
        with torch.autocast("cpu", enabled="inside" in FEATURES):
            loss = model(torch.randn(4, 8))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        hits = counted()["inductor"]["fxgraph_cache_hit"]
        note("compiler", graphs=counted()["stats"]["unique_graphs"] - graphs, cache_hits=hits)
    end_step(step, loss)
finish(net)
dist.destroy_process_group()
