"""What it takes to restore a graph of version 1, which had other fingerprints and held less."""

import io
import itertools
import pickle
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from torchpass_hpc.catalog import kinds
from torchpass_hpc.data.torch_internals import PASS_ATTRIBUTES
from torchpass_hpc.search.graph import lru_caches
from torchpass_hpc.search.graph.nodes import Node
from torchpass_hpc.values import tensors, trees

_COLUMNS = 127
_WORDS = (torch.int64, torch.int32, torch.int16, torch.uint8)
_PIECES, _PIECE_BYTES = 256, 1 << 22
_WRAPPERS = ("DistributedDataParallel", "FullyShardedDataParallel", "OptimizedModule", "ScriptModule")


def may_lack(node: Node, name: str) -> bool:
    """Whether version 1 may have left that attribute out, so that its absence is no deletion."""
    is_partial = node.codec in ("scope", "module", "mixed") or node.kind.endswith(_WRAPPERS)
    is_private = name.startswith("__") or (node.codec == "tensor" and name.startswith("_"))
    return " " not in name and (is_partial or is_private or name in PASS_ATTRIBUTES)


def is_described_otherwise(their: Node, our: Node) -> bool:
    """Whether the two cannot be compared. A large object has been checked by its fingerprint."""
    was_left = their.codec == "own" and our.codec in ("function", "cell")  # A cache or a context variable.
    return was_left or their.codec == "constant" or "element" in (their.codec, our.codec)


def cached_results(nodes: list[Node], counterparts: dict[int, Any]) -> dict[int, Any]:
    """Our objects for what their caches held. Version 1 listed only mutable results, taken out of tuples."""
    found: dict[int, Any] = {}
    for number, cache in counterparts.items():
        if nodes[number].codec == "own" and hasattr(type(cache), "cache_info"):
            results = _out_of_tuples(tuple(result for _, result in lru_caches.entries(cache)))
            for (item,) in nodes[number].items[1:]:
                alike = (each for each in results if type(each).__name__ == nodes[item].kind)
                found.update((item, each) for each in itertools.islice(alike, 1))
    return found


def _out_of_tuples(thing: Any) -> Iterator[Any]:
    found = trees.leaves(thing, lambda node: enumerate(node) if isinstance(node, tuple) else None)
    return (leaf for _, leaf in found)


def fingerprint(thing: Any) -> str | None:
    if isinstance(thing, torch.Tensor):
        return _of_tensor(thing)
    if kinds.is_numeric_array(thing):
        return _of_array(thing)
    sink = io.BytesIO()
    pickler = _Fingerprinter(sink, 5)
    pickler.fast = not kinds.is_pickled(type(thing))
    try:
        pickler.dump(sorted(map(repr, thing)) if isinstance(thing, set | frozenset) else thing)
    except Exception:
        return None
    return f"{sink.tell()} {zlib.crc32(sink.getbuffer())}"


def _of_tensor(tensor: torch.Tensor) -> str:
    dense = tensors.dense(tensor)
    flat = dense.as_strided((dense.numel(),), (1,))
    size, stride = _PIECE_BYTES // flat.element_size(), len(flat) // _PIECES
    pieces = (
        [flat] if stride <= size else [flat[start : start + size] for start in range(0, len(flat), stride)]
    )
    sample = torch.cat([part.view(torch.uint8) for piece in pieces for part in _column_sums(piece)]).cpu()
    return f"{tensor.dtype}{tuple(tensor.shape)} {zlib.crc32(tensors.memory(sample))}"


def _column_sums(piece: torch.Tensor) -> list[torch.Tensor]:
    flat = piece.view(torch.uint8)
    word = next(each for each in _WORDS if not flat.storage_offset() % each.itemsize)
    whole = len(flat) - len(flat) % (_COLUMNS * word.itemsize)
    if not whole:
        return [flat]
    return [flat[:whole].view(word).view(-1, _COLUMNS).sum(0, dtype=torch.int64), flat[whole:]]


def _of_array(array: Any) -> str:
    flat = array.ravel("K").view("uint8")
    if not flat.flags.writeable:
        return f"{array.dtype}{array.shape} {zlib.crc32(flat[:: 1 + len(flat) // _PIECE_BYTES].tobytes())}"
    return f"{array.dtype}{array.shape} {_of_tensor(torch.from_numpy(flat))}"


class _Fingerprinter(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            dense = tensors.dense(value).cpu().contiguous()
            return str, (f"{value.dtype}{value.shape}{zlib.crc32(tensors.memory(dense))}",)
        return NotImplemented
