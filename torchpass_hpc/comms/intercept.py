"""Routes collectives through a handler, including those that torch issues from C++.

It works at the dispatcher, and is there only while a handler is set: a step never pays for it.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from torchpass_hpc.refusal import Refusal

OPERATIONS = (
    *("allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_", "gather_", "scatter_"),
    *("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    *("alltoall_", "alltoall_base_", "barrier", "monitored_barrier_", "send", "recv_", "recv_any_source_"),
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

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, torch.Tensor)]

    @property
    def outputs(self) -> list[torch.Tensor]:
        return [] if self.name in _NO_OUTPUT else tree_leaves(next(iter(self.arguments.values())))

    def finished(self) -> dist.Work:
        """A handle for a collective that was never issued."""
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        future.set_result(self.outputs)
        work: dist.Work = torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]
        return work


Handler = Callable[[Call], dist.Work | None]

_handlers: list[Handler] = []
_library: torch.library.Library | None = None


def push(handler: Handler) -> None:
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
    raise Refusal(
        f"it calls a collective ({call.name.strip('_')}), and only the moving ranks run it; "
        "register this rank's own objects instead"
    )


def _kernel(name: str) -> Callable[..., Any]:
    operation = getattr(torch.ops.c10d, name).default
    names = [argument.name for argument in operation._schema.arguments]
    returns = len(operation._schema.returns)

    def kernel(keys: Any, *args: Any) -> Any:
        def redispatch() -> Any:
            return operation.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args)

        def run() -> dist.Work | None:
            result = redispatch()
            return dist.Work.unbox(result[-1] if returns == 2 else result) if returns else None

        call = Call(name, dict(zip(names, args, strict=False)), run)
        if not _handlers or any(tensor.is_meta for tensor in call.tensors):
            return redispatch()
        work = _handlers[-1](call)
        if work is None or not returns:
            return None
        return (args[0], work.boxed()) if returns == 2 else work.boxed()

    return kernel
