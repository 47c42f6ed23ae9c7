"""Refuses a dataset that is loaded in the training process, and keeps a native object that cannot be read."""

from collections.abc import Iterator, Mapping

import torch

from torchpass_hpc.catalog import kinds
from torchpass_hpc.data.content_hash import ContentHasher
from torchpass_hpc.data.cursor import PositionError, attempt
from torchpass_hpc.data.state_dicts import is_stateful
from torchpass_hpc.data.walk import Path, attributes_of, is_followed, walk
from torchpass_hpc.data.worker_memory import name_of
from torchpass_hpc.refusal import LEAVE_VARIABLE, names_to_leave
from torchpass_hpc.values import trees


class NativeObjectCheck:
    """For one pass. Looks ever less often. An object that is replaced between two looks keeps nothing."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._roots = roots
        self._fetches = 0
        self._found: dict[Path, object] = {}
        self._lasting: Path | None = None
        attempt(self._look)

    def after_fetch(self) -> None:
        self._fetches += 1
        if self._fetches.bit_count() == 1 and not self._lasting:
            attempt(self._look)

    def check(self) -> None:
        if path := self._lasting:
            name = next(each for each in reversed(path) if isinstance(each, str))
            raise PositionError(
                f"a loader with no workers keeps `{name_of(path)}`, a native object whose state cannot be "
                f"seen. Set num_workers; or, if that state has no bearing on the data, set "
                f"{LEAVE_VARIABLE}={name}."
            )

    def _look(self) -> None:
        earlier, self._found = self._found, dict(_unreadable(self._roots))
        self._lasting = next((path for path, each in self._found.items() if earlier.get(path) is each), None)


def _unreadable(roots: Mapping[str, object]) -> Iterator[tuple[Path, object]]:
    """Not inside a trusted library's object, such as a tokenizer, nor inside one with a state_dict()."""
    hasher, left = ContentHasher(), names_to_leave()
    opened: set[Path] = {()}
    for path, thing in walk(roots):
        kind = type(thing)
        if path[:-1] not in opened or path[-1] in left or kinds.is_process_local(kind):
            continue
        if is_stateful(kind) and not issubclass(kind, torch.nn.Module):
            continue
        opened.add(path)
        members = attributes_of(thing).items() if is_followed(kind.__module__) else ()
        for name, each in (trees.items(thing) if kind in (dict, list, tuple) else members) or ():
            if name not in left and hasher.is_unreadable(each):
                yield (*path, name), each
