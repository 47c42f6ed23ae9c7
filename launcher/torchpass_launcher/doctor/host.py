"""The checks that each host needs for itself: torch, hardware, memory and directories."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from torchpass_hpc.wire import shared_memory
from torchpass_launcher.agent import memory_use
from torchpass_launcher.agent.resources import filesystem_of
from torchpass_launcher.config.settings import HealthSettings, Settings
from torchpass_launcher.doctor.findings import Finding, error, note, ok, warning
from torchpass_launcher.health.gpus import NO_DRIVER
from torchpass_launcher.health.watcher import Watcher
from torchpass_launcher.wording import size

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
    build["nccl"] = ".".join(map(str, nccl.version()))
    build["obstacle"], build["obstacle_to_abort"] = nccl.obstacle(), nccl.obstacle_to_abort()
print()
print(json.dumps(build))
"""
_SLACK = 2.0

_SHM = "/dev/shm"
_LITTLE = 2**30
_LOCAL = ("tmpfs", "ramfs", "overlay", "ext2", "ext3", "ext4", "xfs", "btrfs", "zfs")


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
        fix = "For live swaps use NCCL 2.26.2 or later but not 2.28.3 to 2.28.8, without torchcomms."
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


def check_memory(env: Mapping[str, str]) -> Iterator[Finding]:
    try:
        os.close(shared_memory.create())
    except OSError as failure:
        text = f"snapshots cannot be kept: memfd_create fails ({failure.strerror})"
        yield error("memory", text, "Allow that call in the container's or the sandbox's policy.")
    else:
        limit = size(memory_use.least_of(memory_use.limits(env)))
        yield ok("memory", f"shared memory works; workers and snapshots have {limit} of memory between them")
    free = shutil.disk_usage(_SHM).free if os.access(_SHM, os.W_OK) else 0
    if free < _LITTLE:
        text = f"{_SHM} has {size(free)} free. Snapshots do not use it, but data loaders and NCCL do"
        yield warning("memory", text, "Clear it, or give the container more, as with --shm-size.")


def nearest_existing(directory: Path) -> Path:
    return next(each for each in (directory, *directory.parents) if os.path.lexists(each))


def check_directory(directory: Path, setting: str, guess_sharing: bool) -> Iterator[Finding]:
    """`setting` is what chooses the directory. Nothing is left in it, and it is not made."""
    existing = nearest_existing(directory)
    fix = f"Set {setting} to a directory that you can write to and that all nodes share"
    try:
        with tempfile.TemporaryDirectory(dir=existing, prefix=".torchpass-doctor-") as scratch:
            trial = Path(scratch, "trial")
            trial.touch(0o600)
            is_private, has_links = not trial.stat().st_mode & 0o077, _can_link(trial)
        free = shutil.disk_usage(existing).free
    except OSError as failure:
        yield error("storage", f"cannot write to {directory} ({failure.strerror})", f"{fix}.")
        return
    kind = filesystem_of(existing)
    if not has_links:
        yield error(
            "storage", f"{directory} is on {kind}, which has no hard links", f"{fix}, with POSIX links."
        )
    elif not is_private:
        text = f"{directory} is on {kind}, which ignores file modes, so others could read the job's secret"
        yield error("storage", text, f"{fix}, with POSIX modes.")
    elif guess_sharing and kind in _LOCAL:
        text = f"{directory} is on {kind}, which other nodes see only if this host exports it"
        yield warning("storage", text, f"{fix}. In an allocation, the doctor tries it.")
    elif free < _LITTLE:
        text = f"{directory} has {size(free)} free, and a requeue writes the whole state"
        yield warning("storage", text, "Make room, or set snapshots.directory.")
    else:
        yield ok("storage", f"{directory} can be written to: {kind}, {size(free)} free")


def _can_link(path: Path) -> bool:
    with suppress(OSError):
        os.link(path, path.with_name("link"))
        return True
    return False
