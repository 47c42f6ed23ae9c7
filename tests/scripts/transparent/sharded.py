"""FSDP2, with averaged shards, a list of optimizers, and settings that change in mid-training."""

import harness
import torch
import toy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

rank = toy.start()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 15), nn.Tanh(), nn.Dropout(0.2), nn.Linear(15, 1))
mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
for part in (model[0], model):
    fully_shard(part, mesh=mesh)
torch.manual_seed(rank)
optimizers = [
    torch.optim.AdamW(model[0].parameters(), lr=0.01),
    torch.optim.SGD(model[3].parameters(), 0.01, 0.9),
]
averages = [each.detach().clone() for each in model.parameters()]
loader = toy.loader()
for epoch in range(3):
    loader.sampler.set_epoch(epoch)
    for i, (x, y) in enumerate(loader):
        if (epoch, i) == (0, 2):
            model[0].set_reshard_after_forward(False)
            model.set_gradient_divide_factor(3)
            model.set_force_sum_reduction_for_comms(True)
        loss = (model(x) - y).square().mean()
        loss.backward()
        harness.strike(6 * epoch + i, "optimizer")
        for opt in optimizers:
            opt.step()
        model.zero_grad()
        for average, each in zip(averages, model.parameters(), strict=True):
            average.lerp_(each.detach(), 0.1)
        harness.end_step(6 * epoch + i, loss.item())
harness.note("final", sums=[each.full_tensor().sum().item() for each in (*averages, *model.parameters())])
harness.finish()
