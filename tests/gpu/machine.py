"""Describes the hardware and software for a result file, without naming the machine or its user."""

import hashlib
import os
import platform
import subprocess
from contextlib import suppress
from importlib import metadata

import psutil
import pynvml
import torch

from support.paths import ROOT
from torchpass_hpc.comms import nccl


def cores():
    return len(os.sched_getaffinity(0))


def describe(device):
    on_gpu = device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        raise SystemExit(
            f"torch {torch.__version__} finds no GPU. Name an interpreter with a CUDA build in PYTHON=, "
            "or try the cases on the CPU with DEVICE=cpu."
        )
    gpus = range(torch.cuda.device_count() if on_gpu else 0)
    return {
        "torchpass": {"version": metadata.version("torchpass-hpc"), "source": _source_checksum()},
        "hardware": {
            "gpus": [torch.cuda.get_device_name(index) for index in gpus],
            "processor": platform.machine(),
            "cores": cores(),
            "memory_gib": round(psutil.virtual_memory().total / 2**30),
        },
        "software": {
            "linux": platform.release().partition("-")[0],
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            **(_gpu_software() if on_gpu else {}),
        },
    }


def commit():
    """None outside a git checkout."""
    with suppress(OSError):
        command = ["git", "describe", "--always", "--dirty"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() or None
    return None


def _gpu_software():
    return {"cuda": torch.version.cuda, "nccl": ".".join(map(str, nccl.version())), "driver": _driver()}


def _driver():
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return pynvml.nvmlSystemGetDriverVersion()
    return None


def _source_checksum():
    found = (path for top in ("torchpass_hpc", "launcher") for path in (ROOT / top).rglob("*"))
    sources = sorted(path for path in found if path.suffix in (".py", ".c", ".h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
