"""Large things from the set-up, such as a data set in memory, are not carried unless they change.

Looking for a change costs time. Each is checked as often as its size allows, within about 2% of the time.
"""

import io
import pickle
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from torchpass_hpc.state import fingerprints, tensors
from torchpass_hpc.transparent.graph import kinds

LARGE_BYTES = 1 << 18
WIDE = 512
_ALWAYS_AFFORDABLE = 0.002
_SHARE_OF_TIME = 0.02
_SNAPSHOTS_HELD = 3
_MOST_ELEMENTS = 200_000
_PIECES, _PIECE_BYTES = 256, 1 << 22
"""Of a tensor or array beyond a gigabyte, this much is read."""


@dataclass
class _Constant:
    thing: Any
    fingerprint: str
    hint: object
    cost: float
    checked_at: float
    is_suspect: bool = False
    """The script looks as if it wrote to it, so it is checked for every snapshot."""
    was_skipped: bool = False


class Constants:
    def __init__(self) -> None:
        self._known: dict[int, _Constant] = {}
        self._homes: dict[int, tuple[Any, Any]] = {}
        self._doubtful_reviews = 0

    @property
    def may_have_missed_change(self) -> bool:
        """Whether one was found so late that a snapshot which is still held may lack it."""
        return self._doubtful_reviews > 0

    def note(self, thing: Any) -> None:
        began = time.monotonic()
        if id(thing) not in self._known and (found := fingerprint(thing)) is not None:
            now = time.monotonic()
            self._known[id(thing)] = _Constant(thing, found, _hint(thing), now - began, now)
            self._homes.update((id(each), (thing, key)) for key, each in _elements(thing))

    def suspect(self, thing: Any) -> None:
        self._known[id(thing)].is_suspect = True

    def things(self) -> list[Any]:
        return [each.thing for each in self._known.values()]

    def fingerprint(self, thing: Any) -> str | None:
        """None for what is not known to be constant."""
        known = self._known.get(id(thing))
        return known.fingerprint if known else None

    def home_of(self, thing: Any) -> tuple[Any, Any] | None:
        """The constant container that it is an element of, and its key there."""
        if home := self._homes.get(id(thing)):
            with suppress(LookupError):
                return home if home[0][home[1]] is thing else None
        return None

    def forget(self, identity: int) -> None:
        if known := self._known.pop(identity, None):
            self._homes = {each: home for each, home in self._homes.items() if home[0] is not known.thing}

    def review(self, is_thorough: bool) -> bool:
        """Drops those that have changed, and says whether there were any."""
        count = len(self._known)
        self._doubtful_reviews -= 1
        for each in list(self._known.values()):
            began, cost = time.monotonic(), each.cost * count
            is_due = cost < _ALWAYS_AFFORDABLE or cost < (began - each.checked_at) * _SHARE_OF_TIME
            if _hint(each.thing) != each.hint:
                self.forget(id(each.thing))
            elif not (is_thorough or is_due or each.is_suspect):
                each.was_skipped = True
            elif fingerprint(each.thing) != each.fingerprint:
                self.forget(id(each.thing))
                self._doubtful_reviews = _SNAPSHOTS_HELD + 1 if each.was_skipped else self._doubtful_reviews
            else:
                each.was_skipped, each.checked_at = False, time.monotonic()
                each.cost = min(each.cost, each.checked_at - began)
        return len(self._known) < count


def _elements(thing: Any) -> Iterator[tuple[Any, Any]]:
    """Those that a variable could change, by keys that are plain values."""
    if type(thing) in (list, tuple, dict) and len(thing) <= _MOST_ELEMENTS:
        for key, each in thing.items() if type(thing) is dict else enumerate(thing):
            if type(key) in (int, str) and not kinds.is_scalar(each):
                yield key, each


def fingerprint(thing: Any) -> str | None:
    """The same in every process. None if it holds anything that must keep its identity."""
    if isinstance(thing, torch.Tensor):
        return _of_tensor(thing)
    if _is_numeric_array(thing):
        return _of_array(thing)
    sink = io.BytesIO()
    pickler = _Fingerprinter(sink, 5)
    pickler.fast = not kinds.is_pickled(type(thing))  # Without the memo, equal values give equal bytes.
    try:
        pickler.dump(sorted(map(repr, thing)) if isinstance(thing, set | frozenset) else thing)
    except Exception:
        return None
    return f"{sink.tell()} {zlib.crc32(sink.getbuffer())}"


def glance(thing: Any) -> str:
    """Shows most changes, and is never dear."""
    is_small = getattr(thing, "nbytes", _PIECE_BYTES) < _PIECE_BYTES
    return str(fingerprint(thing) if is_small else _hint(thing))


def _hint(thing: Any) -> object:
    """Shows many changes at no cost."""
    if isinstance(thing, torch.Tensor):
        return thing.data_ptr(), tensors.writes_to(thing)
    return len(thing) if isinstance(thing, list | dict | set) else None


def _of_tensor(tensor: torch.Tensor) -> str:
    dense = tensors.dense(tensor)
    flat = dense.as_strided((dense.numel(),), (1,))
    size, stride = _PIECE_BYTES // flat.element_size(), len(flat) // _PIECES
    pieces = (
        [flat] if stride <= size else [flat[start : start + size] for start in range(0, len(flat), stride)]
    )
    sample = fingerprints.sample(pieces).cpu()
    return f"{tensor.dtype}{tuple(tensor.shape)} {zlib.crc32(tensors.memory(sample))}"


def _of_array(array: Any) -> str:
    flat = array.ravel("K").view("uint8")
    if not flat.flags.writeable:  # torch would warn.
        return f"{array.dtype}{array.shape} {zlib.crc32(flat[:: 1 + len(flat) // _PIECE_BYTES].tobytes())}"
    return f"{array.dtype}{array.shape} {_of_tensor(torch.from_numpy(flat))}"


def _is_numeric_array(thing: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return bool(numpy and isinstance(thing, numpy.ndarray) and not thing.dtype.hasobject)


class _Fingerprinter(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.nn.Parameter | torch.nn.Module | torch.optim.Optimizer):
            raise pickle.PicklingError("it is trained")
        if isinstance(value, torch.Tensor):
            if not tensors.is_plain(value):
                raise pickle.PicklingError("it is no plain tensor")
            dense = tensors.dense(value).cpu().contiguous()
            return str, (f"{value.dtype}{value.shape}{zlib.crc32(tensors.memory(dense))}",)
        return NotImplemented
