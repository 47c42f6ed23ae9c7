"""Names the bits of this rank's replicated tensors without reading them.

A full snapshot has fingerprinted them. From then on each change must be one that gives equal bits from equal
bits: an all-reduce of the gradients, torch's own clipping or unscaling, or the step of a stock optimizer. The
name is a hash of the fingerprints and of those changes, so ranks with equal names have equal tensors. Write
marks show any other change, and then there are no names until the next full snapshot.
"""

import bisect
import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import GeneratorType
from typing import Any, NamedTuple

import torch
import xxhash
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torchpass_hpc.parallel.layouts import Layouts
from torchpass_hpc.parallel.reductions import Reductions, around_lazy_init
from torchpass_hpc.patching import patch_around, patch_before
from torchpass_hpc.refusal import describe
from torchpass_hpc.snapshot.layout import LiveTensors
from torchpass_hpc.snapshot.small import NamedSlice
from torchpass_hpc.state import stock_optimizers
from torchpass_hpc.state.optimizers import OptimizerTracker, parameters_of
from torchpass_hpc.values import dtensor, tensors, write_marks
from torchpass_hpc.values.replicas import Replicas
from torchpass_hpc.values.write_marks import WriteMarks
from torchpass_hpc.wire.archive_header import replicas_named_in

_WRITTEN = "something other than a stock optimizer may have written to the weights or their moments"
_NOT_REDUCED = "a gradient is not known to be as the all-reduce has left it"
SHARED = "the weights share their memory with an array, a file or another process"


class Doubt(Exception):
    """The replicas are no longer known to be equal. The text says why."""


class _Gradient(NamedTuple):
    parameter: torch.Tensor
    replicas: Replicas
    number: int
    memory: object


class Origin:
    """The replicated weights and moments as a full snapshot has found them."""

    def __init__(
        self, parameters: Mapping[str, torch.Tensor], optimizers: Iterable[Optimizer], live: LiveTensors
    ) -> None:
        self.replicas: dict[int, Replicas] = {}
        """By the id of each parameter."""
        self.names: list[str] = []
        self.states: dict[tuple[int, int], list[object]] = {}
        """By the ids of an optimizer and a parameter: what that holds for it."""
        self.numbers: dict[int, int] = {}
        """By a tensor's address."""
        self._live, self._held, self._counts = live, list[torch.Tensor](), list[object]()
        for parameter in parameters.values():
            if ranks := self._add(parameter):
                self.replicas[id(parameter)] = ranks
        self.positions = {each: position for position, each in enumerate(self.replicas)}
        for optimizer in optimizers:
            for parameter in parameters_of(optimizer):
                if id(parameter) in self.replicas:
                    self._add_state(optimizer, parameter)
        self.marks = WriteMarks(self._held)
        found = self.marks.local_tensors()
        if any(map(write_marks.is_shared, found)):
            raise Doubt(SHARED)
        self._spans = sorted((each.data_ptr(), each.nbytes) for each in found)
        devices = {_kind_of(each.device) for each in found}
        self.description = repr((self.names, self._counts, sorted(devices)))
        del self._live, self._held

    def has(self, address: int) -> bool:
        start, size = self._spans[bisect.bisect(self._spans, (address + 1,)) - 1]
        return start <= address < start + size

    def _add(self, tensor: torch.Tensor) -> Replicas | None:
        local = dtensor.local(tensor)
        role = self._live.roles.get((local.data_ptr(), local.nbytes)) if tensors.is_strided(local) else None
        if not (role and role[2]):
            return None
        self.numbers.setdefault(local.data_ptr(), len(self.names))
        self.names.append(role[0])
        self._held.append(tensor)
        return role[2]

    def _add_state(self, optimizer: Optimizer, parameter: torch.Tensor) -> None:
        state = optimizer.state.get(parameter, {})
        for value in state.values():
            if not torch.is_tensor(value):
                self._counts.append(value)
            elif not value.ndim:
                self._counts.append(dtensor.local(value).item())
                self._held.append(value)
            elif self._add(value) is not self.replicas[id(parameter)]:
                raise Doubt("the optimizer's state is not replicated as the weights are")
        self.states[id(optimizer), id(parameter)] = _identities(state)


class Lineage:
    """Follows the steps from a full snapshot on. Called on the script's thread. Idle with no origin."""

    def __init__(
        self, layouts: Layouts, optimizers: OptimizerTracker, on_doubt: Callable[[str], None]
    ) -> None:
        self.origin: Origin | None = None
        self.seconds = 0.0
        """That it has taken so far."""
        self._layouts, self._optimizers, self._on_doubt = layouts, optimizers, on_doubt
        self._thread = threading.get_ident()
        self._reductions: Reductions | None = None
        self._keys: Callable[[], Sequence[str]] = tuple
        self._history = xxhash.xxh3_128()
        self._gradients: dict[int, _Gradient] = {}
        """Those that all replicas have alike, by the id of their parameter. It keeps none of them alive."""
        self.kept: dict[str, NamedSlice] = {}
        """The latest small snapshot's slices, until a change is seen."""
        self._kept_gradients = WriteMarks([])
        self._owners: list[object] = []
        self._is_suspended = self._is_in_backward = False
        self._stepping: Optimizer | None = None
        patch_around(torch.autograd, "backward", self._backward)
        patch_around(torch.amp.GradScaler, "unscale_", self._unscale)
        patch_around(torch.nn.utils.clip_grad, "clip_grad_norm_", self._clip)
        torch.nn.utils.clip_grad_norm_ = torch.nn.utils.clip_grad.clip_grad_norm_
        patch_before(torch.cuda.CUDAGraph, "replay", lambda: self.end("a CUDA graph writes unseen"))
        around_lazy_init(self.suspended)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)

    def begin(self, origin: Origin, arrangement: str, keys: Callable[[], Sequence[str]]) -> None:
        """While it is suspended. `keys` gives those of the snapshot's slices, once they are known."""
        self.end()
        self._reductions = Reductions(self._layouts)
        self.origin, self._keys = origin, keys
        # A model that the script drops must not live on here.
        owners = (*self._layouts.ddp.alive(), *self._optimizers.alive())
        self._owners = [weakref.ref(each, lambda _: self.end()) for each in owners]
        self._history = xxhash.xxh3_128((arrangement + origin.description).encode())

    def end(self, doubt: str = "") -> None:
        origin, self.origin, self.kept, self._stepping = self.origin, None, {}, None
        if origin and self._reductions:
            origin.marks.clear()
            self._reductions.close()
            self._gradients, self._reductions, self._keys, self._owners = {}, None, tuple, []
            if doubt:
                self._on_doubt(doubt)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Around this package's own reading of the tensors, which takes their marks away."""
        self._run(self._check)
        was_suspended, self._is_suspended = self._is_suspended, True
        try:
            yield
        finally:
            self._is_suspended = was_suspended
            self._run(self._mark)

    def namer(self) -> Callable[[str, list[int]], bytes]:
        """While it is suspended: gives the name of a slice, from its place and its tensors' addresses."""
        assert self.origin
        numbers = {
            dtensor.local(each.parameter.grad).data_ptr(): -1 - each.number
            for each in self._gradients.values()
        } | self.origin.numbers
        keys, history = self._keys(), self._history.hexdigest()

        def name(place: str, addresses: list[int]) -> bytes:
            ranks, found = replicas_named_in(place), list(map(numbers.get, addresses))
            if None in found:
                raise Doubt(_NOT_REDUCED if place.startswith("gradients") else _WRITTEN)
            if not (own := [key for key in keys if replicas_named_in(key) == ranks]):
                raise Doubt("the full snapshot has no fingerprints of the replicas")
            return xxhash.xxh3_128_digest(repr((history, own, found)).encode())

        return name

    def keep(self, slices: dict[str, NamedSlice], gradients: list[torch.Tensor]) -> None:
        """While it is suspended. The `gradients` are among the slices' tensors."""
        self.kept, self._kept_gradients = slices, WriteMarks(gradients)

    def intact(self) -> dict[str, NamedSlice]:
        """The slices that it keeps, if all their tensors are as they were."""
        self._run(self._check)
        return {} if self._is_suspended else self.kept

    def _run(self, work: Callable[..., None], *arguments: Any) -> None:
        """Nothing that goes wrong here is the script's concern."""
        if not self.origin or self._is_suspended:
            return
        began = time.monotonic()
        try:
            if threading.get_ident() != self._thread:
                raise Doubt("the script trains on several threads")
            work(*arguments)
        except Exception as error:
            self.end(str(error) if isinstance(error, Doubt) else describe(error))
        self.seconds += time.monotonic() - began

    def _check(self) -> None:
        assert self.origin
        self._stepping = None
        if not self.origin.marks.are_intact():
            raise Doubt(_WRITTEN)
        self._check_kept()
        self._check_gradients()

    def _mark(self) -> None:
        assert self.origin
        self.origin.marks.set()
        if self.kept:
            self._kept_gradients.set()
        self._mark_gradients()

    def _check_kept(self) -> None:
        if self.kept and not self._kept_gradients.are_intact():
            self.kept = {}

    def _check_gradients(self) -> None:
        self._gradients = {
            key: each
            for key, each in self._gradients.items()
            if each.parameter.grad is not None
            and write_marks.memory_of(local := dtensor.local(each.parameter.grad)) == each.memory
            and (write_marks.is_marked(local) or not local.numel())
        }

    def _mark_gradients(self) -> None:
        """A mark is on a whole storage, so whatever else lies there must have been checked first."""
        found = (dtensor.local(each.parameter.grad) for each in self._gradients.values())
        write_marks.mark(each for each in found if each.numel())

    def _note(self, *change: object) -> None:
        self._history.update(repr(change).encode())

    def _backward(self, backward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if self._is_in_backward or not self.origin:
            return backward(*arguments, **keywords)
        self._run(self._before_backward)
        self._is_in_backward = True
        try:
            result = backward(*arguments, **keywords)
        finally:
            self._is_in_backward = False
        self._run(self._after_backward)
        return result

    def _before_backward(self) -> None:
        assert self._reductions
        self._check_gradients()
        self._reductions.before(lambda parameter: id(parameter) in self._gradients)

    def _after_backward(self) -> None:
        assert self._reductions and self.origin
        self._check_kept()
        self._check_gradients()
        positions = self.origin.positions
        for parameters, ranks, terms in self._reductions.after():
            numbers = [positions.get(id(each), -1) for each in parameters]
            self._note("reduced", numbers, terms)
            for each, number in zip(parameters, numbers, strict=True):
                self._gradients[id(each)] = _Gradient(
                    each, ranks, number, write_marks.memory_of(dtensor.local(each.grad))
                )
        self._mark_gradients()

    def _clip(self, clip: Callable[..., Any], parameters: Any, *arguments: Any, **keywords: Any) -> Any:
        if not self.origin:
            return clip(parameters, *arguments, **keywords)
        listed = [parameters] if torch.is_tensor(parameters) else list(parameters)
        given = (each for each in listed) if isinstance(parameters, GeneratorType) else listed
        with self._changing_gradients(
            listed, lambda: ("clipped", stock_optimizers.exact([*arguments, *keywords.items()]))
        ):
            return clip(given, *arguments, **keywords)

    def _unscale(self, unscale: Callable[..., Any], scaler: Any, optimizer: Optimizer) -> Any:
        if not (self.origin and scaler.is_enabled()):
            return unscale(scaler, optimizer)
        with self._changing_gradients(parameters_of(optimizer), lambda: ("unscaled", scaler.get_scale())):
            return unscale(scaler, optimizer)

    @contextmanager
    def _changing_gradients(
        self, parameters: list[torch.Tensor], change: Callable[[], object]
    ) -> Iterator[None]:
        def before() -> None:
            self._check_gradients()
            found = [self._gradients.get(id(each)) for each in parameters if each.grad is not None]
            # Each gradient's result depends on all the others.
            if None in found or len({each.replicas for each in found if each}) > 1:
                raise Doubt(_NOT_REDUCED)
            self._note(change(), [each.number for each in found if each])

        def after() -> None:
            self._check_kept()
            self._mark_gradients()

        self._run(before)
        yield
        self._run(after)

    def _before_step(
        self, optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> None:
        if not torch.compiler.is_compiling():
            self._run(self._follow_step, optimizer, arguments, keywords)

    def _follow_step(
        self, optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> None:
        origin, self._stepping = self.origin, None
        assert origin
        groups = [
            [each for each in group["params"] if id(each) in origin.replicas and each.grad is not None]
            for group in optimizer.param_groups
        ]
        if not any(groups):
            return  # Should it write to the weights all the same, their marks will show that.
        if obstacle := stock_optimizers.obstacle(optimizer, arguments, keywords):
            raise Doubt(obstacle)
        self._check()
        others = (each for each in parameters_of(optimizer) if id(each) not in origin.replicas)
        if any(each.grad is not None and write_marks.is_marked(dtensor.local(each)) for each in others):
            raise Doubt(_WRITTEN)  # A parameter of the rank's own lies in the memory of a replicated one.
        for parameter in (each for group in groups for each in group):
            gradient = self._gradients.get(id(parameter))
            if self._is_in_backward or not (gradient and gradient.replicas is origin.replicas[id(parameter)]):
                raise Doubt(_NOT_REDUCED)
            state = _identities(optimizer.state.get(parameter, {}))
            if state != origin.states.get((id(optimizer), id(parameter))):
                raise Doubt("the optimizer has other tensors than at the full snapshot")
        positions = [[origin.positions[id(each)] for each in group] for group in groups]
        settings = stock_optimizers.settings(optimizer)
        self._note(type(optimizer).__name__, positions, settings, torch.get_num_threads())
        self._stepping = optimizer

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._stepping is optimizer:
            self._stepping, self.kept = None, {}
            self._run(self._mark)


def _identities(state: Mapping[str, Any]) -> list[object]:
    return [(key, id(value) if torch.is_tensor(value) else value) for key, value in state.items()]


@functools.cache
def _kind_of(device: torch.device) -> str:
    """Kernels for different hardware may round differently."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type} {torch.backends.cpu.get_cpu_capability()}"
