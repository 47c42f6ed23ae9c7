"""Routes collectives through a handler, including those that torch issues from C++.

It works at the dispatcher, and is there only while a handler is set.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from torchpass_hpc.refusal import CollectiveRefused

OPERATIONS = (
    *("allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_", "gather_", "scatter_"),
    *("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    *("alltoall_", "alltoall_base_", "barrier", "monitored_barrier_", "send", "recv_", "recv_any_source_"),
    *(name for name in ("gather_into_tensor_",) if hasattr(torch.ops.c10d, name)),  # From 2.14.
)
_NO_OUTPUT = ("barrier", "monitored_barrier_", "send")


@dataclass
class Call:
    name: str
    arguments: dict[str, Any]
    run: Callable[[], dist.Work | None]
    """Issues the real collective."""

    @property
    def group(self) -> dist.ProcessGroup:
        return dist.ProcessGroup.unbox(self.arguments["process_group"])

    @functools.cached_property
    def tensors(self) -> list[torch.Tensor]:
        return list(_tensors_in(self.arguments.values()))

    @property
    def outputs(self) -> list[torch.Tensor]:
        return [] if self.name in _NO_OUTPUT else list(_tensors_in([next(iter(self.arguments.values()))]))

    def finished(self) -> dist.Work:
        """A handle for a collective that was never issued."""
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        future.set_result(self.outputs)
        work: dist.Work = torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]
        return work


Handler = Callable[[Call], dist.Work | None]

_handlers: list[Handler] = []
_forbidding: list[int] = []
_library: torch.library.Library | None = None


def push(handler: Handler) -> None:
    """The latest handler alone gets the calls."""
    global _library
    _handlers.append(handler)
    if _library is None:
        _library = torch.library.Library("c10d", "IMPL")
        for name in OPERATIONS:
            _library.impl(name, _kernel(name), "BackendSelect", with_keyset=True)


def remove(handler: Handler) -> None:
    global _library
    _handlers.remove(handler)
    if _library and not _handlers:
        _library._destroy()
        _library = None


@contextmanager
def handling(handler: Handler) -> Iterator[None]:
    """For this thread's collectives alone."""
    thread = threading.get_ident()

    def on_this_thread(call: Call) -> dist.Work | None:
        return handler(call) if threading.get_ident() == thread else call.run()

    push(on_this_thread)
    try:
        yield
    finally:
        remove(on_this_thread)


def forbid(call: Call) -> None:
    """For code that runs on some ranks only, where a collective would hang."""
    _refuse(call.name.strip("_"))


@contextmanager
def forbidden() -> Iterator[None]:
    _forbidding.append(threading.get_ident())
    try:
        with handling(forbid):
            yield
    finally:
        _forbidding.remove(threading.get_ident())


def refuse_if_forbidden(collective: str) -> None:
    if threading.get_ident() in _forbidding:
        _refuse(collective)


def _refuse(collective: str) -> None:
    raise CollectiveRefused(
        f"it calls a collective ({collective}), and only the moving ranks run it; "
        "register this rank's own objects instead, as in tp.register(model=model, optimizer=optimizer)"
    )


def _tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors_in(value)


def _kernel(name: str) -> Callable[..., Any]:
    operation = getattr(torch.ops.c10d, name).default
    names = [argument.name for argument in operation._schema.arguments]
    returns = len(operation._schema.returns)

    def kernel(keys: Any, *args: Any) -> Any:
        issued: list[tuple[Any, dist.Work | None]] = []

        def run() -> dist.Work | None:
            result = operation.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args)
            # NCCL gives no handle for a call that is not asynchronous.
            work = dist.Work.unbox(result[-1] if returns == 2 else result) if returns else None
            issued.append((result, work))
            return work

        call = Call(name, dict(zip(names, args, strict=False)), run)
        is_handled = _handlers and not any(tensor.is_meta for tensor in call.tensors)
        work = _handlers[-1](call) if is_handled else run()
        if issued and work is issued[0][1]:
            return issued[0][0]
        if work is None or not returns:
            return None
        return (args[0], work.boxed()) if returns == 2 else work.boxed()

    # Once the compiler is loaded, it would otherwise try to compile this at a graph break.
    return torch.compiler.disable(kernel) if "torch._dynamo" in sys.modules else kernel
