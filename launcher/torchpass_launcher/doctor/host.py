"""The checks that each host needs for itself."""

import re
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping

import msgspec
from msgspec.structs import replace

from torchpass_launcher.config.settings import HealthSettings, Settings
from torchpass_launcher.doctor.findings import Finding, error, note, ok, warning
from torchpass_launcher.doctor.storage import check_memory
from torchpass_launcher.health.gpus import NO_DRIVER
from torchpass_launcher.health.watcher import Watcher

DEADLINE = 120.0

_OLDEST = (2, 10)
# The library's own rules say which NCCL can be rebuilt in place.
_PROBE = """
import sys
del sys.path[0]
import json, torch
build = {"torch": torch.__version__, "cuda": torch.version.cuda}
if torch.distributed.is_available() and torch.distributed.is_nccl_available():
    from torchpass_hpc.comms import nccl
    build["nccl"] = ".".join(map(str, torch.cuda.nccl.version()[:3]))
    build["obstacle"], build["obstacle_to_abort"] = nccl.obstacle(), nccl.obstacle_to_abort()
print()
print(json.dumps(build))
"""
_SLACK = 2.0


class Build(msgspec.Struct, frozen=True):
    torch: str
    cuda: str | None = None
    nccl: str | None = None
    obstacle: str = ""
    obstacle_to_abort: str = ""


def check_torch(env: Mapping[str, str]) -> Iterator[Finding]:
    """torch and NCCL, as a child process finds them."""
    fix = "Install torch 2.10 or later there. If the job runs in a container, run the doctor in it."
    try:
        child = subprocess.run(
            [sys.executable, "-W", "ignore", "-c", _PROBE],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=DEADLINE,
        )
        build = msgspec.json.decode(_last_line(child.stdout), type=Build)
    except subprocess.TimeoutExpired:
        text = f"importing torch and asking for its NCCL took over {DEADLINE:g} s"
        yield error("torch", text, f"Check the filesystem of {sys.prefix}, and that nvidia-smi answers.")
    except msgspec.DecodeError:
        cause = _last_line(child.stderr) or f"status {child.returncode}"
        yield error("torch", f"{sys.executable} cannot import torch ({cause})", fix)
    else:
        yield from judge(build)


def judge(build: Build) -> Iterator[Finding]:
    if tuple(map(int, re.findall(r"\d+", build.torch)[:2])) < _OLDEST:
        yield error("torch", f"torch {build.torch} is too old", "Install torch 2.10 or later.")
    else:
        yield ok("torch", f"torch {build.torch}" + (f", for CUDA {build.cuda}" if build.cuda else ""))
    if not build.nccl:
        yield note(
            "nccl", "this torch has no NCCL, so it trains with gloo only", "For GPUs, install a CUDA build."
        )
    elif build.obstacle:
        fix = (
            "For live swaps use torch's classic backend, with NCCL 2.26.2 or later but not 2.28.3 to 2.28.8."
        )
        yield warning("nccl", f"moves and failures will be warm restarts: {build.obstacle}", fix)
    else:
        yield ok("nccl", f"NCCL {build.nccl}")
        if build.obstacle_to_abort:
            text = (
                "on Hopper or later GPUs, a failure will be a warm restart, since NVLink SHARP may be in use"
            )
            yield note(
                "nccl", text, "For a live swap, export NCCL_NVLS_ENABLE=0. That changes the order of sums."
            )


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def check_host(settings: Settings, node: str, env: Mapping[str, str]) -> list[Finding]:
    return [*check_torch(env), *check_hardware(settings.health, node, env), *check_memory(env)]


def check_hardware(health: HealthSettings, node: str, env: Mapping[str, str]) -> Iterator[Finding]:
    """What the health watcher can see on this host, and what it sees at its first look.

    `node` is empty outside a job, where the site's checks do not apply. Call it once in a process.
    """
    looked = threading.Event()
    health = health if node else replace(health, checks=())
    watcher = Watcher(health, node or socket.gethostname(), env, looked.set)
    deadline = time.monotonic() + health.interval + watcher.patience + _SLACK
    watcher.start()
    while not watcher.has_looked() and looked.wait(deadline - time.monotonic()):
        looked.clear()

    if gpus := watcher.gpus:
        models = Counter(gpu.model or "GPU of an unknown model" for gpu in gpus)
        yield ok(
            "nvml", "NVML watches " + ", ".join(f"{number} x {model}" for model, number in models.items())
        )
    elif gpus is not None:
        yield note("nvml", "NVML works, and sees no GPU here", "Run the doctor in an allocation with GPUs.")
    for gap in watcher.gaps():
        if gap == NO_DRIVER and not (node and env.get("CUDA_VISIBLE_DEVICES")):
            yield note("nvml", gap, "To check the GPU nodes, run the doctor in an allocation of them.")
        elif gap.startswith("GPUs are"):
            fix = "Check that nvidia-smi works here. A container needs the driver's libraries mounted."
            yield warning("nvml", gap, fix)
        else:
            yield note("health", gap, "If that signal matters, cover it with a command in health.checks.")
    fix = "Tell the admins, and keep the node out of jobs with --exclude."
    yield from (warning("health", finding.text, fix) for finding in watcher.findings())
    for topic in watcher.suspected():
        yield warning("health", f"{topic} is bad at the first look, and would move ranks if that lasts", fix)
