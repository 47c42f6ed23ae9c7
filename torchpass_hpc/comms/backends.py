"""Puts new backends into a process group that already exists, and makes groups that have no peers yet.

torch's own `_reconfigure` cannot take the place of this. It meets its peers in the store on which the backend
was made, which a swap closes. It gives up the old connections, so a move could be neither prepared during
training nor cancelled. And an NCCL backend in that mode ends its kernels by itself at any error, which would
hand garbage to its peers. So that mode serves only for backends that never connect.
"""

import ctypes
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torchpass_hpc.comms import gloo, nccl

Backend = Any
Kinds = Mapping[str, str]
"""A backend's name for each type of device."""

_RELEASE_RESOURCES = "_ZN4c10d12ProcessGroup17release_resourcesEv"
_TYPES = {"gloo": dist.ProcessGroup.BackendType.GLOO, "nccl": dist.ProcessGroup.BackendType.NCCL}


def kinds_of(backend: str) -> Kinds:
    return dict(c10d.BackendConfig(c10d.Backend(backend)).get_device_backend_map())


def obstacle(kinds: Kinds) -> str:
    """Why such a group cannot get new backends in place; empty if it can."""
    if others := set(kinds.values()) - set(_TYPES):
        return (
            f"only gloo and NCCL groups are rebuilt in place, and the script uses {', '.join(sorted(others))}"
        )
    if dist.get_debug_level() == dist.DebugLevel.DETAIL:
        return "TORCH_DISTRIBUTED_DEBUG=DETAIL wraps every group"
    if os.environ.get("TORCH_DIST_INIT_BARRIER", "0") != "0":
        return "TORCH_DIST_INIT_BARRIER makes every new group wait on the store"
    if _release_resources() is None:
        return f"torch {torch.__version__} offers no way to empty a process group"
    return nccl.obstacle() if "nccl" in kinds.values() else ""


def held(group: dist.ProcessGroup, kinds: Kinds) -> dict[str, Backend]:
    return {kind: group._get_backend(torch.device(device)) for device, kind in kinds.items()}


def obstacle_in(group: dist.ProcessGroup, kinds: Kinds) -> str:
    """Which backend a name stands for depends on torch's release, its settings and its plug-ins."""
    for kind, backend in held(group, kinds).items():
        if not (nccl.is_known(backend) if kind == "nccl" else isinstance(backend, dist.ProcessGroupGloo)):
            return f"the script's {kind} backend is a {type(backend).__name__}, which is not rebuilt in place"
    return ""


def install(group: dist.ProcessGroup, kinds: Kinds, backends: Mapping[str, Backend]) -> None:
    """Registering a second backend of one type silently keeps the first, so the group is emptied before."""
    name, description = group.group_name, group.group_desc
    with _without_hooks(group):
        _release_resources()(ctypes.c_void_p(group._id()))  # type: ignore[attr-defined]
        _register(group, kinds, backends, name, description)


@contextmanager
def _without_hooks(group: dist.ProcessGroup) -> Iterator[None]:
    """Newer releases attach hooks to a group that are tied to its present backends.

    In 2.16 the flight recorder's holds a bare pointer to each, and follows it at every collective.
    """
    recorders = getattr(c10d._world, "pg_flight_recorder_hooks", {})
    if recorder := recorders.pop(group, None):
        recorder.remove()
    yield
    # torch itself attaches them to a group that it is still making.
    if group in c10d._world.pg_map and (health := getattr(c10d, "HealthCheckHook", None)):
        health.attach(group)
    if recorder:
        recorders[group] = type(recorder).attach(group)


@contextmanager
def unconnected() -> Iterator[None]:
    """Groups made inside reach no peer: neither by connecting, nor by splitting the default group."""
    default = dist.group.WORLD
    device = default.bound_device_id if default else None
    if default:
        default.bound_device_id = None
    try:
        with gloo.unconnected(), nccl.unconnected():
            yield
    finally:
        if default:
            default.bound_device_id = device


def unconnected_split(
    parent: dist.ProcessGroup, kinds: Kinds, members: Sequence[int], given: Mapping[str, Any]
) -> dist.ProcessGroup:
    """What `parent.split_group` would return to one of its `members`."""
    name, rank, size = given["group_name"], members.index(parent.rank()), len(members)
    timeout: timedelta = given["timeout"]
    group = dist.ProcessGroup(dist.PrefixStore(f"{name}/", c10d._get_process_group_store(parent)), rank, size)
    group._set_default_backend(_TYPES["nccl" if "nccl" in kinds.values() else "gloo"])
    backends = {}
    if "gloo" in kinds.values():
        with gloo.unconnected():
            backends["gloo"] = c10d.ProcessGroupGloo(dist.HashStore(), rank, size, timeout)
    if "nccl" in kinds.values():
        like = held(parent, kinds)["nccl"]
        backends["nccl"] = nccl.create_unconnected(name, members, parent.rank(), like, given.get("opts"))
        backends["nccl"].options._timeout = timeout
    _register(group, kinds, backends, name, given.get("group_desc") or "")
    return group


def _register(
    group: dist.ProcessGroup, kinds: Kinds, backends: Mapping[str, Backend], name: str, description: str
) -> None:
    for device, kind in kinds.items():
        group._register_backend(torch.device(device), _TYPES[kind], backends[kind])
    group._set_group_name(name)  # type: ignore[arg-type]
    group._set_group_desc(description)


@functools.cache
def _release_resources() -> Any:
    try:
        library = ctypes.PyDLL(os.path.join(os.path.dirname(torch.__file__), "lib", "libtorch_cpu.so"))
        function = getattr(library, _RELEASE_RESOURCES)
    except (OSError, AttributeError):
        return None
    function.restype = None
    return function
