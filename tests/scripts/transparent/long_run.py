"""A trainer in TorchTitan's manner. It logs a digest of its whole weights after each step.

Its steps take TEST_STEP_SECONDS for as long as there is no file `hurry`.
"""

import hashlib
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.head = nn.Linear(6, 8), nn.Linear(8, 6), nn.Linear(6, 5)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("scale", torch.ones(5), persistent=False)

    def forward(self, x):
        self.calls += 1
        return self.head(self.down(self.up(x).tanh())) * self.scale


def digest(state_dict):
    whole = {
        key: each.full_tensor() if hasattr(each, "full_tensor") else each for key, each in state_dict.items()
    }
    return hashlib.sha256(repr({key: each.tolist() for key, each in whole.items()}).encode()).hexdigest()


class Trainer:
    def __init__(self, layout, steps):
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        self.steps, self.step, self.rank = steps, 0, dist.get_rank()
        self.net = self.model = Net()
        if layout == "ddp":
            self.teacher = Net()
            self.model = nn.parallel.DistributedDataParallel(self.net)
        elif layout == "fsdp2":
            fully_shard(self.net, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        else:
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
            parallelize_module(self.net, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
            fully_shard(self.net, mesh=mesh["dp"])
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01, foreach=False)
        self.data = torch.Generator().manual_seed(self.rank // 2 if layout == "2d" else self.rank)

    def train(self):
        while self.step < self.steps:
            self.optimizer.zero_grad()
            x = torch.randn(4, 6, generator=self.data)
            loss = (self.model(x) - x[:, :5]).square().mean()
            loss.backward()
            self.optimizer.step()
            self.step += 1
            line = f"{self.step} {loss.item().hex()} {digest(self.net.state_dict())}\n"
            with open(f"losses{self.rank}.log", "a") as log:
                log.write(line)
            if self.rank == 0:
                print("step", line, end="", flush=True)
            if not Path("hurry").exists():
                time.sleep(float(os.environ["TEST_STEP_SECONDS"]))


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))
    from gloo_threads import wait_for_gloo_to_rest

    Trainer(sys.argv[1], int(sys.argv[2])).train()
    dist.barrier()
    wait_for_gloo_to_rest()
    dist.destroy_process_group()
