"""Each rank starts with other weights, and the set-up reads those that DDP's first broadcast has brought."""

import torch
import torch.distributed as dist
from harness import RANK, end_step, finish, note, strike
from torch import nn

import torchpass_hpc as tp

STEPS, WIDTH = 8, 128

dist.init_process_group("gloo")
pair = dist.new_group([0, 1])
torch.manual_seed(RANK)
model = nn.parallel.DistributedDataParallel(nn.Linear(WIDTH, WIDTH))
note("set-up", weight=model.module.weight.sum().item())
teacher = model.module.weight.detach().clone()
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
tp.register(model=model, optimizer=optimizer)
for step in tp.steps(range(STEPS)):
    with tp.step():
        x = torch.randn(4, WIDTH)
        loss = (model(x) - x @ teacher).square().mean()
        strike(step, "forward")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss = loss.detach()
        if RANK < 2:
            dist.all_reduce(loss, group=pair)
            note("pair", calls=pair._get_sequence_number_for_group())
    end_step(step, loss)
finish(model)
dist.destroy_process_group()
