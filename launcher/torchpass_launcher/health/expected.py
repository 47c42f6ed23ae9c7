"""Which GPUs a node should have, by all that is known without asking NVML."""

import itertools
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA = "0x10de"
_VGA = "0x0300"
_ACCELERATORS = ("0x0302", "0x0380", "0x1200")
"""PCI classes: 3D controllers, other display controllers and processing accelerators."""


def visible_names(env: Mapping[str, str]) -> list[str] | None:
    """None if all GPUs are visible. As for CUDA, an entry such as -1 or NoDevFiles ends the list."""
    if (visible := env.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    names = filter(None, map(str.strip, visible.split(",")))
    return list(itertools.takewhile(lambda name: name.isdecimal() or name[:4] in ("GPU-", "MIG-"), names))


def held_by_job(env: Mapping[str, str]) -> int:
    """The GPUs that Slurm has given the job on this node. 0 if the job hides them all."""
    if visible_names(env) == []:
        return 0
    if (count := env.get("SLURM_GPUS_ON_NODE", "")).isdecimal():
        return int(count)
    listed = env.get("SLURM_STEP_GPUS") or env.get("SLURM_JOB_GPUS")
    return len(listed.split(",")) if listed else 0


def has_nvidia_cards() -> bool | None:
    """By the PCI bus, which needs no driver. None if that shows no GPU of any make."""
    others = False
    for device in _PCI_DEVICES.glob("*"):
        with suppress(OSError):
            kind, vendor = ((device / name).read_text()[:6] for name in ("class", "vendor"))
            if vendor == _NVIDIA and kind in (_VGA, *_ACCELERATORS):
                return True
            others |= kind in _ACCELERATORS  # Every server has some VGA device.
    return False if others else None
