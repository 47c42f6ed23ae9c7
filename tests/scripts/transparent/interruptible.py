"""A script with signal handlers, which brings about the trouble named in TEST_FEATURES, once each."""

import gc
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, by the optimizer, it would keep the process group for ever.

RANK = int(os.environ["RANK"])
FEATURES = os.environ.get("TEST_FEATURES", "").split()
RATE = float(os.environ.get("RATE", "0.1"))
requests = {"checkpoint": False, "stop": False}


def once(feature, rank):
    is_due = feature in FEATURES and rank == RANK and not os.path.exists(feature)
    if is_due:
        os.mkdir(feature)
    return is_due


def wait_until(condition):
    while not condition():
        time.sleep(0.02)


signal.signal(signal.SIGUSR1, lambda *_: requests.update(checkpoint=True))
signal.signal(signal.SIGTERM, lambda *_: requests.update(stop=True))
dist.init_process_group("gloo")
os.write(1, f"replacement {os.environ.get('TORCHPASS_REPLACEMENT', 0)}\n".encode())
dist.barrier()
if once("killed_in_setup", 1):
    os.kill(os.getpid(), signal.SIGKILL)
if "neighbour" in FEATURES:
    Path("ready").touch() if RANK == 0 else wait_until(Path("ready").exists)
    dist.barrier()
    if RANK == 0:
        Path("ready").unlink()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.5)

for step in range(40):
    if step == 5 and once("checkpoint", 1):
        signal.raise_signal(signal.SIGUSR1)
    if step == 22 and once("stop", 1):
        signal.raise_signal(signal.SIGTERM)
    if step == 22 and RATE == 0.1 and once("requeue", 0):
        os.system("scontrol requeue $SLURM_JOB_ID")
        wait_until(lambda: requests["stop"])
    if step in (8, 30) and once(f"killed_at_{step}", 1):
        os.kill(os.getpid(), signal.SIGKILL)
    model(torch.randn(4, 4) + RANK).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    requests["checkpoint"] = False
    if step % 10 == 9:
        votes = torch.tensor(int(requests["stop"]))
        dist.all_reduce(votes)
        if votes:
            break
else:
    os.write(1, f"result {RATE} {RANK} {model.module.weight.tolist()}\n".encode())
del model, optimizer  # A thread of gloo's that outlives the group's end can abort the exit.
gc.collect()
dist.destroy_process_group()
