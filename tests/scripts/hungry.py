"""A process fills 64 MB of its heap in its first step, and notes how much of that was fresh memory."""

import psutil
import torch
import torch.distributed as dist
from harness import end_step, finish, note

import torchpass_hpc as tp

dist.init_process_group("gloo")
torch.manual_seed(0)
net = torch.nn.Linear(8, 1)
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), 1e-2)
kept = []
tp.register(net=net, optimizer=optimizer)

for step in tp.steps(range(8)):
    with tp.step():
        before = psutil.Process().memory_info().rss
        kept[:] = kept or [torch.ones(16_000) for _ in range(1000)]
        note("memory", fresh=psutil.Process().memory_info().rss - before)
        loss = model(torch.randn(4, 8)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    end_step(step, loss)
finish(net)
dist.destroy_process_group()
