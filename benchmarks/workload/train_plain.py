"""The same training without the library, for --transparent."""

import time

import gpt
import harness
import torch.distributed as dist
from harness import ARGS


def main() -> None:
    dist.init_process_group("gloo")
    rank, net = dist.get_rank(), gpt.GPT(ARGS.width, ARGS.layers)
    model = harness.parallelise(net)
    optimizer = gpt.optimizer_for(model)
    history: list[float] = []
    harness.wait_for_turn(0, rank, optimizer)
    left_at = time.perf_counter()
    for step in range(ARGS.steps):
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
