"""Keeps what is worked out from models and optimizers, for as long as the search finds them unchanged."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import repeat
from operator import attrgetter, is_not
from typing import Any, NamedTuple

import torch

from torchpass_hpc.parallel import zero
from torchpass_hpc.parallel.modules import ModuleIndex, Outline
from torchpass_hpc.snapshot.known import KnownTensors, PackedTree
from torchpass_hpc.snapshot.layout import LiveTensors
from torchpass_hpc.state import module_extras
from torchpass_hpc.state.optimizers import parameters_of
from torchpass_hpc.values.replicas import Replicas

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Unchanged(NamedTuple):
    """The objects that the search has just found to hold what they held at the last snapshot."""

    ids: Collection[int]
    known: KnownTensors
    """The plain tensors among them."""
    derived: dict[object, Any]
    """It lasts until any of them changes. What is put here must hold none of the script's objects."""

    def has_tensors(self, found: Iterable[torch.Tensor]) -> bool:
        positions = self.known.forms.positions
        return all(
            id(each) in self.ids and type(each) in _PLAIN and each.data_ptr() in positions for each in found
        )


def module_state(model: torch.nn.Module, unchanged: Unchanged, capture: Callable[[], Any]) -> Any:
    """What `capture` gives. It is not called again while all that a stock `state_dict` reads is unchanged."""
    outline, skeleton = unchanged.derived.get(key := ("state_dict", id(model)), (None, None))
    if not outline or (skeleton and not outline.is_still_of([model])):
        outline, tree = Outline([model], unchanged.ids), capture()
        is_known = outline.has_stock_state_dict and unchanged.has_tensors(
            [*model.parameters(), *model.buffers()]
        )
        unchanged.derived[key] = outline, unchanged.known.pack(tree) if is_known else None
        return tree
    return PackedTree(skeleton, unchanged.known) if skeleton else capture()


def optimizer_state(tree: Any, unchanged: Unchanged) -> Any:
    """The same tree, in which the state of the parameters is packed if it is unchanged."""
    if type(tree) is not dict or type(state := tree.get("state")) is not dict:
        return tree
    entries = (tuple(state), tuple(map(id, state.values())))
    if (key := ("optimizer", entries)) not in unchanged.derived:
        if not all(map(unchanged.ids.__contains__, entries[1])):
            return tree
        is_flat = all(_is_flat(each, unchanged) for each in state.values())
        unchanged.derived[key] = unchanged.known.pack(state) if is_flat else None
    skeleton = unchanged.derived[key]
    return tree | {"state": PackedTree(skeleton, unchanged.known)} if skeleton else tree


def _is_flat(state: Any, unchanged: Unchanged) -> bool:
    if type(state) is not dict:
        return False
    others = (each for each in state.values() if type(each) not in (int, float, bool, str, type(None)))
    return unchanged.has_tensors(others)


class Sources(NamedTuple):
    """All that a rank's parameters are found in, by name."""

    modules: Mapping[str, torch.nn.Module]
    optimizers: Mapping[str, torch.optim.Optimizer]
    tensors: Mapping[str, torch.Tensor]
    under_ddp: Mapping[int, Replicas]

    def parts_of_optimizers(self) -> list[Any]:
        return [
            part
            for each in self.optimizers.values()
            for part in (each.state, *(group["params"] for group in each.param_groups))
        ]

    def key(self) -> object:
        things = (*self.optimizers.values(), *self.tensors.values(), *self.parts_of_optimizers())
        return [*self.modules, *self.optimizers, *self.tensors], list(map(id, things)), self.under_ddp


class Listing:
    """The names and roles of a rank's tensors, and its `ModuleExtras`. Gradients are read each time."""

    def __init__(
        self, sources: Sources, index: ModuleIndex, parameters: dict[str, torch.Tensor], unchanged: Unchanged
    ) -> None:
        self._key = sources.key()
        self._outline = Outline(list(sources.modules.values()), unchanged.ids)
        self.is_usable = self._outline.has_stock_listing and _are_unchanged(sources, index, unchanged)
        if not self.is_usable:
            return
        self._names = list(parameters)
        self._positions = [unchanged.known.forms.positions[each.data_ptr()] for each in parameters.values()]
        roles = LiveTensors(parameters, sources.optimizers, sources.under_ddp).roles
        self._roles = {extent: role for extent, role in roles.items() if role[1] != "gradients"}
        self._training = module_extras.capture(index, {}, set()).training
        bare: dict[str, Any] = {name: (each.requires_grad, None) for name, each in parameters.items()}
        self._without_gradients = unchanged.known.pack(module_extras.ModuleExtras(self._training, {}, bare))

    def is_still_of(self, sources: Sources) -> bool:
        return sources.key() == self._key and self._outline.is_still_of(list(sources.modules.values()))

    def read(self, sources: Sources, known: KnownTensors) -> tuple[LiveTensors, object]:
        """For a writer, which has all buffers among the `known` tensors."""
        live_tensors = LiveTensors()
        live_tensors.roles = self._roles
        found: Sequence[torch.Tensor] = list(map(known.tensors.__getitem__, self._positions))
        if self._without_gradients and not any(map(is_not, map(attrgetter("grad"), found), repeat(None))):
            return live_tensors, PackedTree(self._without_gradients, known)
        parameters = dict(zip(self._names, found, strict=True))
        live_tensors.roles = dict(self._roles)
        live_tensors.add_gradients(parameters, sources.under_ddp)
        with_gradients = {name: (each.requires_grad, each.grad) for name, each in parameters.items()}
        return live_tensors, module_extras.ModuleExtras(self._training, {}, with_gradients)


def _are_unchanged(sources: Sources, index: ModuleIndex, unchanged: Unchanged) -> bool:
    optimizers = sources.optimizers.values()
    if any(map(zero.local_optimizer, optimizers)):
        return False
    states = [state for each in optimizers for state in each.state.values()]
    if not all(id(each) in unchanged.ids for each in (*sources.parts_of_optimizers(), *states)):
        return False
    held = (value for state in states if isinstance(state, dict) for value in state.values())
    moments = [each for each in held if isinstance(each, torch.Tensor)]
    listed = [*index.parameters.values(), *index.buffers.values(), *sources.tensors.values()]
    trained = [each for one in optimizers for each in parameters_of(one)]
    return unchanged.has_tensors([*listed, *trained, *moments])
