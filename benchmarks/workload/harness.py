"""What the training scripts share: their arguments, the journal that is measured, and checkpoints."""

import argparse
import json
import os
import socket
import time
from pathlib import Path

import gpt
import torch

_parser = argparse.ArgumentParser()
_parser.add_argument("--out", type=Path, required=True)
_parser.add_argument("--layout", choices=["ddp", "hsdp", "fsdp2"], required=True)
_parser.add_argument("--width", type=int, required=True)
_parser.add_argument("--layers", type=int, required=True)
_parser.add_argument("--tokens", type=int, required=True, help="of one rank, in one step")
_parser.add_argument("--steps", type=int, required=True)
_parser.add_argument("--save-every", type=int, required=True, help="0: never")
_parser.add_argument("--turn", type=int, required=True, help="wait for a turn every so many steps; 0: never")
_parser.add_argument("--bare-copy", action="store_true", help="of the state, at each step")
ARGS = _parser.parse_args()

_CHECKPOINT = ARGS.out / "checkpoint.pt"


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
    if ARGS.turn and step % ARGS.turn == 0 and int((ARGS.out / "until").read_text()) <= step < ARGS.steps:
        held = [each for parameter, state in optimizer.state.items() for each in (parameter, *state.values())]
        note("waiting", rank, step=step, state_bytes=sum(gpt.local(each).nbytes for each in held))
        with open(ARGS.out / f"turn{rank}", "rb", buffering=0) as turns:
            turns.read(1)


def end_step(
    step: int, rank: int, model: torch.nn.Module, optimizer: torch.optim.Optimizer, **details
) -> None:
    note("step", rank, step=step, **details)
    if ARGS.save_every and (step + 1) % ARGS.save_every == 0 and rank == 0:
        draft = ARGS.out / f"draft-{socket.gethostname()}-{os.getpid()}.pt"
        torch.save(
            {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "next": step + 1}, draft
        )
        os.replace(draft, _CHECKPOINT)
        note("saved", rank, step=step)


def resume(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Returns the first step to run."""
    if not _CHECKPOINT.exists():
        return 0
    saved = torch.load(_CHECKPOINT, mmap=True)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    return saved["next"]


def finish(rank: int, model: torch.nn.Module) -> None:
    note("final", rank, weights=gpt.checksum(model))
