"""Checks that a step which runs a second time goes as it did the first time.

A step's digest is a series of checksums: of its random states and learning rates, of its batch, and of what
the model is called with. They lie in memory that the agent keeps, so the rank's next process has them too.

Kernels need not be repeatable, and what they compute may steer the rest. So the digest also has samples of
the loss and the gradients. Once one of those differs, nothing later is compared. Nor does a
difference prove anything in a script that goes by the clock.

The first steps after a snapshot are followed in more detail, since a short replay has no others. Later, the
random states and learning rates at the start of a step stand for all of the step before. Of a long interval
only some digests are kept. Each has running checksums of all steps before it, which cover those in between.
"""

import functools
import os
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, NamedTuple, NoReturn, TypeGuard

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle
from xxhash import xxh3_64_intdigest

from torchpass_hpc.parallel.compiler import Compiler
from torchpass_hpc.patching import patch_before_with_arguments
from torchpass_hpc.setup.clock_uses import steers_training
from torchpass_hpc.snapshot.reader import SnapshotReader
from torchpass_hpc.snapshot.small import SmallWriter
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.source import files
from torchpass_hpc.state.optimizers import OptimizerTracker, parameters_of
from torchpass_hpc.values import dtensor, samples, tensors, torch_internals, trees
from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker.digest_slots import TOTALS, DigestSlots, StepDigest

_MOST_OF_A_KIND = 2
_MOST_TENSORS = 16
_DETAILED_STEPS = 4
_FEW_GRADIENTS = 3
_SAMPLE = 4096
_DEEPEST = 4
_SECTION = "step digests"


class _Entry(NamedTuple):
    what: str
    values: int | list[Any]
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
        self._slots = DigestSlots(descriptor)
        self._optimizers = optimizers
        self._compiler = Compiler()
        self._is_aborted = is_aborted
        self._on_mismatch = on_mismatch
        self._on_unrepeatable = on_unrepeatable
        self._thread = (os.getpid(), threading.get_ident())
        self._boundary: m.Boundary | None = None
        self._step = 0
        self._has_called_model = False
        self._position = 0
        """Counts the job's steps, in all loops."""
        self._first_run: dict[int, StepDigest] = {}
        """By position, of the steps that are yet to run again."""
        self._totals = self._totals_before = [0] * 2 * len(TOTALS)
        self._unchecked = 0
        """How many steps have run since the last that had a digest to be compared with."""
        self._is_detailed = True
        self._expected: dict[int, int] = {}
        self._found: set[int] = set()
        self._entries: dict[int, int] = {}
        self._counts: dict[str, int] = {}
        self._on_gpu: list[_Entry] = []
        self._hook: RemovableHandle | None = None
        patch_before_with_arguments(torch.autograd, "backward", self._before_backward)
        register_optimizer_step_pre_hook(self._before_optimizer)

    def save(self, writer: SnapshotWriter) -> None:
        writer.add(_SECTION, self._position)
        if not isinstance(writer, SmallWriter):  # A replay begins at a full one.
            self._slots.note_snapshot(self._position)

    def restore(self, snapshot: SnapshotReader) -> None:
        """The job goes on from that snapshot."""
        self._position = snapshot.get(_SECTION, 0)
        self._first_run = self._slots.go_back_to(self._position)
        self._expected, self._unchecked = {}, 0

    def begin_step(self, boundary: m.Boundary, step: int) -> None:
        self.end_step()
        # If the step before was cut short the first time, whatever followed it then is no guide.
        if self._expected and not self._found <= self._expected.keys():
            self._first_run = {}
        self._step, self._expected, self._found, self._has_called_model = step, {}, set(), False
        self._is_detailed = self._slots.since_snapshot(self._position) < _DETAILED_STEPS
        if first := self._first_run.pop(self._position, None):
            self._compare_with(first, boundary)
        self._position += 1
        self._unchecked = 0 if first else self._unchecked + 1
        self._boundary, self._totals_before = boundary, self._totals.copy()
        self._entries, self._counts = dict(self._expected), {}
        self._note_settings("at the start")
        # The compiler would trace a hook that is on all modules, and warn of it.
        if self.follows_inputs and boundary != (0, 0) and not self._compiler.graphs():
            self._hook = register_module_forward_pre_hook(self._before_model)

    def note_batch(self, item: object) -> None:
        if self._is_following():
            self._note("the batch", _numbers_in(item, self._position), is_computed=self._has_called_model)
            self._write()

    def end_step(self) -> None:
        self._remove_hook()
        if self._on_gpu:
            waiting, self._on_gpu = self._on_gpu, []
            with suppress(RuntimeError):  # The script will meet a GPU's error itself.
                for entry in waiting:
                    self._enter(*entry)
        self._write(is_last=True)
        self._boundary = None

    def checksum_of(self, what: str) -> int | None:
        """In the step that has just ended."""
        return self._entries.get(_key(what)) if _key(what) in self._found else None

    def drop_unread(self) -> None:
        """After an abort, since the GPU may have computed them from garbage."""
        self._on_gpu = []

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For a pass through the model that a plain run would not make."""
        boundary, self._boundary = self._boundary, None
        try:
            yield
        finally:
            self._boundary = boundary

    def _compare_with(self, first: StepDigest, boundary: m.Boundary) -> None:
        """A gap follows hundreds of steps that came out the same, so no kernel excuses a difference in it."""
        if first.boundary != boundary:
            self._first_run = {}
            return
        own, self._totals = self._totals, list(first.totals)
        self._expected, self._is_detailed = first.entries, first.is_detailed
        for number, what in enumerate(TOTALS if self._unchecked else ()):
            count, checksum = first.totals[2 * number : 2 * number + 2]
            if own[2 * number] == count and own[2 * number + 1] != checksum:
                self._differs(f"when the {self._unchecked} steps before step {self._step} ran again, {what}")
                return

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
                self._note("the model's input", _numbers_in(arguments, self._position))
                self._write()

    def _before_backward(self, *arguments: Any, **keywords: Any) -> None:
        if self._is_following():
            losses = _leaves(arguments[0] if arguments else keywords.get("tensors"))
            self._note("the loss", [_sample(each) for each in losses if _is_readable(each)], is_computed=True)
            if self._is_detailed:
                self._note_settings("at the backward pass")

    def _before_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._is_following():
            parameters = parameters_of(optimizer)
            count = _MOST_TENSORS if self._is_detailed else _FEW_GRADIENTS
            gradients = (each.grad for each in parameters[:: len(parameters) // count + 1])
            found = [_sample(each) for each in gradients if _is_readable(each)]
            self._note("the gradients", found, is_computed=True)
            if self._is_detailed:
                self._note_settings("at the optimizer's step")

    def _note_settings(self, when: str) -> None:
        optimizers = self._optimizers.from_setup().values()
        rates = [group.get("lr") for each in optimizers for group in each.param_groups]
        rates = [_sample(each) if isinstance(each, torch.Tensor) else each for each in rates]
        self._note(f"the learning rate {when}", rates)
        for name, state in _random_states():
            self._note(f"{name}'s random state {when}", state)
        self._write()

    def _note(self, what: str, values: int | list[Any], is_computed: bool = False) -> None:
        """To read a GPU's tensor would make the script wait for it, so that is left to the step's end."""
        count = self._counts[what] = self._counts.get(what, 0) + 1
        if count > _MOST_OF_A_KIND:
            return
        what = what if count == 1 else f"{what} ({count})"
        if self._on_gpu or (
            type(values) is list and torch.Tensor in map(type, values) and not self._expected
        ):
            self._on_gpu.append(_Entry(what, values, is_computed))
        else:
            self._enter(what, values, is_computed)

    def _enter(self, what: str, values: int | list[Any], is_computed: bool) -> None:
        key, found = _key(what), values if isinstance(values, int) else _checksum(values)
        self._found.add(key)
        if not is_computed and (total := _total_of(what)) is not None:
            self._totals[total] += 1
            self._totals[total + 1] = hash((self._totals[total + 1], found))
        if self._expected.get(key, found) != found:
            self._differs(f"when step {self._step} ran again, {what}", is_computed)
            self._entries = {each: self._entries[each] for each in self._found}
        self._entries[key] = found

    def _differs(self, subject: str, is_computed: bool = False) -> None:
        if not (is_computed or any(steers_training(each.path) for each in files.indexed)):
            self._boundary = None
            self._on_mismatch(f"{subject} was not as the first time")
        self._on_unrepeatable(f"{subject} came out differently")
        self._expected, self._first_run = {}, {}
        self._slots.clear()

    def _write(self, is_last: bool = False) -> None:
        """A detailed digest is written as it grows, since the process may be killed anywhere in the step."""
        if self._boundary and (is_last or self._is_detailed):
            digest = StepDigest(self._boundary, self._is_detailed, self._totals_before, self._entries)
            self._slots.write(self._position - 1, digest)

    def _remove_hook(self) -> None:
        if self._hook:
            self._hook.remove()
            self._hook = None


@functools.cache
def _key(what: str) -> int:
    return zlib.crc32(what.encode())


@functools.cache
def _total_of(what: str) -> int | None:
    """Where its count is among the totals. What only a detailed digest has goes into none."""
    return next((2 * number for number, part in enumerate(TOTALS.values()) if part in what), None)


def _random_states() -> list[tuple[str, int]]:
    state = torch.get_rng_state()
    states = [("Python", samples.python_generator()), ("torch", tensors.memory(state))]
    if numpy := samples.numpy_generator():
        states.append(("NumPy", numpy))
    found = [(name, xxh3_64_intdigest(memory)) for name, memory in states]
    if torch.cuda.is_initialized():
        found.append(("CUDA", _checksum(torch.cuda.get_rng_state_all())))
    return found


def _leaves(tree: Any, depth: int = _DEEPEST) -> list[Any]:
    """The first few."""
    if isinstance(tree, torch.Tensor) or (items := trees.items(tree)) is None:
        return [tree]
    found: list[Any] = []
    for _, item in islice(items, _MOST_TENSORS if depth else 0):
        found += _leaves(item, depth - 1)
        if len(found) >= _MOST_TENSORS:
            break
    return found


def _numbers_in(tree: Any, position: int) -> list[Any]:
    """Texts and floats are left out: they may be a path, or a time."""
    found: list[Any] = []
    array = getattr(sys.modules.get("numpy"), "ndarray", ())
    for leaf in _leaves(tree):
        if type(leaf) is int:
            found.append(leaf)
        elif _is_readable(leaf) and not leaf.requires_grad:
            found.append(samples.of_tensor(dtensor.local(leaf), position))
        elif isinstance(leaf, array) and not leaf.dtype.hasobject:
            found.append(samples.of_array(leaf, position))
    return found


def _is_readable(value: Any) -> TypeGuard[torch.Tensor]:
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        return tensors.is_strided(value) and tensors.has_memory(value)
    return (
        dtensor.is_dtensor(value) and tensors.is_strided(value) and tensors.has_memory(dtensor.local(value))
    )


def _sample(tensor: torch.Tensor) -> int | torch.Tensor:
    """Of its first elements. A GPU's is read later, and the step may have changed it by then."""
    tensor = tensor if type(tensor) is torch.Tensor else dtensor.local(tensor).detach()
    if not tensor.is_contiguous():
        return samples.of_tensor(tensor)
    if tensor.is_cpu:
        return xxh3_64_intdigest(tensors.memory(tensor)[: 4 * _SAMPLE])
    return tensor.detach().reshape(-1)[:_SAMPLE].clone()


def _checksum(values: list[Any]) -> int:
    plain = [tensors.checksum(each) if type(each) is torch.Tensor else each for each in values]
    return xxh3_64_intdigest(repr(plain).encode())
