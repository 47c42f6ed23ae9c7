"""Keeps the script from reading what an aborted NCCL collective leaves behind.

Such a collective raises nothing. It ends with garbage, on this rank and on its peers. So no rank aborts until
the script's thread is fenced on all of them. That is so in two places:

- It waits in this package, at the end of a step or to be parked.
- It is blocked in a native call inside a step, such as `loss.item()`. That call is made to raise when it
  returns, and so is every later read of a tensor.

A signal tells the second from a thread that runs, sleeps or waits for a lock, where Python answers at once.
The same signal's handler is the first code to run after the call. Python runs none after an operator, so the
conversions behind `if loss:` and `"%f" % loss` are turned into calls.
"""

import ctypes
import functools
import inspect
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import CodeType, FrameType
from typing import Any, Literal

import torch
import torch.distributed as dist

from torchpass_hpc import interrupts
from torchpass_hpc.comms.errors import ABANDONED
from torchpass_hpc.patching import patched
from torchpass_hpc.values.torch_internals import never_compile
from torchpass_hpc.wire import messages as m

Place = tuple[int, CodeType, int]
"""A frame's id, its code and its instruction. The frame itself would keep its tensors alive."""

SIGNAL = signal.SIGRTMIN + m.FENCE_SIGNAL_OFFSET

_AUTOGRAD = os.path.dirname(torch.autograd.__file__)
_TIME_TO_ANSWER = 0.2
_POLL_INTERVAL = 0.01
_CONVERSIONS = ("__bool__", "__float__", "__int__", "__index__", "__complex__")
_READERS = (
    *("item", "tolist", "numpy", "cpu", "to", "copy_", "untyped_storage", "__repr__", "__reduce_ex__"),
    "shape",  # That of `x[mask]` comes from the GPU.
    *_CONVERSIONS,
)


class ScriptFence:
    """The script's thread makes it, sets `stage` and calls `open`. The aborting thread calls the rest."""

    def __init__(self) -> None:
        self.stage: Literal["outside", "step", "waiting"] = "outside"
        self.is_closed = False
        self._script = threading.get_ident()
        self._is_asked = False
        self._blocked_at: Place | None = None
        self._patches = ExitStack()
        self._refuses_waits = False

    def install(self) -> None:
        """Only the main thread can. A script on another one is never found blocked, and is replaced."""
        with suppress(ValueError):
            signal.signal(SIGNAL, self._on_signal)
            for name in _CONVERSIONS:
                setattr(torch.Tensor, name, _called_from_python(getattr(torch.Tensor, name)))

    def place(self) -> Place | None:
        frame = sys._current_frames().get(self._script)
        return _place_of(frame) if frame else None

    def is_blocked(self) -> bool:
        """Whether the script's thread stays in one native call for a moment."""
        if signal.getsignal(SIGNAL) != self._on_signal:
            return False
        if not self._is_asked:
            self._is_asked = True
            signal.pthread_kill(self._script, SIGNAL)
        for _ in range(round(_TIME_TO_ANSWER / _POLL_INTERVAL)):
            time.sleep(_POLL_INTERVAL)
            if not self._is_asked:
                return False
        return True

    def try_to_close(self) -> bool:
        """Once the mailbox has the abort, so that a script which stops waiting cannot go on."""
        if self.stage == "step" and not self._refuses_waits:
            # torch aborts a communicator by itself if the script waits for an operation that has failed.
            self._refuses_waits = True
            self._refuse(dist.Work, "wait", lambda _: self.stage == "step")
        if not self.is_closed and (self.stage == "waiting" or (self.stage == "step" and self._interrupt())):
            self.is_closed = True
            for name in _READERS:
                self._refuse(torch.Tensor, name, self._may_be_garbage)
            if self._blocked_at and self._blocked_at[1].co_filename.startswith(_AUTOGRAD):
                _interrupt_hooks()
        return self.is_closed

    def open(self) -> None:
        """Before the state is restored."""
        self._patches.close()
        self.is_closed = self._refuses_waits = False
        self._blocked_at = None

    def _interrupt(self) -> bool:
        if not (self.is_blocked() and (place := self.place())):
            return False
        self._blocked_at = place
        if self._is_asked and self.stage == "step":
            return True
        self._blocked_at = None
        return False

    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        blocked_at, self._blocked_at, self._is_asked = self._blocked_at, None, False
        if not (blocked_at and frame and self.stage == "step"):
            return
        # If the call has raised by itself, or has ended a block, this would skip the cleaning up.
        is_cleaning_up = frame.f_code.co_name == "__exit__" or sys.exc_info()[1] is not None
        if _place_of(frame) == blocked_at or not is_cleaning_up:
            raise dist.DistBackendError(ABANDONED)

    def _may_be_garbage(self, tensor: torch.Tensor) -> bool:
        """The script's thread may also hold a copy on the host. Autograd runs hooks on another."""
        if threading.get_ident() == self._script:
            return self.stage == "step" or interrupts.is_in_handler()
        return self.stage == "step" and tensor.is_cuda

    def _refuse(self, holder: type, name: str, is_refused: Callable[[Any], bool]) -> None:
        stock: Any = getattr(holder, name)
        is_property = bool(inspect.isdatadescriptor(stock))
        if is_property:
            stock = stock.__get__

        @functools.wraps(stock)
        def refuse(instance: Any, *args: Any, **kwargs: Any) -> Any:
            if is_refused(instance):
                raise dist.DistBackendError(ABANDONED)
            return stock(instance, *args, **kwargs)

        self._patches.enter_context(patched(holder, name, property(refuse) if is_property else refuse))


def _called_from_python(conversion: Callable[[torch.Tensor], Any]) -> Callable[[torch.Tensor], Any]:
    @functools.wraps(conversion)
    def convert(tensor: torch.Tensor) -> Any:
        return conversion(tensor)

    never_compile(convert)
    return convert


def _interrupt_hooks() -> None:
    """A hook of the backward pass may be blocked in a read too, on a thread that gets no signal."""
    if before := _places_of_hooks():
        time.sleep(_TIME_TO_ANSWER)
        for thread, _ in before.items() & _places_of_hooks().items():
            error = ctypes.py_object(dist.DistBackendError)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), error)


def _places_of_hooks() -> dict[int, Place]:
    tops = sys._current_frames().items()
    return {thread: _place_of(top) for thread, top in tops if _name_of(thread).startswith(b"pt_autograd")}


def _name_of(thread: int) -> bytes:
    """The system's name for it. The GIL stays held, so the thread cannot end during the call."""
    name = ctypes.create_string_buffer(16)
    ctypes.PyDLL(None).pthread_getname_np(ctypes.c_ulong(thread), name, ctypes.c_size_t(len(name)))
    return name.value


def _place_of(frame: FrameType) -> Place:
    return id(frame), frame.f_code, frame.f_lasti
