"""Trains a stack of blocks with HSDP: sharded within each node, and replicated across nodes."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torchpass_hpc as tp

WIDTH = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--output", default="checkpoint")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    shape = (dist.get_world_size() // per_node, per_node)
    mesh = init_device_mesh(device, shape, mesh_dim_names=("replicate", "shard"))

    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1)) for _ in range(2)]
    model = nn.Sequential(*blocks, nn.LayerNorm(WIDTH))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    torch.manual_seed(dist.get_rank())

    # The objects themselves, not a function that gathers: each rank carries its own shards.
    tp.register(model=model, optimizer=optimizer)

    for step in tp.steps(range(args.steps)):
        with tp.step():
            inputs = torch.randn(32, WIDTH, device=device)
            loss = nn.functional.mse_loss(model(inputs), inputs.roll(1, 1))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        if dist.get_rank() == 0 and step % 10 == 0:
            print(f"step {step} loss {loss.item():.9f}")

    dcp.save(model.state_dict(), checkpoint_id=args.output)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
