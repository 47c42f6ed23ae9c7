"""The parts that the script has registered."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from torchpass_hpc import interrupts
from torchpass_hpc.refusal import Refusal, describe
from torchpass_hpc.snapshot.layout import LiveTensors
from torchpass_hpc.snapshot.reader import SnapshotReader
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.state import in_place
from torchpass_hpc.state.unchanged import Unchanged
from torchpass_hpc.values import digest, known_sums

_SECTION = "part/"
_SMALL_BYTES = 1 << 20


@dataclass
class _Functions:
    save: Callable[[], Any] | None
    load: Callable[[Any], object] | None

    def capture(self, _: Unchanged | None = None) -> Any:
        if not (callable(self.save) and callable(self.load)):
            raise Refusal("save= and load= go together, and both are functions")
        tree = self.save()
        if tree is None:
            raise Refusal("it returned nothing; return the state instead of writing it to a file")
        return tree

    def restore(self, tree: Any) -> None:
        if self.load:
            known_sums.forget()  # Even a function of torch's may be given any tensor to write to.
            self.load(tree)


_Part = in_place.InPlaceState | _Functions


class StateRegistry:
    """What the script has given to `tp.register`, by name."""

    def __init__(self) -> None:
        self._parts: dict[str, _Part] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._parts

    def is_empty(self) -> bool:
        return not self._parts

    def has(self, thing: object) -> bool:
        return any(thing is each for part in self._restorers().values() for each in part.members())

    def load_functions(self) -> list[Callable[[Any], object]]:
        return [part.load for part in self._parts.values() if isinstance(part, _Functions) and part.load]

    def add(self, parts: Mapping[str, Any]) -> list[str]:
        """Returns the names under which they are kept. A name used before is taken over."""
        added: dict[str, _Part] = {
            name: in_place.InPlaceState(part) for name, part in parts.items() if name not in ("save", "load")
        }
        if "save" in parts or "load" in parts:
            functions = _Functions(parts.get("save"), parts.get("load"))
            added[self._name_for(functions)] = functions
        self._parts.update(added)
        return list(added)

    def note_originals(self) -> None:
        for restorer in self._restorers().values():
            restorer.note_originals()

    def members(self, kind: type[Any]) -> dict[str, Any]:
        """The registered objects of one type, under names that are the same in a replacement."""
        return {
            f"{name}/{number}": member
            for name, part in self._parts.items()
            if not isinstance(part, _Functions)
            for number, member in enumerate(each for each in part.members() if isinstance(each, kind))
        }

    def capture(self, unchanged: Unchanged | None = None) -> dict[str, Any]:
        """Live views, not copies. With `unchanged`, they are good only for `write`."""
        trees = {}
        for name, part in self._parts.items():
            with _blaming(name, "saved"):
                trees[name] = part.capture(unchanged)
        return trees

    def write(self, trees: Mapping[str, Any], writer: SnapshotWriter) -> None:
        for name, tree in trees.items():
            with _blaming(name, "serialised"):
                writer.add(_SECTION + name, tree)

    def restore(
        self, reader: SnapshotReader, names: list[str], live_tensors: LiveTensors | None = None
    ) -> None:
        """Loads the named parts, as far as the snapshot has them."""
        for name in names:
            if _SECTION + name in reader.names():
                with _blaming(name, "loaded"):
                    self._parts[name].restore(reader.load(_SECTION + name, live_tensors))

    def restore_what_fits(self, reader: SnapshotReader, live_tensors: LiveTensors) -> None:
        """For code that runs before the real restore, and may yet change which parts there are."""
        for name in self._parts:
            try:
                self.restore(reader, [name], live_tensors)
            except Refusal:
                continue

    def restore_all(
        self, reader: SnapshotReader, live_tensors: LiveTensors | None = None, ignored: Collection[str] = ()
    ) -> dict[str, digest.Digest]:
        """Loads every part. Returns those that do not then hold the tensors that they were given."""
        saved = {name.removeprefix(_SECTION) for name in reader.names() if name.startswith(_SECTION)}
        for name in saved.difference(ignored) ^ set(self._parts):
            raise Refusal(
                f"{label(name)} is registered in only one of the two processes; register it during set-up"
            )
        given = {}
        for name, part in self._parts.items():
            with _blaming(name, "loaded"):
                tree = reader.load(_SECTION + name, live_tensors)
                given[name] = digest.digest(tree, tensors_only=True)
                part.restore(tree)
        return {name: expected for name, expected in given.items() if self._difference(name, expected)}

    def check(self, incomplete: Mapping[str, digest.Digest]) -> None:
        """For what `restore_all` has returned, once the search has restored what it has found."""
        for name, expected in incomplete.items():
            if path := self._difference(name, expected):
                raise Refusal(f"loading {label(name)} does not bring back {path} as it was saved")

    def saved_tensors(self, reader: SnapshotReader, name: str) -> digest.Digest:
        return digest.digest(reader.load(_SECTION + name), tensors_only=True)

    @interrupts.passed_on()
    def copy_small(self) -> dict[str, Any]:
        """Copies of the counters and generators, which are what the prologue of an epoch tends to read."""
        copies = {}
        for name, restorer in self._restorers().items():
            if any(hasattr(type(member), "state_dict") for member in restorer.members()):
                continue
            try:
                tree = restorer.capture()
                if sum(getattr(leaf, "nbytes", 8) for _, leaf in digest.leaves(tree)) < _SMALL_BYTES:
                    with torch.no_grad():
                        copies[name] = copy.deepcopy(tree)
            except Exception:
                continue  # A move reports it, by name.
        return copies

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Takes back what the body does to the small values, in the middle of a step."""
        small = self.copy_small()
        yield
        self.restore_small(small)

    def restore_small(self, copies: Mapping[str, Any]) -> None:
        for name in copies.keys() & self._parts.keys():
            with _blaming(name, "loaded"):
                self._parts[name].restore(copy.deepcopy(copies[name]))

    def _difference(self, name: str, expected: digest.Digest, is_again: bool = False) -> str | None:
        try:
            held = digest.digest(self._parts[name].capture(), tensors_only=True)
        except Exception:
            return None  # A save function may use variables that only a first step defines.
        path = digest.first_difference(expected, held)
        # It may be a sum from before the tensor was restored.
        return (
            self._difference(name, expected, is_again=True)
            if path and known_sums.forget() and not is_again
            else path
        )

    def _restorers(self) -> dict[str, in_place.InPlaceState]:
        return {name: part for name, part in self._parts.items() if isinstance(part, in_place.InPlaceState)}

    def _name_for(self, functions: _Functions) -> str:
        """Registering the same function again replaces it; another of the same name joins it."""
        save = functions.save
        name = f"{getattr(save, '__name__', 'save')}()"
        while isinstance(held := self._parts.get(name), _Functions) and held.save != save:
            name += "'"
        return name


def label(name: str) -> str:
    return f"the save/load pair {name}" if "(" in name else f"part {name!r}"


@contextmanager
def _blaming(name: str, verb: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Refusal(f"{label(name)} cannot be {verb}: {describe(error)}") from error
