"""An ordinary script that saves every ten steps. TEST_FEATURES says how it starts, and when it dies.

`killed_at_N` strikes once for each time that it is named.
"""

import atexit
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import torch
import torch.distributed as dist

RANK = int(os.environ["RANK"])
FEATURES = os.environ.get("TEST_FEATURES", "").split()
OUT = Path("out")
CHECKPOINT = OUT / "last.pt"


def say(text):
    os.write(1, f"{text}\n".encode())


def strike(moment):
    struck = len(list(Path().glob(f"struck-{moment}-*")))
    if RANK == 1 and struck < FEATURES.count(f"killed_at_{moment}"):
        os.mkdir(f"struck-{moment}-{struck}")
        if "stalls" in FEATURES:  # For the test to take its node away.
            say("stalled")
            time.sleep(3600)
        os.kill(os.getpid(), signal.SIGKILL)


dist.init_process_group("gloo")
say(f"set-up {RANK}")
if RANK == 0:
    if "clears" in FEATURES:
        shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir(exist_ok=True)
    (OUT / "config.json").write_text(json.dumps({"has_checkpoint": CHECKPOINT.exists()}))
    (OUT / f"log.{len(list(OUT.glob('log.*')))}").touch()
    echo = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
dist.barrier()
torch.manual_seed(0)
net, first = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1)), [0]
if RANK == 0 and CHECKPOINT.exists():
    assert "cannot_resume" not in FEATURES, "the checkpoint is not to my liking"
    saved = torch.load(CHECKPOINT)  # Some scripts only want to know the best loss so far.
    if "resumes" in FEATURES:
        net.load_state_dict(saved["model"])
        first = [saved["step"] + 1]
dist.broadcast_object_list(first)
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), 0.05)
atexit.register(strike, "exit")

for step in range(first[0], 35):
    say(f"step {step}")
    torch.manual_seed(2 * step + RANK)
    model(torch.randn(4, 8)).sub(1).square().mean().backward()
    strike(step)
    optimizer.step()
    optimizer.zero_grad()
    if RANK == 0 and step % 10 == 9:
        torch.save({"step": step, "model": net.state_dict()}, CHECKPOINT)

if RANK == 0:
    echo.communicate(f"result {net[1].weight.tolist()}\n".encode())
dist.barrier()
if "killed_at_end" in FEATURES:  # Not while the other rank may still be in the barrier.
    Path(f"passed{RANK}").touch()
    while not os.path.exists("passed0"):
        time.sleep(0.02)
    strike("end")
dist.destroy_process_group()
