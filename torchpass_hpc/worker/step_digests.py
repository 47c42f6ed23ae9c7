"""Checks that a step which runs a second time goes as it did the first time.

A step's digest is a series of checksums: of its random states and learning rates, of its batch, and of what
the model is called with. They lie in memory that the agent keeps, so the rank's next process has them too.

Kernels need not be repeatable, and what they compute may steer the rest. So the digest also has samples of
the loss and the gradients. Once one of those differs, nothing later is compared. Nor does a
difference prove anything in a script that goes by the clock.
"""

import os
import random
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, NamedTuple, NoReturn, TypeGuard

import msgspec
import torch
import xxhash
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from torchpass_hpc.parallel.compiler import Compiler
from torchpass_hpc.patching import patch_before_with_arguments
from torchpass_hpc.setup.clock_uses import steers_training
from torchpass_hpc.source import files
from torchpass_hpc.state.optimizers import OptimizerTracker, parameters_of
from torchpass_hpc.values import dtensor, tensors, torch_internals, trees
from torchpass_hpc.wire import messages as m

_SLOTS, _SLOT_BYTES = 4096, 2048
_MOST_OF_A_KIND = 2
_MOST_TENSORS = 16
_SAMPLE = 4096
_DEEPEST = 4
_DECODER = msgspec.msgpack.Decoder(tuple[m.Boundary, dict[str, int]])


class _Entry(NamedTuple):
    what: str
    values: list[Any]
    is_computed: bool


class StepDigests:
    """Only the script's own thread is followed, and only inside a step."""

    def __init__(
        self,
        descriptor: int,
        optimizers: OptimizerTracker,
        is_aborted: Callable[[], bool],
        on_mismatch: Callable[[str], NoReturn],
        on_unrepeatable: Callable[[str], None],
    ) -> None:
        self.follows_inputs = True
        """Not in a pipeline, whose inputs other ranks compute."""
        self._descriptor = descriptor
        self._optimizers = optimizers
        self._compiler = Compiler()
        self._is_aborted = is_aborted
        self._on_mismatch = on_mismatch
        self._on_unrepeatable = on_unrepeatable
        self._thread = (os.getpid(), threading.get_ident())
        self._boundary: m.Boundary | None = None
        self._step = 0
        self._is_repeating = self._has_called_model = False
        self._expected: dict[str, int] = {}
        self._found: dict[str, int] = {}
        self._counts: Counter[str] = Counter()
        self._on_gpu: list[_Entry] = []
        self._hook: RemovableHandle | None = None
        patch_before_with_arguments(torch.autograd, "backward", self._before_backward)
        register_optimizer_step_pre_hook(self._before_optimizer)

    def expect_repeats(self) -> None:
        """The job goes on from a snapshot."""
        self._is_repeating, self._found = True, {}

    def begin_step(self, boundary: m.Boundary, step: int) -> None:
        self.end_step()
        # If the step before was cut short the first time, whatever followed it then is no guide.
        is_comparable = self._is_repeating and self._found.keys() <= self._expected.keys()
        self._expected = self._read(boundary) if is_comparable else {}
        self._is_repeating = bool(self._expected)
        self._boundary, self._step, self._found, self._has_called_model = boundary, step, {}, False
        self._counts.clear()
        self._note_settings("at the start")
        # The compiler would trace a hook that is on all modules, and warn of it.
        if self.follows_inputs and boundary != (0, 0) and not self._compiler.graphs():
            self._hook = register_module_forward_pre_hook(self._before_model)

    def note_batch(self, item: object) -> None:
        if self._is_following():
            self._note("the batch", _numbers_in(item), is_computed=self._has_called_model)

    def end_step(self) -> None:
        self._remove_hook()
        waiting, self._on_gpu = self._on_gpu, []
        with suppress(RuntimeError):  # The script will meet a GPU's error itself.
            for entry in waiting:
                self._enter(entry)
        self._boundary = None

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For a pass through the model that a plain run would not make."""
        boundary, self._boundary = self._boundary, None
        try:
            yield
        finally:
            self._boundary = boundary

    def _is_following(self) -> bool:
        if torch.compiler.is_compiling() or self._boundary is None or self._optimizers.is_ignoring:
            return False
        if torch_internals.is_under_functorch():
            return False
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return False
        # What an aborted collective returns is garbage.
        return self._thread == (os.getpid(), threading.get_ident()) and not self._is_aborted()

    def _before_model(self, module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        """Only the step's first call: a later one may be given what a kernel has computed."""
        if self._is_following() and next(module.parameters(), None) is not None:  # Not a data transform.
            self._remove_hook()
            self._has_called_model = True
            if torch.is_grad_enabled():
                self._note("the model's input", _numbers_in(arguments))

    def _before_backward(self, *arguments: Any, **keywords: Any) -> None:
        if self._is_following():
            losses = _leaves(arguments[0] if arguments else keywords.get("tensors"))
            self._note("the loss", [_sample(each) for each in losses if _is_readable(each)], is_computed=True)
            self._note_settings("at the backward pass")

    def _before_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._is_following():
            parameters = parameters_of(optimizer)
            gradients = (each.grad for each in parameters[:: len(parameters) // _MOST_TENSORS + 1])
            samples = [_sample(each) for each in gradients if _is_readable(each)]
            self._note("the gradients", samples, is_computed=True)
            self._note_settings("at the optimizer's step")

    def _note_settings(self, when: str) -> None:
        groups = (group for each in self._optimizers.from_setup().values() for group in each.param_groups)
        rates = (group.get("lr") for group in groups)
        self._note(
            f"the learning rate {when}", [_copy(each) if torch.is_tensor(each) else each for each in rates]
        )
        for name, state in _random_states().items():
            self._note(f"{name}'s random state {when}", state)

    def _note(self, what: str, values: list[Any], is_computed: bool = False) -> None:
        """To read a GPU's tensor would make the script wait for it, so that is left to the step's end."""
        self._counts[what] += 1
        if (count := self._counts[what]) > _MOST_OF_A_KIND:
            return
        entry = _Entry(what if count == 1 else f"{what} ({count})", values, is_computed)
        is_on_gpu = any(torch.is_tensor(each) and not each.is_cpu for each in values)
        if self._on_gpu or (is_on_gpu and not self._expected):
            self._on_gpu.append(entry)
        else:
            self._enter(entry)

    def _enter(self, entry: _Entry) -> None:
        assert self._boundary
        found = self._found[entry.what] = _checksum(entry.values)
        if self._expected.get(entry.what, found) != found:
            if not (entry.is_computed or any(steers_training(each.path) for each in files.indexed)):
                self._boundary = None
                self._on_mismatch(f"when step {self._step} ran again, {entry.what} was not as the first time")
            self._on_unrepeatable(f"when step {self._step} ran again, {entry.what} came out differently")
            self._expected, self._is_repeating = {}, False
            os.ftruncate(self._descriptor, 0)
        packed = msgspec.msgpack.encode((self._boundary, self._found | self._expected))
        with suppress(OSError):
            if len(packed) + 2 <= _SLOT_BYTES:
                os.pwrite(self._descriptor, len(packed).to_bytes(2, "big") + packed, _offset(self._boundary))

    def _read(self, boundary: m.Boundary) -> dict[str, int]:
        slot = os.pread(self._descriptor, _SLOT_BYTES, _offset(boundary))
        with suppress(msgspec.DecodeError):
            written_at, entries = _DECODER.decode(slot[2 : 2 + int.from_bytes(slot[:2], "big")])
            return entries if written_at == boundary else {}
        return {}

    def _remove_hook(self) -> None:
        if self._hook:
            self._hook.remove()
            self._hook = None


def _offset(boundary: m.Boundary) -> int:
    return boundary[1] % _SLOTS * _SLOT_BYTES


def _random_states() -> dict[str, list[Any]]:
    states: dict[str, list[Any]] = {"Python": [hash(random.getstate()[1])], "torch": [torch.get_rng_state()]}
    if numpy_random := sys.modules.get("numpy.random"):
        states["NumPy"] = _numbers_in(numpy_random.get_state(legacy=False)["state"])
    if torch.cuda.is_initialized():
        states["CUDA"] = torch.cuda.get_rng_state_all()
    return states


def _leaves(tree: Any) -> Iterator[Any]:
    def first_items(node: Any) -> trees.Children:
        return None if (items := trees.items(node)) is None else islice(items, _MOST_TENSORS)

    return (leaf for _, leaf in trees.leaves(tree, first_items, _DEEPEST))


def _numbers_in(tree: Any) -> list[Any]:
    """Texts and floats are left out: they may be a path, or a time."""
    found: list[Any] = []
    array = getattr(sys.modules.get("numpy"), "ndarray", ())
    for leaf in islice(_leaves(tree), _MOST_TENSORS):
        if _is_readable(leaf) and not leaf.requires_grad:
            found.append(dtensor.local(leaf) if leaf.is_cpu else _sample(leaf))
        elif type(leaf) is int:
            found.append(leaf)
        elif isinstance(leaf, array) and not leaf.dtype.hasobject:
            found.append(xxhash.xxh3_64_intdigest(leaf.tobytes()))
    return found


def _is_readable(value: Any) -> TypeGuard[torch.Tensor]:
    is_known = type(value) in (torch.Tensor, torch.nn.Parameter) or dtensor.is_dtensor(value)
    return is_known and tensors.is_strided(value) and tensors.has_memory(dtensor.local(value))


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return _copy(dtensor.local(tensor).detach().reshape(-1)[:_SAMPLE])


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """A GPU's is read later, and the step may have changed it by then."""
    return tensor if tensor.is_cpu else tensor.detach().clone()


def _checksum(values: list[Any]) -> int:
    checksum = xxhash.xxh3_64()
    for value in values:
        if torch.is_tensor(value):
            dense = tensors.dense(value).cpu().contiguous()
            checksum.update(tensors.memory(dense))
        else:
            checksum.update(repr(value).encode())
    return checksum.intdigest()
