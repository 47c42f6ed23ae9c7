"""Recognises the kinds of parallelism whose live objects this library cannot repair."""

import sys

_FIRST_STEP_COLLECTIVES = {
    "torch.distributed.pipelining": "pipeline stages exchange shapes in their first step",
}


def obstacle() -> str:
    """Why only a restart of all ranks is safe; empty if nothing is known to stand in the way."""
    return next((reason for module, reason in _FIRST_STEP_COLLECTIVES.items() if module in sys.modules), "")
