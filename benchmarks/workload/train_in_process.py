"""nvidia-resiliency-ext's in-process restart: two ranks train, and the other processes are warm spares."""

import gc
import importlib
import os
from datetime import timedelta

import gpt
import harness
import torch.distributed as dist
from harness import ARGS
from nvidia_resiliency_ext import inprocess

_POLL = timedelta(milliseconds=100)
_FIRST_PORT = int(os.environ["MASTER_PORT"])


@inprocess.Wrapper(
    rank_assignment=inprocess.Compose(
        inprocess.rank_assignment.MaxActiveWorldSize(2), inprocess.rank_assignment.FillGaps()
    ),
    monitor_thread_interval=_POLL,
    monitor_process_interval=_POLL,
    progress_watchdog_interval=_POLL,
    last_call_wait=_POLL / 10,
)
def train(call: inprocess.CallWrapper = None) -> None:
    os.environ["MASTER_PORT"] = str(_FIRST_PORT + 1 + call.iteration)
    dist.init_process_group("gloo")
    rank, net = dist.get_rank(), gpt.GPT(ARGS.width, ARGS.layers)
    model = harness.parallelise(net, init_sync=False)
    optimizer = gpt.optimizer_for(model)
    for step in range(harness.resume(net, optimizer), ARGS.steps):
        loss = model(gpt.batch(step, rank, ARGS.tokens))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        harness.end_step(step, rank, net, optimizer, loss=loss.item())
    harness.finish(rank, net)
    dist.destroy_process_group()


def warm_up() -> None:
    """A spare has made every import and run every kernel, and a restart's collections skip those objects."""
    model = gpt.GPT(ARGS.width, ARGS.layers)
    model(gpt.batch(0, 0, ARGS.tokens)).backward()
    gpt.optimizer_for(model).step()
    if ARGS.layout != "ddp":
        importlib.import_module("torch.distributed.fsdp")
    gc.freeze()


if __name__ == "__main__":
    warm_up()
    train()
