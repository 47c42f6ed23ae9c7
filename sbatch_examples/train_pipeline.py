"""Trains a pipeline with one stage on each rank, on the 1F1B schedule."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import torchpass_hpc as tp

WIDTH = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--output", default="stage")
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, stages = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1), nn.LayerNorm(WIDTH)).to(device)
    stage = PipelineStage(model, rank, stages, device)
    schedule = Schedule1F1B(stage, n_microbatches=stages, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    batches = torch.Generator().manual_seed(0)  # The first stage and the last draw the same.

    # The stage and the schedule need no line: they are repaired unasked.
    tp.register(model=model, optimizer=optimizer, batches=batches)

    for step in tp.steps(range(args.steps)):
        with tp.step():
            inputs, losses = torch.randn(8 * stages, WIDTH, generator=batches).to(device), []
            schedule.step(*([inputs] if stage.is_first else []), target=inputs.roll(1, 1), losses=losses)
            optimizer.step()
            optimizer.zero_grad()
        if stage.is_last and step % 10 == 0:
            print(f"step {step} loss {torch.stack(losses).mean().item():.9f}")

    torch.save(model.state_dict(), f"{args.output}{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
