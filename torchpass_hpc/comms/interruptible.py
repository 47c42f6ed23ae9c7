"""Ends a gloo operation whose message was cut in the middle.

Gloo never does, not even when its socket is shut down. So a small C library notes each wait inside gloo, and
makes it time out on demand. A healthy collective runs no Python for this, and no further thread.
"""

import ctypes

import torch.distributed as dist

from torchpass_hpc.comms.errors import ABANDONED
from torchpass_hpc.wire import guard_library

_native: ctypes.CDLL | None = None
_is_given_up = False


def install() -> bool:
    """False if the library has not been built, or does not fit this torch."""
    global _native
    if _native:
        return True
    try:
        native = ctypes.CDLL(str(guard_library.path("comms")))
    except OSError:
        return False
    native.tp_wrap_waits.restype = native.tp_is_waiting.restype = ctypes.c_bool
    _native = native if native.tp_wrap_waits() else None
    return _native is not None


def give_up() -> None:
    """Until `resume`, every gloo operation that has to wait for a peer fails."""
    _set_given_up(True)


def resume() -> None:
    _set_given_up(False)


def raise_if_given_up() -> None:
    if _is_given_up:
        raise dist.DistBackendError(ABANDONED)


def is_waiting() -> bool:
    """Whether any gloo operation is waiting for a peer."""
    return bool(_native and _native.tp_is_waiting())


def _set_given_up(value: bool) -> None:
    global _is_given_up
    _is_given_up = value
    if _native:
        _native.tp_set_given_up(value)
