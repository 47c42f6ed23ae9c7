"""Tells the exceptions by which hardware fails from the script's own.

The GPU's own state decides first, then where the exception was raised, and its text last.
"""

import dis
import os
import re
import traceback
from collections.abc import Callable
from types import TracebackType

import torch
import torch.distributed as dist

from torchpass_hpc.wire.messages import FaultKind

ABANDONED = "the collective is abandoned, since a rank has failed"

_TORCH = os.path.dirname(torch.__file__)
_HERE = os.path.dirname(__file__)
_GROUPS = (f"{_TORCH}/distributed/distributed_c10d.py", f"{_HERE}/groups.py", f"{_HERE}/links.py")
_COLLECTIVES = (
    *(f"{_TORCH}/{part}" for part in ("distributed/", "autograd/", "nn/parallel/", "futures/", "_ops.py")),
    f"{_HERE}/",
)
_STORES = f"{_HERE}/stores.py"
_RAISE = dis.opmap["RAISE_VARARGS"]

_SCRIPTS_OWN = re.compile(
    r"out of memory|device-side assert triggered|invalid usage|invalid argument|in DataLoader worker",
    re.IGNORECASE,
)
_PASSING = re.compile(r"out of memory|captur", re.IGNORECASE)
_HARDWARE = re.compile(
    r"uncorrectable|illegal (memory access|instruction)|misaligned address|launch (failure|timed out)"
    r"|hardware stack|peer GPU memory|busy or unavailable|CUDA (driver )?error: unknown error"
    r"|CU(BLAS|DNN)_STATUS_(EXECUTION|INTERNAL)|function failed to launch on the GPU",
    re.IGNORECASE,
)
_FROM_GPU = re.compile(r"(CUDA|CUDA driver|HIP|cuBLAS|cuDNN) error|Triton Error \[|_STATUS_", re.IGNORECASE)
_TIMEOUT = re.compile(
    r"Timed out waiting|Watchdog caught collective|Application timeout|NCCL (operation timed out|timeout)",
    re.IGNORECASE,
)
_CONNECTION = re.compile(r"Connection (closed|reset) by peer", re.IGNORECASE)
_BACKEND = re.compile(
    r"gloo/transport|caused pair closure|nccl(System|Remote)Error"
    r"|NCCL (error|communicator|timeout|Last Error|operation (timed out|failed))|" + ABANDONED,
    re.IGNORECASE,
)

is_aborted: Callable[[], bool] = bool
"""Whether this rank has been ordered to abort. The runtime sets it."""


def classify(error: BaseException | None) -> FaultKind | None:
    """None for the script's own. Follows the chain of causes, since frameworks wrap what they catch."""
    if isinstance(error, Exception) and (lasting := _lasting_gpu_error()):
        # After an index out of range, say, any library reports a failure of its own.
        return None if "device-side assert triggered" in lasting else "device"
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if type(error).__name__ == "CheckpointException":
            # These may come from another rank, with a summary in place of the traceback.
            failures = vars(error)["_failures"].values()
            kinds = (_kind(failure, [frame.filename for frame in stack]) for failure, stack in failures)
            return next(filter(None, kinds), None)
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
        if kind := _kind(error, files):
            return kind
        error = error.__cause__ or (error.__context__ if isinstance(error, Exception) else None)
    return None


def _kind(error: BaseException, files: list[str]) -> FaultKind | None:
    """`files` are those of its traceback."""
    if not isinstance(error, RuntimeError) or _SCRIPTS_OWN.search(text := str(error)):
        return None
    is_from_collective = bool(files) and files[-1].startswith(_COLLECTIVES) and files[-1] != _STORES
    is_from_torch = is_from_collective or _is_from_native_code(error.__traceback__)
    if isinstance(error, dist.DistStoreError | dist.DistNetworkError):
        # The script may have a store of its own, on another service.
        is_fault = is_aborted() or any(file in _GROUPS for file in files)
    elif isinstance(error, dist.DistError):
        is_fault = True
    elif is_from_collective or is_aborted():
        is_fault = any(pattern.search(text) for pattern in (_TIMEOUT, _CONNECTION, _BACKEND))
    else:  # `work.wait()` fails in the script's own frame, and many backends' errors have no type.
        is_fault = is_from_torch and bool(_BACKEND.search(text))
    if is_fault:
        return "hang" if _TIMEOUT.search(text) else "communication"
    is_from_gpu = isinstance(error, torch.AcceleratorError) or (is_from_torch and _FROM_GPU.search(text))
    return "device" if is_from_gpu and _HARDWARE.search(text) else None


def _lasting_gpu_error() -> str:
    """After a fault every call fails with it, until the process ends. This one never waits."""
    try:
        for device in range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ():
            if torch.cuda.memory_reserved(device):  # On any other, asking would make a context.
                torch.cuda.current_stream(device).query()
    except RuntimeError as error:
        return "" if _PASSING.search(str(error)) else str(error)
    return ""


def _is_from_native_code(trace: TracebackType | None) -> bool:
    """As opposed to a `raise` statement."""
    while trace and trace.tb_next:
        trace = trace.tb_next
    return trace is not None and trace.tb_frame.f_code.co_code[trace.tb_lasti] != _RAISE
