"""The state that an iterable, or its iterator, gives through state_dict()."""

import pickle
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torchpass_hpc.data.attributes import State
from torchpass_hpc.stored import stored_as
from torchpass_hpc.values.rng import FrozenRng

T = TypeVar("T")


@stored_as("source_state_dicts")
@dataclass(frozen=True)
class StateDicts:
    iterable: bytes | None
    iterator: bytes | None


def is_stateful(thing: object) -> bool:
    return all(callable(getattr(thing, name, None)) for name in ("state_dict", "load_state_dict"))


def save(iterable: object, iterator: object = None) -> StateDicts | None:
    saved = StateDicts(_dump(iterable), None if iterator is iterable else _dump(iterator))
    return saved if saved.iterable or saved.iterator else None


def reopen(
    iterable: Any, saved: StateDicts | None, start: Callable[[], T], iterator_of: Callable[[T], Any]
) -> T:
    """Calls `start`, which calls iter(iterable), so that iteration goes on from `saved`."""
    if saved is None:
        return start()
    if saved.iterable:
        iterable.load_state_dict(pickle.loads(saved.iterable))
    started = start()
    iterator = iterator_of(started)
    if saved.iterator:
        iterator.load_state_dict(pickle.loads(saved.iterator))
    elif iterator is iterable and saved.iterable and _dump(iterable) != saved.iterable:
        iterable.load_state_dict(pickle.loads(saved.iterable))  # its __iter__ rewound it
    return started


def checksum(state: State) -> int:
    """Of the generators alone: a resumed source may keep its counters differently."""
    return sum(zlib.crc32(value.data) for value in state.values() if isinstance(value, FrozenRng))


def _dump(thing: Any) -> bytes | None:
    return pickle.dumps(thing.state_dict()) if is_stateful(thing) else None
