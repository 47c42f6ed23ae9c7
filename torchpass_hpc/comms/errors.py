"""Tells the exceptions by which hardware fails from the script's own."""

import re

import torch.distributed as dist

from torchpass_hpc.wire.messages import FaultKind

ABANDONED = "the collective is abandoned, since a rank has failed"

_SCRIPTS_OWN = re.compile(r"out of memory|device-side assert|invalid usage|invalid argument", re.IGNORECASE)
_DEVICE = re.compile(
    r"CUDA (driver )?error|HIP error|CUBLAS_STATUS_(EXECUTION|INTERNAL)|CUDNN_STATUS_EXECUTION"
)
_TIMEOUT = re.compile(r"Timed out waiting|Watchdog caught collective|Application timeout", re.IGNORECASE)
_COMMUNICATION = re.compile(
    r"gloo/transport|Connection (closed|reset) by peer|NCCL (error|communicator)|nccl(System|Remote)Error|"
    + ABANDONED,
    re.IGNORECASE,
)


def classify(error: BaseException | None) -> FaultKind | None:
    """None for the script's own. Follows `raise ... from`, since frameworks wrap what they catch."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        text = str(error)
        if isinstance(error, RuntimeError) and not _SCRIPTS_OWN.search(text) and "DataLoader" not in text:
            if _TIMEOUT.search(text):
                return "hang"
            if isinstance(error, dist.DistError) or _COMMUNICATION.search(text):
                return "communication"
            if _DEVICE.search(text):
                return "device"
        if type(error).__name__ == "CheckpointException":
            failures = vars(error)["_failures"].values()
            return next(filter(None, (classify(failure) for failure, _ in failures)), None)
        error = error.__cause__
    return None
