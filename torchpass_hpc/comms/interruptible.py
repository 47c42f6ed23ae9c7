"""Lets the script walk away from a gloo operation whose message was cut in the middle.

Gloo never ends such an operation, not even when its socket is shut down. So a helper thread waits for each
large one, and the script waits for the helper or for the order to give up. Small messages pass untouched.
"""

import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from torchpass_hpc.comms import intercept
from torchpass_hpc.comms.errors import ABANDONED

_LARGE_BYTES = 1 << 16
_GRACE = 0.05
"""For an operation that is not stuck to fail by itself, and so stop writing to the script's tensors."""
_NO_TIMEOUT = timedelta(0)


class InterruptibleCollectives:
    """A handler for all collectives. The script's thread calls it, and the aborting thread `give_up`."""

    def __init__(self) -> None:
        self._is_given_up = False
        # torch's handle does not keep the Python half of an operation alive, and may be waited for twice.
        self._open: dict[_Operation, None] = {}
        self._closed: deque[_Operation] = deque(maxlen=4096)
        self._abandoned: list[_Operation] = []

    def __call__(self, call: intercept.Call) -> dist.Work | None:
        self.raise_if_given_up()  # It could queue for ever behind a stuck one.
        work = call.run()
        # Waiting for a GPU's tensors orders the waiting thread's own stream.
        size = sum(tensor.nbytes for tensor in call.tensors if tensor.is_cpu and not tensor.is_sparse)
        if work is None or size < _LARGE_BYTES or call.name == "recv_any_source_":
            return work
        operation = _Operation(work, call.outputs, self._close)
        self._open[operation] = None
        if self._is_given_up:
            operation.settle(dist.DistBackendError(ABANDONED))
        return operation

    def raise_if_given_up(self) -> None:
        if self._is_given_up:
            raise dist.DistBackendError(ABANDONED)

    def tidy(self) -> None:
        """Lets go of the tensors of finished operations that nobody has waited for."""
        for operation in list(self._open):
            if operation.is_completed():
                operation.watch()
                self._close(operation)

    def give_up(self) -> None:
        """Blocks for a moment. Until `resume`, every collective raises."""
        self._is_given_up = True
        operations = list(self._open)
        for operation in operations:
            operation.watch()
        for operation in operations:
            if not operation.has_ended.wait(0 if self._abandoned else _GRACE):
                self._abandoned.append(operation)
                operation.settle(dist.DistBackendError(ABANDONED))

    def resume(self, old_backends: list[Any]) -> None:
        """Destroying a backend would wait for its stuck operations, so those keep it until they time out."""
        for operation in self._abandoned:
            if not operation.has_ended.is_set():
                operation.keeps = list(old_backends)
        self._is_given_up, self._open, self._abandoned = False, {}, []

    def _close(self, operation: "_Operation") -> None:
        if self._open.pop(operation, False) is None:
            self._closed.append(operation)
            operation.drop_tensors()


class _Operation(dist.Work):
    def __init__(
        self, work: dist.Work, outputs: list[torch.Tensor], close: Callable[["_Operation"], None]
    ) -> None:
        super().__init__()
        self.has_ended = threading.Event()
        self.keeps: list[Any] = []
        self._work: dist.Work | None = work
        self._outputs = [weakref.ref(output) for output in outputs]
        self._close = close
        self._guard = threading.Lock()
        # A bare lock, so that a waiting script shows as inside this module.
        self._unsettled = threading.Lock()
        self._unsettled.acquire()
        self._is_watched = self._is_settled = False
        self._error: BaseException | None = None
        self._future: torch.futures.Future[Any] | None = None

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        self.watch(timeout)
        with self._unsettled:
            self._close(self)
        if self._error:
            raise self._error
        return True

    def get_future(self) -> torch.futures.Future[Any]:
        with self._guard:
            future = self._future = self._future or torch.futures.Future()
            if self._is_settled:
                future, self._future = torch.futures.Future(), None
                self._complete(future)
        self.watch()
        # C++ sees an error only in a future that follows the one that was given it.
        return future.then(lambda done: done.value())

    def is_completed(self) -> bool:
        return self._is_settled or bool(self._work and self._work.is_completed())

    def result(self) -> list[torch.Tensor]:
        return [output for reference in self._outputs if (output := reference()) is not None]

    def watch(self, timeout: timedelta = _NO_TIMEOUT) -> None:
        with self._guard:
            was_watched, self._is_watched = self._is_watched, True
        if not was_watched:
            is_inference = torch.is_inference_mode_enabled()
            if self._work and self._work.is_completed():
                self._await(timeout, is_inference)
            else:
                _on_helper(lambda: self._await(timeout, is_inference))

    def settle(self, error: BaseException | None) -> None:
        with self._guard:
            if self._is_settled:
                return
            self._is_settled, self._error, future = True, error, self._future
        self._unsettled.release()
        if future:
            self._complete(future)
            self._close(self)

    def drop_tensors(self) -> None:
        self._work, self._future = None, None

    def _await(self, timeout: timedelta, is_inference: bool) -> None:
        error = None
        try:
            # Some operations copy their result as they are waited for.
            with torch.inference_mode(is_inference), torch.no_grad():
                if work := self._work:
                    work.wait(timeout)
        except Exception as raised:
            error = raised.with_traceback(None)
        self.has_ended.set()
        self.settle(error)

    def _complete(self, future: torch.futures.Future[Any]) -> None:
        if self._error:
            future.set_exception(self._error)
        else:
            future.set_result(self.result())


_idle: "deque[queue.SimpleQueue[Callable[[], None]]]" = deque()


def _on_helper(job: Callable[[], None]) -> None:
    """Not a ThreadPoolExecutor, whose stuck threads would keep the process from ending."""
    try:
        jobs = _idle.pop()
    except IndexError:
        jobs = queue.SimpleQueue()
        threading.Thread(target=_help, args=(jobs,), name="torchpass-wait", daemon=True).start()
    jobs.put(job)


def _help(jobs: "queue.SimpleQueue[Callable[[], None]]") -> None:
    while True:
        jobs.get()()
        _idle.append(jobs)
