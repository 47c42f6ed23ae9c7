"""Tensors and trees that are known to be as at an earlier snapshot, apart from the tensors' values.

The writer takes them with no Python for each tensor.
"""

import io
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter, eq
from typing import Any, NamedTuple

import torch

from torchpass_hpc import stored
from torchpass_hpc.snapshot.layout import LiveTensors, TensorRole, specs_of
from torchpass_hpc.stored import stored_as
from torchpass_hpc.values import torch_internals
from torchpass_hpc.values.tensors import identity


class Forms:
    """Stands for the addresses, types, shapes and strides of some plain tensors, until one changes."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.extents = list(_extents(tensors))
        self.positions = {address: position for position, (address, _) in enumerate(self.extents)}
        """By address. No two have the same."""
        self._roles: tuple[object, list[Any]] = None, []

    def roles_in(self, roles: Mapping[tuple[int, int], TensorRole]) -> list[Any]:
        """A mapping that is given again must be unchanged."""
        if roles is not self._roles[0]:
            self._roles = roles, list(map(roles.get, self.extents))
        return self._roles[1]


def _extents(tensors: Sequence[torch.Tensor]) -> Iterable[tuple[int, int]]:
    return zip(map(torch.Tensor.data_ptr, tensors), map(attrgetter("nbytes"), tensors), strict=True)


class KnownTensors(NamedTuple):
    """Each is saved as if it were detached."""

    tensors: Sequence[torch.Tensor]
    forms: Forms

    def pack(self, tree: object) -> bytes | None:
        """For a `PackedTree`. None if it has any other tensor, or one that is not detached."""
        file = io.BytesIO()
        pickler = _Pickler(file, 5)
        pickler.known = self
        try:
            pickler.dump(tree)
        except LookupError:
            return None
        return file.getvalue()


class PackedTree:
    """A reader gets the tree itself."""

    def __init__(self, skeleton: bytes, known: KnownTensors) -> None:
        self.skeleton, self.known = skeleton, known


class TensorList(list[Any]):
    """It begins with the known tensors. A reader gets a plain list."""

    known: KnownTensors


TYPES = (PackedTree, TensorList)


class Places:
    """Where the known tensors lie among those that a writer has found. It has one set of them at most."""

    def __init__(self) -> None:
        self._forms: Forms | None = None
        self._start = self._end = 0

    def reduce(
        self, value: PackedTree | TensorList, found: list[torch.Tensor], writes: list[int], tensor_at: object
    ) -> tuple[Any, ...]:
        """For the writer's pickler."""
        known = value.known
        if self._forms is None:
            self._forms, self._start, self._end = known.forms, len(found), len(found) + len(known.tensors)
            found += known.tensors
            writes += torch_internals.writes_to_each(known.tensors)
        assert self._forms is known.forms
        if isinstance(value, PackedTree):
            return unpack_tree, (value.skeleton, tensor_at, self._start)
        return unpack_list, (tensor_at, range(self._start, self._end), value[len(known.tensors) :])

    def are_intact(self, found: list[torch.Tensor], writes: list[int]) -> bool:
        """Whether none has been written to since it was found, and no known one has other memory."""
        known, start, end = found[self._start : self._end], self._start, self._end
        if [*writes[:start], *writes[end:]] != list(map(torch_internals.writes_to, self._others(found))):
            return False
        expected = zip(writes[start:end], self._forms.extents if self._forms else (), strict=True)
        return all(
            map(eq, zip(torch_internals.writes_to_each(known), _extents(known), strict=True), expected)
        )

    def summary(self, found: list[torch.Tensor], live_tensors: LiveTensors) -> object:
        """It decides the specs of all."""
        others = self._others(found)
        specs = specs_of(others, live_tensors)
        if not (forms := self._forms):
            return specs
        aliases = list(map(forms.positions.get, map(torch.Tensor.data_ptr, others)))
        return forms, self._start, forms.roles_in(live_tensors.roles), specs, aliases

    def _others(self, found: list[torch.Tensor]) -> list[torch.Tensor]:
        return found[: self._start] + found[self._end :]

    def detached(self, found: list[torch.Tensor]) -> list[torch.Tensor]:
        known = map(torch.Tensor.detach, found[self._start : self._end])
        return [*found[: self._start], *known, *found[self._end :]]


@stored_as("packed_tree")
def unpack_tree(skeleton: bytes, tensor_at: Callable[[int], torch.Tensor], start: int) -> Any:
    unpickler = _Unpickler(io.BytesIO(skeleton))
    unpickler.tensor_at, unpickler.start = tensor_at, start
    return unpickler.load()


@stored_as("tensor_list")
def unpack_list(tensor_at: Callable[[int], torch.Tensor], known: range, others: list[Any]) -> list[Any]:
    return [*map(tensor_at, known), *others]


class _Pickler(pickle.Pickler):
    known: KnownTensors

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, torch.Tensor):
            return None
        if type(value) is not torch.Tensor or value.requires_grad or value.layout is not torch.strided:
            raise LookupError
        position = self.known.forms.positions[value.data_ptr()]
        if identity(value) != identity(self.known.tensors[position]):
            raise LookupError
        return position


class _Unpickler(stored.Unpickler):
    tensor_at: Callable[[int], torch.Tensor]
    start: int

    def persistent_load(self, position: int) -> torch.Tensor:
        return self.tensor_at(self.start + position)
