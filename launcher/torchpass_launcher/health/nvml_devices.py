"""Finds the GPUs to watch, and those that are missing. Only the probing process may call it."""

import ctypes
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

import pynvml
from msgspec.structs import replace

from torchpass_launcher.health.expected import visible_names
from torchpass_launcher.health.readings import FABRIC_IS_READY, Brief, Fabric, Gpu
from torchpass_launcher.wording import count

UNSUPPORTED = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
)
_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_FABRIC_CALLS = (
    ("nvmlDeviceGetGpuFabricInfoV", "c_nvmlGpuFabricInfo_v3_t"),
    ("nvmlDeviceGetGpuFabricInfoV", "c_nvmlGpuFabricInfo_v2_t"),
    ("nvmlDeviceGetGpuFabricInfoV", "c_nvmlGpuFabricInfoV_t"),
    ("nvmlDeviceGetGpuFabricInfo", "c_nvmlGpuFabricInfo_t"),
)
"""The newest first. Each release of the binding, and each driver, has only some."""


class Unresolved(Exception):
    """Watching the wrong GPUs would be worse than watching none."""


class Devices:
    """The GPUs that this process may open, numbered from 0.

    They are found by index, because a search by UUID fails as soon as any GPU of the node is lost.
    """

    def __init__(self) -> None:
        self.handles: dict[str, Any] = {}
        """By UUID."""
        self._gpus: list[Gpu] = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                self._gpus.append(_describe(str(len(self._gpus)), handle))
                self.handles[self._gpus[-1].uuid] = handle
            except pynvml.NVMLError as error:
                if error.value in _LOST:
                    self._gpus.append(Gpu(str(len(self._gpus)), ""))
                elif error.value != pynvml.NVML_ERROR_NO_PERMISSION:  # The job's cgroup hides it.
                    raise

    def to_watch(self, env: Mapping[str, str], brief: Brief) -> tuple[Gpu, ...]:
        names = visible_names(env)
        gpus = self._all(brief.expected) if names is None else self._named(names, env, brief.expected)
        return tuple(gpu for gpu in gpus if not _is_ignored(gpu, brief))

    def _all(self, expected: int) -> Iterator[Gpu]:
        yield from self._gpus
        # Slurm counts each MIG instance as a GPU.
        if len(self._gpus) < expected and not any(gpu.is_split for gpu in self._gpus):
            yield self._missing(str(len(self._gpus)), f"Slurm counts {expected}")

    def _named(self, names: list[str], env: Mapping[str, str], expected: int) -> Iterator[Gpu]:
        """NVML ignores CUDA_VISIBLE_DEVICES, so its entries are resolved to UUIDs here."""
        # CUDA numbers the fastest first, and GPUs of one model as NVML does.
        models = {gpu.model for gpu in self._gpus if gpu.model}
        is_in_order = len(models) < 2 or env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        # A profile may name more GPUs than the job holds, or name some on a node that has none.
        is_overlong = expected <= min(len(names) - 1, len(self._gpus)) if expected else not self._gpus
        for name in names:
            if name.isdecimal() and not is_in_order:
                raise Unresolved("they are of several models. Set CUDA_DEVICE_ORDER=PCI_BUS_ID")
            matches = self._matching(name)
            if len(matches) > 1:
                raise Unresolved(f"CUDA_VISIBLE_DEVICES has {name}, which names no single GPU of this node")
            if matches:
                yield replace(matches[0], name=name)
            elif not is_overlong:
                yield self._missing(name, "CUDA_VISIBLE_DEVICES names it")

    def _matching(self, name: str) -> list[Gpu]:
        if name.isdecimal():
            return [gpu for gpu in self._gpus if int(gpu.name) == int(name)]
        uuid = self._parent_of(name) if name.startswith("MIG-") else name
        matches = [gpu for gpu in self._gpus if uuid and gpu.uuid.startswith(uuid)]
        # One that is off the bus no longer tells its UUID.
        return matches or [gpu for gpu in self._gpus if not gpu.uuid][:1]

    def _parent_of(self, instance: str) -> str:
        """The UUID of a MIG instance's GPU. Empty if none has it."""
        if instance.startswith("MIG-GPU-"):  # The older form names the GPU itself.
            return instance.removeprefix("MIG-").partition("/")[0]
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(instance)
            return str(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)))
        except pynvml.NVMLError as error:
            if error.value not in (*_LOST, pynvml.NVML_ERROR_NOT_FOUND):
                raise Unresolved(f"NVML does not tell which GPU has {instance} ({error})") from None
        return next((uuid for uuid, gpu in self.handles.items() if instance in _instances(gpu)), "")

    def _missing(self, name: str, witness: str) -> Gpu:
        return Gpu(name, "", absence=f"{witness}, and NVML finds {count(len(self._gpus), 'GPU')}")


def _is_ignored(gpu: Gpu, brief: Brief) -> bool:
    return any(fnmatchcase(word, each) for word in (gpu.uuid, gpu.model) if word for each in brief.ignored)


def _instances(handle: Any) -> Iterator[str]:
    with suppress(pynvml.NVMLError):
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with suppress(pynvml.NVMLError):  # Not every index is in use.
                yield pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index))


def _describe(name: str, handle: Any) -> Gpu:
    uuid, model = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
    domain, is_split = "", False
    with suppress(pynvml.NVMLError):
        domain = read_fabric(handle).domain
    with suppress(pynvml.NVMLError):
        is_split = pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    return Gpu(name, uuid, model, domain, is_split)


def read_fabric(handle: Any) -> Fabric:
    for call, struct in _FABRIC_CALLS:
        if not (hasattr(pynvml, call) and hasattr(pynvml, struct)):
            continue
        info = getattr(pynvml, struct)()
        try:
            getattr(pynvml, call)(handle, ctypes.byref(info))
        except pynvml.NVMLError as error:
            if error.value in UNSUPPORTED:
                continue
            raise
        is_ready = info.state == FABRIC_IS_READY
        # Older releases of the binding take this field for text, and decode it.
        cluster = bytes(info)[type(info).clusterUuid.offset :][: pynvml.NVML_GPU_FABRIC_UUID_LEN]
        has_failed = is_ready and info.status not in (0, pynvml.NVML_ERROR_NOT_SUPPORTED)
        return Fabric(
            info.state,
            str(pynvml.NVMLError(info.status)) if has_failed else "",
            getattr(info, "healthMask", 0),
            getattr(info, "healthSummary", 0),
            f"{cluster.hex()}.{info.cliqueId}" if is_ready and not info.status and any(cluster) else "",
        )
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
