"""Gives a rank's next process the same compiled kernels, and keeps compiling out of a move's pause.

A rank leaves with its agent the compiler's cache, each compiled model's first call, and how far its steps
grow the heap. Every later process of the rank loads the cache. One that joins live peers also touches that
much memory and repeats those calls. What they change is overwritten by the rank's state.
"""

import ctypes
import functools
import mmap
import weakref
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.hooks import RemovableHandle

from torchpass_hpc.comms import intercept
from torchpass_hpc.parallel import compiler_caches
from torchpass_hpc.parallel.compiler import Compiler
from torchpass_hpc.parallel.compiler_caches import Artifact, SeenShapes
from torchpass_hpc.refusal import Refusal, describe
from torchpass_hpc.snapshot.reader import SnapshotReader
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.stored import stored_as
from torchpass_hpc.values import digest
from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker.connection import AgentConnection, shorten
from torchpass_hpc.worker.state import WorkerState

_DDPS_OWN = ("allreduce_", "broadcast_")
_STEPS_TO_GROW = 2
_SLOWER = "a move's pause will include torch.compile's work"
_AFRESH = "torch.compile's cache cannot be carried, so a new node compiles and tunes its kernels afresh"

_CHUNK = 120 << 10
"""Small enough for malloc to take it from the heap, and not to map it."""
_LEAST = 8 << 20
_MOST = 256 << 20
"""After a failure the peers wait while it is touched."""
_POPULATE_WRITE = 23

_libc = ctypes.CDLL(None)
_libc.malloc.argtypes, _libc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
_libc.free.argtypes, _libc.free.restype = [ctypes.c_void_p], None
_libc.sbrk.argtypes, _libc.sbrk.restype = [ctypes.c_ssize_t], ctypes.c_size_t
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


@stored_as("model_call")
@dataclass
class ModelCall:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: dict[str, torch.dtype]


class WarmUp:
    """Notes the first calls in a running rank, and repeats them in a replacement, on the script's thread."""

    def __init__(self, connection: AgentConnection, state: WorkerState, shapes: SeenShapes) -> None:
        self._connection = connection
        self._state = state
        self._shapes = shapes
        self._compiler = Compiler()
        self._calls: dict[str, ModelCall] = {}
        self._inherited: list[Artifact] | None = None
        """The cache of the rank's earlier processes, once it is loaded. This one may not use all of it."""
        self._progress = (0, 0, 0)
        self._steps = self._top_after_setup = self._growth = 0
        if connection.warm_up:
            # No sooner, since the script may yet choose the cache's folder.
            compiler_caches.before_each_compilation(self._load_cache)

    def end_setup(self, is_manual_loop: bool) -> None:
        """In a script's own loop the state is already loaded, and a pipeline's first pass has peers."""
        self._load_cache()
        self._top_after_setup = _heap_top()
        is_repeatable = not (is_manual_loop or self._state.has_pipelines())
        models = self._compiler.models(self._state.modules()) if is_repeatable else {}
        if self._connection.warm_up and self._connection.welcome.origin == "live":
            try:
                self._precompile(SnapshotReader(self._connection.warm_up), models)
            except Exception as error:
                self._give_notice(_SLOWER, error)
        for name in models.keys() - self._calls.keys():
            hook = models[name].register_forward_pre_hook(_note, prepend=True, with_kwargs=True)
            _watched[models[name]] = (hook, functools.partial(self._calls.__setitem__, name))

    def at_boundary(self) -> None:
        progress, growth = compiler_caches.progress(), self._growth
        if self._steps == _STEPS_TO_GROW:
            growth = _worth_prefaulting(_heap_top() - self._top_after_setup)
        self._steps += 1
        if (progress, growth) == (self._progress, self._growth):
            return
        self._progress, self._growth = progress, growth
        try:
            with closing(SnapshotWriter()) as writer:
                writer.add(
                    "cache", [*dict.fromkeys([*(self._inherited or ()), *compiler_caches.artifacts()])]
                )
                writer.add("shapes", self._shapes.capture())
                writer.add("calls", self._calls)
                writer.add("growth", growth)
                self._connection.hand_over(writer, is_warm_up=True)
        except Exception as error:
            if any(progress):
                self._give_notice(_AFRESH, error)

    def _load_cache(self) -> None:
        if self._connection.warm_up and self._inherited is None:
            self._inherited = []
            try:
                compiler_caches.load(cache := SnapshotReader(self._connection.warm_up).load("cache"))
                self._inherited = cache
            except Exception as error:
                self._give_notice(_AFRESH, error)

    def _precompile(self, given: SnapshotReader, models: dict[str, torch.nn.Module]) -> None:
        _prefault_heap(given.load("growth"))
        if models:
            self._shapes.restore(given.load("shapes"))
        self._calls = given.load("calls")
        intercept.push(_answer)  # For all threads, since a GPU's backward pass has its own.
        try:
            with self._state.without_side_effects(is_audited=True):
                for name in (name for name in self._calls if name in models):
                    _repeat(models[name], self._calls[name])
        finally:
            intercept.remove(_answer)

    def _give_notice(self, effect: str, error: Exception) -> None:
        self._connection.send(m.Notice(shorten(f"{effect}: {describe(error)}"), topic=effect))


_watched: weakref.WeakKeyDictionary[torch.nn.Module, tuple[RemovableHandle, Callable[[ModelCall], None]]] = (
    weakref.WeakKeyDictionary()
)


def _note(model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A plain function, since the script may copy or pickle a model with its hooks."""
    if not torch.compiler.is_compiling() and torch.is_grad_enabled() and model in _watched:
        hook, keep = _watched.pop(model)
        hook.remove()
        devices = [each for each in ("cpu", "cuda") if torch.is_autocast_enabled(each)]
        with suppress(TypeError):
            autocast = {each: torch.get_autocast_dtype(each) for each in devices}
            keep(ModelCall(_copy(args), _copy(kwargs), autocast))


def _repeat(model: torch.nn.Module, call: ModelCall) -> None:
    with ExitStack() as contexts:
        for device, dtype in call.autocast.items():
            contexts.enter_context(torch.autocast(device, dtype))
        result = model(*_copy(call.args), **_copy(call.kwargs))
    outputs = [leaf for _, leaf in digest.leaves(result) if torch.is_tensor(leaf) and leaf.requires_grad]
    torch.autograd.backward(outputs, [torch.zeros_like(each) for each in outputs])
    model.zero_grad()


def _copy(value: Any) -> Any:
    """Only what is surely the call's own: repeating it with another object could change that."""
    if type(value) is torch.Tensor:
        return value.detach().clone().requires_grad_(value.requires_grad)
    if type(value) in (list, tuple):
        return type(value)(map(_copy, value))
    if type(value) is dict:
        return {key: _copy(each) for key, each in value.items()}
    if type(value) in (bool, int, float, str, type(None)):
        return value
    raise TypeError(type(value))


def _answer(call: intercept.Call) -> dist.Work:
    if call.name not in _DDPS_OWN:
        raise Refusal(f"the model calls a collective ({call.name.strip('_')})")
    return call.finished()


def _heap_top() -> int:
    return int(_libc.sbrk(0))


def _worth_prefaulting(growth: int) -> int:
    return min(growth, _MOST) if growth >= _LEAST else 0


def _prefault_heap(size: int) -> None:
    """Takes the first step's page faults ahead of time, and in bulk, which halves their cost.

    malloc gives only the top of its heap back to the kernel, so the last chunk is never freed.
    """
    chunks = [chunk for _ in range(size // _CHUNK) if (chunk := _libc.malloc(_CHUNK))]
    for chunk in chunks:
        ahead = chunk % mmap.PAGESIZE
        if _libc.madvise(chunk - ahead, ahead + _CHUNK, _POPULATE_WRITE):  # Linux before 5.14 lacks it.
            ctypes.memset(chunk, 0, _CHUNK)
    for chunk in chunks[:-1]:
        _libc.free(chunk)
