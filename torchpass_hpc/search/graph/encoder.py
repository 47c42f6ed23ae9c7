"""Walks the objects under some roots, and encodes them as a graph."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum, auto
from typing import Any, Protocol

import torch
from torch.utils.data import Dataset

from torchpass_hpc import refusal
from torchpass_hpc.catalog import kinds
from torchpass_hpc.catalog.kinds import LEAST_ADDRESS
from torchpass_hpc.refusal import Refusal, describe
from torchpass_hpc.search import iterators
from torchpass_hpc.search.graph import large_objects, naming, process_local
from torchpass_hpc.search.graph.chunks import Chunks
from torchpass_hpc.search.graph.naming import Unserializable
from torchpass_hpc.search.graph.nodes import HOLE, OWN, Graph, Node, Value, is_special, way_to
from torchpass_hpc.search.graph.process_local import ProcessValue
from torchpass_hpc.search.graph.setup_objects import SetupObjects
from torchpass_hpc.search.graph.unchanged import Changed, UnchangedPart, Wave
from torchpass_hpc.source import name_usage

MOST_NODES = 300_000
_PLAIN = kinds.ATOMS

Loose = tuple[list[Value], list[int]]
"""The items of a long container that are in no chunk, and their positions."""


class Purpose(Enum):
    SETUP = auto()
    SNAPSHOT = auto()
    EPOCH = auto()
    """Enough for a prologue to take the same way: small values, and whatever can be had of the rest."""
    PAIRING = auto()
    CHECK = auto()


class Encodes(Protocol):
    def encode(self, thing: Any, encoder: "Encoder") -> Node: ...


class Encoder:
    """Gives each object under some roots a node. `codec_of` says how, and gives None for a plain value."""

    def __init__(
        self, setup: SetupObjects, purpose: Purpose, codec_of: Callable[[type], Encodes | None]
    ) -> None:
        self._codec_of = codec_of
        self.setup = setup
        self.purpose = purpose
        self.graph = Graph()
        self.objects: list[Any] = []
        self.numbers: dict[int, int] = {}
        """By an object's id."""
        self.storages: dict[object, tuple[int, list[int]]] = {}
        """For each, its block and the nodes of its tensors."""
        self.described: list[int] = []
        """The nodes that this walk makes, rather than takes over."""
        self.by_codec: dict[str, list[int]] = {}
        """Of those."""
        self.part: UnchangedPart | None = None
        self.chunks: Chunks | None = None
        self.hook_tables: dict[int, tuple[int, str]] = {}
        self.is_setup = purpose is Purpose.SETUP
        self.is_strict = purpose is Purpose.SNAPSHOT
        self.has_contents = purpose not in (Purpose.SETUP, Purpose.PAIRING)
        self.is_passed_over: Callable[[Any], bool] | None = None
        self._own = process_local.ProcessFacts() if self.is_setup else None
        self._omits_own = purpose in (Purpose.SNAPSHOT, Purpose.EPOCH)
        self._texts = setup.large_objects.texts
        self._left = refusal.names_to_leave()
        self.number = 0
        """Of the node that is being described."""
        self._replaced: list[Any] = []
        self._later: list[tuple[int, Callable[[], Node]]] = []
        self._done = self._records = 0
        self._free: list[int] = []
        self._waves: list[Wave] = []
        self._obstacles: list[tuple[int, Unserializable]] | None = None
        """To be judged once the graph is whole, since the way to one may lead through any node."""

    def take_over(self, part: UnchangedPart) -> None:
        """Before the walk, which raises `Changed` if any of the part has changed or is out of reach."""
        self.part, self.numbers, self.objects = part, dict(part.numbers), [None] * len(part.nodes)
        self.graph.nodes, self.graph.blocks = list(part.nodes), list(part.blocks)
        self._free, self._waves, self._obstacles = list(part.free), part.waves[::-1], []
        self.graph.payloads = [None] * sum(len(part.by_codec.get(each, ())) for each in ("tensor", "whole"))

    def all_of(self, codec: str) -> list[Any]:
        """The objects, also of the nodes that are taken over."""
        numbers = (*(self.part.by_codec.get(codec, ()) if self.part else ()), *self.by_codec.get(codec, ()))
        return list(map(self.objects.__getitem__, numbers))

    def add(self, things: Iterable[Any]) -> None:
        """With all that they lead to, and whatever else has been given a number meanwhile."""
        for each in things:
            self.value(each)
        self._walk()

    def finish(self) -> None:
        from_setup, objects = self.setup.numbers, self.objects
        self.graph.from_setup = {
            each: from_setup[id(objects[each])] for each in self.described if id(objects[each]) in from_setup
        }
        self.graph.from_setup |= {
            self.numbers[id(each)]: from_setup[id(each)] for each in self._replaced if id(each) in from_setup
        }
        if self.part:
            self.part.check_names(objects)
            if self.purpose is not Purpose.EPOCH:  # Whose part has only tensors that are left out.
                kept = [*self.part.tensors(objects), *self.part.wholes(objects)]
                self.graph.payloads[: len(kept)] = kept
            obstacles, self._obstacles = self._obstacles, None
            for number, obstacle in obstacles or ():
                self.refuse_unless_idle(number, obstacle)

    def value(self, thing: Any) -> Value:
        kind = type(thing)
        if (kind in _PLAIN and id(thing) not in self._texts) or (kind is int and thing < LEAST_ADDRESS):
            return thing
        if (number := self.numbers.get(id(thing))) is None:
            if kind is tuple and self._is_plain(thing):
                return thing
            if kind not in _PLAIN and self._codec_of(kind) is None:
                return thing
            if not self._free:
                self._free.append(len(self.objects))
                self.objects.append(None)
                self.graph.nodes.append(HOLE)
            number = self.numbers[id(thing)] = self._free.pop()
            self.objects[number] = thing
            self.described.append(number)
        elif self.part and self.objects[number] is None:
            self.objects[number] = thing
            if number in self.part.pinned:
                self.described.append(number)
        return [number]

    def in_chunks(self, owner: object, items: list[Any], keys: list[Any] | None = None) -> Loose | None:
        """Returns the `items` and `keys` for the present node. None if chunks will not do."""
        assert self.chunks
        both = [items] if keys is None else [items, keys]
        if id(owner) in self.setup.own or id(owner) in self.setup.process_values:
            return None
        if self._texts and not all(self._texts.isdisjoint(map(id, each)) for each in both):
            return None
        found = [self.chunks.of(owner, each, are_keys=each is keys) for each in both]
        if keys is not None and any(loose for _, loose in found):
            return None
        chunks, loose = found[0]
        self._records += sum(each.records for each in chunks)
        self._check_count()
        self.graph.chunks[self.number] = [[chunk.packed for chunk in each] for each, _ in found]
        return list(map(self.value, loose.values())), list(loose)

    def values(self, things: Iterable[Any]) -> list[Value]:
        listed = list(things)
        if len(listed) > 16:
            types = set(map(type, listed))
            if types <= _PLAIN or (types <= {int, float} and all(map(LEAST_ADDRESS.__gt__, _ints(listed)))):
                return listed
        return list(map(self.value, listed))

    def attributes(self, owner: object, members: Mapping[str, Any]) -> dict[str, Value]:
        left = self._left
        carried = {
            name: each
            for name, each in members.items()
            if type(name) is str and not is_special(name) and name not in left
        }
        return dict(zip(carried, self.entries(owner, carried), strict=True))

    def entries(self, owner: object, members: Mapping[Any, Any]) -> list[Value]:
        if self._own:
            self._note_own(self._own, owner, members)
        if not (self._omits_own or self._own):
            return self.values(members.values())
        code, process_values = self.setup.own.get(id(owner), {}), self.setup.process_values.get(id(owner), {})
        if not (code or process_values):
            return self.values(members.values())
        return [
            OWN
            if code.get(key, OWN) is each and not _has_learnt(each)
            else process_values[key]
            if key in process_values and process_values[key].value is each
            else self.value(each)
            for key, each in members.items()
        ]

    def is_from_setup(self, thing: object) -> bool:
        return self.is_setup or id(thing) in self.setup.numbers

    def constant(self, thing: object) -> str | None:
        """The fingerprint of a large thing that is as the set-up left it."""
        if self.is_setup:
            self.setup.large_objects.note(thing)
        return self.setup.large_objects.fingerprint(thing)

    def stand_in(self, thing: Any) -> Any:
        """For the present object, which stays alive so that its id is not used again."""
        self._replaced.append(self.objects[self.number])
        self.objects[self.number], self.numbers[id(thing)] = thing, self.number
        return thing

    def later(self, describe: Callable[[], Node]) -> Node:
        """For the present node, once all else has been found."""
        self._later.append((self.number, describe))
        return HOLE

    def is_excused(self, thing: object) -> bool:
        """Whether the script has said how to save it."""
        if self._obstacles is not None:
            raise Changed
        way = way_to(self.graph.nodes, self.numbers[id(thing)])
        holders, labels = [self.objects[each] for each, _ in way], [label for _, label in way]
        return self.setup.exemptions.excuses(holders, labels, thing)

    def refuse_unless_idle(self, number: int, obstacle: Unserializable) -> None:
        """It does not matter if nothing can look at it, or if a loader's batches would show it."""
        if not self.is_strict:
            return
        if self._obstacles is not None:
            self._obstacles.append((number, obstacle))
            return
        if self.is_excused(self.objects[number]):
            return
        way = way_to(self.graph.nodes, number)
        holders, labels = [self.objects[each] for each, _ in way], [label for _, label in way]
        data_sets = {id(self.objects[each]) for each, _ in way if isinstance(self.objects[each], Dataset)}
        if data_sets and not data_sets.isdisjoint(map(id, iterators.objects_being_read())):
            return
        name = naming.last_own_name(way)
        is_variable = any(self.graph.nodes[each].codec == "scope" and label == name for each, label in way)
        owners = (type(holder) for holder, label in zip(holders, labels, strict=True) if label == name)
        is_for_library = any(name in kinds.names_in_libraries(each) for each in owners)
        if (
            is_variable
            or is_for_library
            or not name_usage.is_assigned_attribute(name)
            or name_usage.may_be_read(name)
        ):
            raise Refusal(naming.explain(self.graph.nodes, number, obstacle))

    def _note_own(
        self, process: process_local.ProcessFacts, owner: object, members: Mapping[Any, Any]
    ) -> None:
        for key, each in members.items():
            if type(each) in (str, bytes) and len(each) > large_objects.LARGE_BYTES:
                self.setup.large_objects.note(each)
            elif facts := process.facts_in(key, each):
                self.setup.process_values.setdefault(id(owner), {})[key] = ProcessValue(each, facts)
            # A hook's number may be another in a new process.
            elif process_local.is_mere_code(each) and not (isinstance(key, str) and "_hooks " in key):
                self.setup.own.setdefault(id(owner), {})[key] = each

    def _with_assigned(self, thing: Any, node: Node) -> Node:
        """What the script sets on a tokenizer or a logger is carried, though the object is not."""
        members = getattr(thing, "__dict__", None)
        if hasattr(type(thing), "added_tokens_decoder"):
            self._check_vocabulary(thing)
        is_frozen = getattr(getattr(type(thing), "__dataclass_params__", None), "frozen", False)
        if type(members) is not dict or is_frozen:
            return node
        assigned = {
            name: members[name]
            for name in sorted((members.keys() & name_usage.assigned_from_outside()) - node.attributes.keys())
            if (kinds.is_scalar(members[name]) or type(members[name]) in (list, dict, set, torch.Tensor))
            and not hasattr(getattr(type(thing), name, None), "__set__")
        }
        return (
            node._replace(attributes=node.attributes | self.attributes(thing, assigned)) if assigned else node
        )

    def _check_vocabulary(self, tokenizer: Any) -> None:
        try:
            count = len(tokenizer.added_tokens_decoder)
        except (NotImplementedError, AttributeError):
            return
        if self.setup.own.setdefault(id(tokenizer), {}).setdefault("added tokens", count) != count:
            raise Unserializable("is a tokenizer that has been given new tokens", "add them in the set-up")

    def _is_plain(self, thing: Any) -> bool:
        kind = type(thing)
        if kind is tuple:
            return len(thing) <= large_objects.WIDE and all(map(self._is_plain, thing))
        return kind in _PLAIN or (kind is int and thing < LEAST_ADDRESS)

    def _walk(self) -> None:
        nodes = self.graph.nodes
        while self._done < len(self.described) or self._waves or self._later:
            if self._done < len(self.described):
                self.number = number = self.described[self._done]
                nodes[number] = node = self._describe(self.objects[number])
                self.by_codec.setdefault(node.codec, []).append(number)
                self._done += 1
            elif self._waves:
                self._enter(self._waves.pop())
            else:
                number, describe = self._later.pop(0)
                nodes[number] = describe()

    def _enter(self, wave: Wave) -> None:
        entries = [self.objects[each] for each in wave.entries]
        if any(each is None for each in entries):
            raise Changed
        found = wave.objects(entries)
        deque(map(self.objects.__setitem__, wave.kept, found), maxlen=0)
        for each in found[len(wave.kept) :]:
            self.value(each)

    def _check_count(self) -> None:
        if self._done + self._records + (len(self.part.kept) if self.part else 0) > MOST_NODES:
            raise Unserializable(
                f"is one of over {MOST_NODES} objects to carry", "keep such data in tensors or arrays"
            )

    def _describe(self, thing: Any) -> Node:
        if id(thing) in self._texts:
            return Node("constant", type(thing).__name__, self.constant(thing))
        codec = self._codec_of(type(thing))
        assert codec
        if self.is_passed_over and self.is_passed_over(thing):
            return Node("left", type(thing).__name__)
        if self.setup.exemptions.is_saved_elsewhere(thing):
            # An iterator must not become a set-up object, which would keep it from ending.
            return Node("left" if isinstance(thing, Iterator) else "exempt", type(thing).__name__)
        if (home := self.setup.large_objects.home_of(thing)) and not self.is_setup:
            return Node("element", type(thing).__name__, home[1], items=[self.value(home[0])])
        try:
            self._check_count()
            node = codec.encode(thing, self)
            return self._with_assigned(thing, node) if node.codec == "own" else node
        except Changed:
            raise
        except Unserializable as found:
            obstacle = found
        except Exception as error:
            obstacle = Unserializable(f"cannot be read ({describe(error)})")
        self.refuse_unless_idle(self.number, obstacle)
        return Node("left", type(thing).__name__)


def _ints(numbers: list[Any]) -> Iterator[int]:
    return filter(int.__instancecheck__, numbers)


def _has_learnt(value: Any) -> bool:
    """A function can be given attributes at any time."""
    return (
        type(value).__name__ == "function" and bool(value.__dict__) and not process_local.is_mere_code(value)
    )
