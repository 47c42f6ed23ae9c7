"""The script for torchrun, ft_launcher and torchpass-run."""

import os
import time

import gpt
import harness
import torch.distributed as dist
from harness import ARGS

import torchpass_hpc as tp


def connect() -> None:
    """A launcher's store may outlive a restart, with the dead workers' addresses in it."""
    if restarts := int(os.environ["TORCHELASTIC_RESTART_COUNT"]):
        store, rank, size = next(dist.rendezvous("env://"))
        dist.init_process_group(
            "gloo", store=dist.PrefixStore(f"{restarts}", store), rank=rank, world_size=size
        )
    else:
        dist.init_process_group("gloo")


def main() -> None:
    connect()
    rank, net = dist.get_rank(), gpt.GPT(ARGS.width, ARGS.layers)
    model = harness.parallelise(net)
    optimizer = gpt.optimizer_for(model)
    tp.register(model=model, optimizer=optimizer)
    first = 0 if tp.is_replacement() else harness.resume(net, optimizer)
    history: list[float] = []
    harness.wait_for_turn(first, rank, optimizer)
    left_at = time.perf_counter()
    for step in tp.steps(range(first, ARGS.steps)):
        with tp.step():
            boundary = time.perf_counter() - left_at
            loss = model(gpt.batch(step, rank, ARGS.tokens))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            history += harness.entries(step)
            harness.end_step(step, rank, net, optimizer, loss=loss.item(), boundary=boundary)
            harness.wait_for_turn(step + 1, rank, optimizer)
            left_at = time.perf_counter()
    harness.finish(rank, net)
    dist.destroy_process_group()


main()
