"""A compiled model whose backend, like Inductor on a GPU, tunes once and keeps its choice in the cache.

One batch has another size. Code for dynamic shapes rounds differently, as other kernels would.
"""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from harness import OUT, RANK, end_step, finish, note, strike
from torch import nn

import torchpass_hpc as tp

KEY = "ab/kernel.best_config"


def backend(graph, inputs):
    from torch._inductor.runtime.autotune_cache import AutotuneCacheArtifact
    from torch.compiler._cache import CacheArtifactManager

    path = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], KEY)
    is_cached = path.exists()
    choice = json.loads(path.read_text()) if is_cached else {"tuned_by": os.getpid()}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(choice))
    CacheArtifactManager.record_artifact(AutotuneCacheArtifact.type(), KEY, choice)
    note("kernel", is_cached=is_cached, **choice)
    factor = 1.001 if any(isinstance(each, torch.SymInt) for each in inputs) else 1.0
    return lambda *arguments: [each * factor for each in graph(*arguments)]


# As on a node of its own.
os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(OUT / f"torchinductor_{os.getpid()}")
dist.init_process_group("gloo")
torch.manual_seed(RANK)
net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
model = nn.parallel.DistributedDataParallel(net)
loss_of = torch.compile(lambda output: output.square().mean(), backend=backend)
optimizer = torch.optim.AdamW(net.parameters(), 1e-2)

for step in tp.steps(range(10)):
    with tp.step():
        loss = loss_of(model(torch.randn(6 if step == 3 else 4, 8)))
        strike(step, "forward")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    end_step(step, loss)
finish(net)
dist.destroy_process_group()
