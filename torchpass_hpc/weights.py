"""Writes one model of a stored snapshot as an ordinary state dict. `torchpass weights` runs this program.

It needs neither the script nor a process group, and joins the shards of DTensors on the CPU.
"""

import builtins
import importlib
import json
import os
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torchpass_hpc import stored
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.search.graph import packing
from torchpass_hpc.search.graph.memory import View
from torchpass_hpc.search.graph.nodes import Graph, Node
from torchpass_hpc.snapshot.reader import SnapshotReader, UnreadTensor
from torchpass_hpc.wire.archive_header import read_needs

_GRAPHS = ("variables", "part/variables")
_PART = "part/"
_CARRIED = ("view", "span", "whole")
_WRAPPED = {"DistributedDataParallel": "module", "OptimizedModule": "_orig_mod"}
_WRAPPED |= {"CheckpointWrapper": "_checkpoint_wrapped_module"}
_REAL_TAGS = ("tensor", "packed_tree", "tensor_list", "identity")


@dataclass
class _Weight:
    value: Any
    """As the snapshot has it."""
    is_parameter: bool
    view: View | None = None
    """Where it lies in `value`, if other tensors share that."""


_Model = dict[str, _Weight]


class _Placeholder:
    """Stands for an object of any class that the weights do not need, and keeps what it was made from."""

    made_by = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> Any:
        made = object.__new__(cls)
        made.arguments = arguments
        return made

    def __call__(self, *_: Any) -> Any:
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def extend(self, items: Any) -> None:
        pass


def _find_class(_: Any, module: str, name: str) -> Any:
    module, name = stored.migrated(module, name)
    if module == stored.__name__ and name in _REAL_TAGS:
        return getattr(stored, name)
    if module == "builtins" and isinstance(found := getattr(builtins, name, None), type):
        return found
    if module == "collections" or (module == "torch" and _is_shape_or_dtype(name)):
        return getattr(importlib.import_module(module), name)
    return type("Placeholder", (_Placeholder,), {"made_by": name})


def _is_shape_or_dtype(name: str) -> bool:
    return name == "Size" or isinstance(getattr(torch, name, None), torch.dtype)


def _models_in(reader: SnapshotReader) -> dict[str, _Model]:
    """By the variable that holds each, or the name under which it is registered."""
    for section in _GRAPHS:
        if section in reader.names() and (tree := reader.outline(section)):
            return _models_of_graph(packing.unpack(tree))
    # Before version 4 the library's loops saved only what was registered. Models have their layers' versions.
    trees = {
        name.removeprefix(_PART): reader.outline(name) for name in reader.names() if name.startswith(_PART)
    }
    return {
        name: {key.removeprefix("module."): _Weight(value, True) for key, value in tree.items()}
        for name, tree in trees.items()
        if hasattr(tree, "_metadata")
    }


def _models_of_graph(graph: Graph) -> dict[str, _Model]:
    nodes, models = graph.nodes, {}
    layers = {
        value[0]
        for node in nodes
        if node.codec == "model"
        for value in _table(graph, node, "_modules").values()
    }
    waiting, seen = deque([(0, "")]), {0}
    while waiting:
        number, path = waiting.popleft()
        node = nodes[number]
        if node.codec == "model" and number not in layers:
            if weights := dict(_weights_of(graph, node, "")):
                while path in models:
                    path += "_"
                models[path] = weights
            continue
        for label, child in node.edges():
            if child not in seen:
                seen.add(child)
                word = str(label if isinstance(label, str) else label[0])
                is_variable = node.codec in ("roots", "scope", "module")
                waiting.append((child, word if is_variable else f"{path}.{word}"))
    return models


def _table(graph: Graph, model: Node, name: str) -> dict[str, Any]:
    if not (value := model.attributes.get(name)):
        return {}
    table = graph.nodes[value[0]]
    return {key: each for key, each in zip(table.keys or (), table.items, strict=False) if each}


def _weights_of(graph: Graph, model: Node, prefix: str) -> Iterator[tuple[str, _Weight]]:
    """Under the keys that the unwrapped model's `state_dict` has."""
    passing = model.attributes.get("_non_persistent_buffers_set")
    left_out = graph.nodes[passing[0]].items if passing else ()
    for table in ("_parameters", "_buffers"):
        for name, (number,) in _table(graph, model, table).items():
            if name not in left_out:
                yield prefix + name, _weight(graph, graph.nodes[number], table == "_parameters")
    for name, (number,) in _table(graph, model, "_modules").items():
        inner = prefix if _WRAPPED.get(model.kind) == name else f"{prefix}{name}."
        yield from _weights_of(graph, graph.nodes[number], inner)


def _weight(graph: Graph, node: Node, is_parameter: bool) -> _Weight:
    if node.codec == "hollow" and 0 in node.data[1]:
        return _Weight(torch.empty(node.data[1], dtype=node.data[0]), is_parameter)
    if node.codec in ("tensor", "whole") and (block := graph.blocks[node.recipe]).how in _CARRIED:
        view = View(*node.data) if node.codec == "tensor" else None
        return _Weight(graph.payloads[block.detail], is_parameter, view)
    return _Weight(None, is_parameter)


def _read(value: Any, key: str) -> torch.Tensor:
    if isinstance(value, UnreadTensor):
        return value.read()
    if isinstance(value, torch.Tensor):
        return value
    raise Refusal(
        f"{key} is not stored as a plain tensor or a DTensor, as under FSDP1 or with quantized weights. "
        "Resume the job from this snapshot, and let the script save its weights"
    )


def _unwrapped(value: Any) -> Any:
    while isinstance(value, _Placeholder) and value.made_by.startswith("_rebuild_parameter"):
        value = value.arguments[0]
    return value


class _Shards:
    """One DTensor, put together from each rank's local tensor."""

    def __init__(self, key: str, dtensor: _Placeholder) -> None:
        self._key = key
        shape = stored.loads(dtensor.arguments[2])["tensor_meta"].arguments[0]
        self.whole = torch.empty(shape, dtype=_read(dtensor.arguments[0], key).dtype)
        self._filled: dict[tuple[int, ...], int] = {}

    def add(self, dtensor: _Placeholder, rank: int) -> None:
        local, mesh, spec, _ = dtensor.arguments
        ranks = torch.tensor(mesh.arguments[0][2])
        indices = [torch.arange(size) for size in self.whole.shape]
        for position in (ranks == rank).nonzero().tolist():
            for placement, at, count in zip(
                stored.loads(spec)["placements"], position, ranks.shape, strict=True
            ):
                self._narrow(indices, placement, at, count)
            if (place := tuple(hash(tuple(each.tolist())) for each in indices)) not in self._filled:
                shard = _read(local, self._key)
                if list(shard.shape) != list(map(len, indices)):
                    raise Refusal(f"rank {rank}'s shard of {self._key} does not have the expected shape")
                if indices:
                    grid = [each.view(-1, *[1] * (len(indices) - 1 - n)) for n, each in enumerate(indices)]
                    self.whole[tuple(grid)] = shard
                else:
                    self.whole.copy_(shard)
                self._filled[place] = shard.numel()

    def finish(self) -> torch.Tensor:
        if sum(self._filled.values()) != self.whole.numel():
            raise Refusal(f"the shards of {self._key} do not add up to one tensor")
        return self.whole

    def _narrow(self, indices: list[torch.Tensor], placement: _Placeholder, at: int, count: int) -> None:
        if placement.made_by == "Replicate":
            return
        if placement.made_by not in ("Shard", "_StridedShard"):
            raise Refusal(f"{self._key} is placed as {placement.made_by}, which cannot be joined")
        dim = placement.state["dim"]
        # FSDP2 over tensor parallelism takes its share of each of the other's shards.
        pieces = indices[dim].chunk(placement.state.get("split_factor", 1))
        own = [each for piece in pieces for each in piece.chunk(count)[at : at + 1]]
        indices[dim] = torch.cat([indices[dim][:0], *own])


class _StateDict:
    """One model's weights, from one rank after another."""

    def __init__(self) -> None:
        self._entries: dict[str, torch.Tensor | _Shards] = {}

    def add(self, model: _Model, rank: int) -> None:
        """Buffers are those of the first rank that has them, as in a checkpoint that rank 0 writes."""
        for key, weight in model.items():
            value, known = _unwrapped(weight.value), self._entries.get(key)
            if isinstance(value, _Placeholder) and value.made_by == "dtensor":
                shards = self._entries[key] = known if isinstance(known, _Shards) else _Shards(key, value)
                shards.add(value, rank)
            elif known is None:
                self._entries[key] = _tensor(value, weight.view, key)
            elif weight.is_parameter and not _are_same(known, _tensor(value, weight.view, key)):
                raise Refusal(f"{key} differs between the ranks. Choose one rank's weights with --rank")

    def finish(self) -> dict[str, torch.Tensor]:
        return {
            key: each.finish() if isinstance(each, _Shards) else each for key, each in self._entries.items()
        }


def _tensor(value: Any, view: View | None, key: str) -> torch.Tensor:
    memory = _read(value, key)
    if view is None:
        return memory
    tensor = torch.empty(0, dtype=view.dtype)
    return tensor.set_(
        memory.untyped_storage(), view.offset // view.dtype.itemsize, view.shape, view.strides
    ).clone()


def _are_same(first: object, second: torch.Tensor) -> bool:
    """By their bits, since a snapshot from after a loss spike may hold NaNs."""
    if not isinstance(first, torch.Tensor) or (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(*(each.contiguous().view(-1).view(torch.uint8) for each in (first, second)))


def _choose(models: dict[str, _Model], name: str | None) -> _Model:
    if name is None and len(models) == 1:
        return next(iter(models.values()))
    if name in models:
        return models[name]
    if not models:
        raise Refusal("it holds no nn.Module. Resume the job from it, and let the script save its weights")
    raise Refusal(f"it holds the models {', '.join(models)}. Choose one with --model")


def _extract(order: dict[str, Any]) -> dict[str, torch.Tensor]:
    state_dict = _StateDict()
    for rank, path in order["ranks"]:
        descriptors = [os.open(path, os.O_RDONLY)]
        descriptors += (os.open(order["slices"][key], os.O_RDONLY) for key in read_needs(descriptors[0]))
        reader = SnapshotReader(descriptors)
        state_dict.add(_choose(_models_in(reader), order["model"]), rank)
        reader.close()
    return state_dict.finish()


def main() -> None:
    """The order on standard input names files whose owner and checksums the command has checked."""
    order = json.load(sys.stdin)
    # For the whole process, since the pickles inside a snapshot name the script's classes too.
    stored.Unpickler.find_class = _find_class  # type: ignore[method-assign,assignment]
    try:
        state_dict = _extract(order)
    except Refusal as refusal:
        sys.exit(str(refusal))
    with open(order["output"], "wb") as file:
        torch.save(state_dict, file)


if __name__ == "__main__":
    main()
