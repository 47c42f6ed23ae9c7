"""Shared by the tests' training scripts: writes down what a rank did, and lets a test pick a move's step."""

import hashlib
import json
import os
import re
import signal
import socket
import threading
import time
from pathlib import Path

import torch
from gloo_threads import wait_for_gloo_to_rest

import torchpass_hpc as tp
from torchpass_hpc import attach, guard

OUT = Path(os.environ["TEST_OUT"])
RANK = int(os.environ["RANK"])
FEATURES = set(os.environ.get("TEST_FEATURES", "").split())
HOLDS = [int(step) for step in os.environ.get("TEST_HOLDS", "").split()]
FAULTS = os.environ.get("TEST_FAULTS", "").split()
ERRORS = {
    "device": torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered"),
    "network": torch.distributed.DistBackendError("NCCL error: unhandled system error"),
    "bug": ZeroDivisionError("the script's own mistake"),
}

# The tests must see a step that runs twice, and a fault must not be taken back with it.
for name in (
    f"rank{RANK}.jsonl",
    *(f"struck{number}.{turn}" for number in range(len(FAULTS)) for turn in range(20)),
    *(f"held{number}.{RANK}" for number in range(len(HOLDS))),
):
    guard.unguarded(OUT / name)


def note(kind, **values):
    who = {"pid": os.getpid(), "host": socket.gethostname(), "replacement": tp.is_replacement()}
    with open(OUT / f"rank{RANK}.jsonl", "a") as file:
        file.write(json.dumps({"kind": kind, "who": who, **values}) + "\n")


def strike(step, place):
    """Carries out TEST_FAULTS: each is `rank:step:place:how`, then perhaps `:times`, by default once."""
    for number, fault in enumerate(FAULTS):
        rank, at_step, at_place, how, *times = fault.split(":")
        if (int(rank), int(at_step), at_place) == (RANK, step, place):
            struck = len(list(OUT.glob(f"struck{number}.*")))
            if struck < int(times[0] if times else 1):
                (OUT / f"struck{number}.{struck}").touch()
                _fail(how)


def _fail(how):
    if how.startswith("SIG"):
        os.kill(os.getpid(), signal.Signals[how])
    elif how == "mid_message":
        threading.Thread(target=_die_in_mid_message, args=(_bytes_written(),), daemon=True).start()
    elif how in ("dawdle", "stall"):
        time.sleep(15 if how == "dawdle" else 3600)
    else:
        raise ERRORS[how]


def _bytes_written():
    return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])


def _die_in_mid_message(before):
    """As soon as the step has begun to send something large."""
    while _bytes_written() < before + 100_000:
        time.sleep(0.0002)
    os.kill(os.getpid(), signal.SIGKILL)


def end_step(step, loss):
    """From each step in TEST_HOLDS on, goes no further than it takes to come to a pause, until let go."""
    note("step", step=step, loss=float(loss).hex())
    for number, first in enumerate(HOLDS):
        if step >= first:
            while not (OUT / f"go{number}").exists() and not _is_asked_to_stop():
                (OUT / f"held{number}.{RANK}").touch()
                time.sleep(0.02)


def finish(*modules):
    digest = hashlib.sha256()
    for module in modules:
        for tensor in module.state_dict().values():
            digest.update(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes())
    note("final", weights=digest.hexdigest(), next_draw=torch.rand(1).item())
    wait_for_gloo_to_rest()


def hold_checkpoint(step):
    """Keeps a checkpoint in flight for as long as the test has a file for it."""
    strike(step, "checkpoint")
    while (OUT / f"slow{step}").exists():
        time.sleep(0.02)


def _is_asked_to_stop():
    return attach.runtime().worker.mailbox._stop is not None
