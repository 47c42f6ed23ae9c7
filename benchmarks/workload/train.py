"""The script for torchrun, ft_launcher and torchpass-run."""

import os
import time

import gpt
import harness
import torch
import torch.distributed as dist
from bare_copy import BareCopy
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


def parallelise(net: gpt.GPT) -> torch.nn.Module:
    if ARGS.layout == "ddp":
        return torch.nn.parallel.DistributedDataParallel(net)
    from torch.distributed.fsdp import fully_shard

    size, per_node = dist.get_world_size(), int(os.environ["LOCAL_WORLD_SIZE"])
    shape = {"replicate": size // per_node, "shard": per_node} if ARGS.layout == "hsdp" else {"shard": size}
    mesh = dist.init_device_mesh("cpu", tuple(shape.values()), mesh_dim_names=tuple(shape))
    for module in (*net.blocks, net):
        fully_shard(module, mesh=mesh)
    return net


def main() -> None:
    connect()
    rank, net = dist.get_rank(), gpt.GPT(ARGS.width, ARGS.layers)
    model = parallelise(net)
    optimizer = gpt.optimizer_for(model)
    tp.register(model=model, optimizer=optimizer)
    first = 0 if tp.is_replacement() else harness.resume(net, optimizer)
    copy = BareCopy(optimizer, sends=ARGS.layout == "fsdp2") if ARGS.bare_copy else None
    harness.wait_for_turn(first, rank, optimizer)
    left_at = time.perf_counter()
    for step in tp.steps(range(first, ARGS.steps)):
        with tp.step():
            if copy:
                copy.take()
            boundary = time.perf_counter() - left_at
            loss = model(gpt.batch(step, rank, ARGS.tokens))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            aside = copy.wait() if copy else 0
            harness.end_step(step, rank, net, optimizer, loss=loss.item(), boundary=boundary, aside=aside)
            harness.wait_for_turn(step + 1, rank, optimizer)
            left_at = time.perf_counter()
    harness.finish(rank, net)
    dist.destroy_process_group()


main()
