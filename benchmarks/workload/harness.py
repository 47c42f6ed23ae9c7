"""What the training scripts share: their arguments, the journal that is measured, and checkpoints."""

import argparse
import json
import os
import socket
import sys
import time
from pathlib import Path

import gpt
import torch
import torch.distributed as dist

_parser = argparse.ArgumentParser()
_parser.add_argument("--out", type=Path, required=True)
_parser.add_argument("--layout", choices=["ddp", "hsdp", "fsdp2"], required=True)
_parser.add_argument("--width", type=int, required=True)
_parser.add_argument("--layers", type=int, required=True)
_parser.add_argument("--tokens", type=int, required=True, help="of one rank, in one step")
_parser.add_argument("--steps", type=int, required=True)
_parser.add_argument("--save-every", type=int, required=True, help="0: never")
_parser.add_argument("--takes-turns", type=int, required=True, help="1: wait where the file `until` says")
_parser.add_argument("--history", type=int, required=True, help="entries that a list gains in each step")
ARGS = _parser.parse_args()

_CHECKPOINT = ARGS.out / "checkpoint.pt"


def parallelise(net: gpt.GPT, **ddp_options: bool) -> torch.nn.Module:
    if ARGS.layout == "ddp":
        return torch.nn.parallel.DistributedDataParallel(net, **ddp_options)
    from torch.distributed.fsdp import fully_shard

    size, per_node = dist.get_world_size(), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    shape = {"replicate": size // per_node, "shard": per_node} if ARGS.layout == "hsdp" else {"shard": size}
    mesh = dist.init_device_mesh("cpu", tuple(shape.values()), mesh_dim_names=tuple(shape))
    for module in (*net.blocks, net):
        fully_shard(module, mesh=mesh)
    return net


def note(kind: str, rank: int, **details: object) -> None:
    entry = {
        "kind": kind,
        "time": time.time(),
        "rank": rank,
        "node": socket.gethostname(),
        "pid": os.getpid(),
    }
    with open(ARGS.out / "journal.jsonl", "a") as journal:
        journal.write(json.dumps(entry | details) + "\n")


def wait_for_turn(step: int, rank: int, optimizer: torch.optim.Optimizer) -> None:
    """Before the boundary of `step`, so that a turn pays for its own snapshots and for no others."""
    if not ARGS.takes_turns:
        return
    until = int((ARGS.out / "until").read_text())
    if until <= step < ARGS.steps and not (step and _must_go_on(step, until)):
        held = [each for parameter, state in optimizer.state.items() for each in (parameter, *state.values())]
        state_bytes = sum(gpt.local(each).nbytes for each in held)
        note("waiting", rank, step=step, state_bytes=state_bytes, store_port=os.environ["MASTER_PORT"])
        with open(ARGS.out / f"turn{rank}", "rb", buffering=0) as turns:
            turns.read(1)


def _must_go_on(step: int, until: int) -> bool:
    """A copy must not cross in another job's time, nor a wait pass for what a snapshot has cost a step."""
    latest, is_sending = _snapshots()
    votes = torch.tensor([is_sending or (step == until and latest == step - 1)], dtype=torch.int)
    dist.all_reduce(votes)
    return bool(votes)


def _snapshots() -> tuple[int | None, bool]:
    """Under `--snapshot-every auto`: the step of the latest full one, and whether it is still on its way."""
    attach = sys.modules.get("torchpass_hpc.attach")
    runtime = attach.runtime() if attach else None
    rounds = runtime._worker.snapshotter.rounds if runtime else None
    latest = rounds.latest if rounds else None
    return (latest[1], rounds.is_sending) if latest else (None, False)


def end_step(
    step: int, rank: int, model: torch.nn.Module, optimizer: torch.optim.Optimizer, **details
) -> None:
    latest, is_sending = _snapshots()
    note("step", rank, step=step, snapshot=latest, is_sending=is_sending, **details)
    if ARGS.save_every and (step + 1) % ARGS.save_every == 0 and (rank == 0 or ARGS.layout != "ddp"):
        began, draft = time.perf_counter(), ARGS.out / f"draft-{socket.gethostname()}-{os.getpid()}.pt"
        if ARGS.layout == "ddp":
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        else:
            state = {"shards": [_shards(parameter, optimizer) for parameter in model.parameters()]}
        torch.save(state | {"next": step + 1}, draft)
        os.replace(draft, _checkpoint())
        note("saved", rank, step=step, seconds=time.perf_counter() - began)


def _shards(parameter: torch.Tensor, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    held = {"weights": parameter, **optimizer.state[parameter]}
    return {name: gpt.local(each).detach() for name, each in held.items()}


def _checkpoint() -> Path:
    """Each rank saves its own shards, which is the cheapest that a peer could do."""
    return _CHECKPOINT if ARGS.layout == "ddp" else _CHECKPOINT.with_stem(f"shards-{dist.get_rank()}")


def resume(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Returns the first step to run."""
    if not _checkpoint().exists():
        return 0
    saved = torch.load(_checkpoint(), mmap=True)
    if ARGS.layout == "ddp":
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        return saved["next"]
    for parameter, shards in zip(model.parameters(), saved["shards"], strict=True):
        moments = {name: torch.empty_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = moments | {"step": torch.zeros(())}
        for name, tensor in _shards(parameter, optimizer).items():
            tensor.copy_(shards[name])
    return saved["next"]


def entries(step: int) -> list[float]:
    """What the script's history gains in that step."""
    return [step + each / ARGS.history for each in range(ARGS.history)]


def finish(rank: int, model: torch.nn.Module) -> None:
    note("final", rank, weights=gpt.checksum(model))
