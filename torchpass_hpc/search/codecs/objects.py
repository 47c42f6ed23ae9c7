"""Containers, and objects that are their attributes."""

import sys
import threading
from collections import OrderedDict, defaultdict, deque
from operator import is_
from types import SimpleNamespace
from typing import Any

from torch.utils.data import DataLoader

from torchpass_hpc import data
from torchpass_hpc.catalog import kinds
from torchpass_hpc.data.torch_internals import CACHED_ITERATOR, kept_by_loader
from torchpass_hpc.search.codecs.base import Codec
from torchpass_hpc.search.graph import background, baseline, memory, sets
from torchpass_hpc.search.graph.decoder import Decoder
from torchpass_hpc.search.graph.encoder import Encoder
from torchpass_hpc.search.graph.large_objects import WIDE
from torchpass_hpc.search.graph.nodes import CLASS, MISSING, Node, Value, is_interned
from torchpass_hpc.source import name_usage

_BUILT_IN = (list, dict, set, tuple, frozenset, deque, OrderedDict, defaultdict, SimpleNamespace)
_FACTORY = "__default_factory__"


def members_of(thing: Any) -> dict[str, Any]:
    kind = type(thing)
    members: dict[str, Any] = _dict_of(thing) if kind.__dictoffset__ or kind is threading.local else {}
    if slots := kinds.slots_of(kind):
        members = members | {
            name: value for name, slot in slots.items() if (value := _slot(slot, thing)) is not MISSING
        }
    if DataLoader in kind.__mro__:
        left = kept_by_loader(thing)
        members = {name: value for name, value in members.items() if name not in left}
    return members


def is_added(thing: Any, name: str) -> bool:
    """Whether an attribute may be the script's, on an object whose other attributes are a library's."""
    return name_usage.is_assigned_attribute(name) or name not in kinds.names_in_libraries(type(thing))


def describe_attributes(thing: Any, members: dict[str, Any], encoder: Encoder) -> dict[str, Value]:
    return encoder.attributes(thing, members) | {CLASS: encoder.value(type(thing))}


def fill_class(thing: Any, node: Node, decoder: Decoder) -> None:
    """A lazy layer changes its class, for one."""
    if type(thing).__name__ != node.kind and CLASS in node.attributes and node.codec != "partial":
        object.__setattr__(thing, CLASS, decoder.class_of(node))


def fill_attributes(thing: Any, node: Node, decoder: Decoder) -> None:
    """Past any `__setattr__` of the script's."""
    fill_class(thing, node, decoder)
    changed, deleted = decoder.changes(thing, node, members_of(thing))
    for name, value in (changed | dict.fromkeys(deleted, MISSING)).items():
        set_member(thing, name, value)


def set_member(thing: Any, name: str, value: Any) -> None:
    """MISSING deletes it."""
    slot = kinds.slots_of(type(thing)).get(name)
    if value is MISSING and name == CACHED_ITERATOR and isinstance(thing, DataLoader):
        setattr(thing, name, None)
    elif value is MISSING:
        slot.__delete__(thing) if slot else _dict_of(thing).pop(name, None)
    else:
        slot.__set__(thing, value) if slot else _dict_of(thing).__setitem__(sys.intern(name), value)


def _dict_of(thing: Any) -> Any:
    return (
        vars(thing)
        if issubclass(type(thing), threading.local)
        else object.__getattribute__(thing, "__dict__")
    )


def _slot(slot: Any, thing: Any) -> Any:
    try:
        return slot.__get__(thing)
    except AttributeError:
        return MISSING


class Plain(Codec):
    def encode(self, thing: Any, encoder: Encoder) -> Node:
        attributes = describe_attributes(thing, members_of(thing), encoder)
        return Node("object", type(thing).__name__, None, attributes, recipe=data.key_of(thing))

    def build(self, node: Node, decoder: Decoder) -> Any:
        kind = decoder.class_of(node)
        thing = kinds.native_base(kind).__new__(kind)
        if issubclass(kind, DataLoader):
            _dict_of(thing).update(dict.fromkeys(kept_by_loader(thing)))
        return thing

    def fill(self, thing: Any, node: Node, decoder: Decoder) -> None:
        fill_attributes(thing, node, decoder)
        if node.recipe:  # A loader, whose workers the data position carries.
            data.note_found(thing, node.recipe)


class Mixed(Codec):
    """The script's subclass of a thread or a logger: it stays, but what the script keeps in it counts."""

    def encode(self, thing: Any, encoder: Encoder) -> Node:
        members = {name: each for name, each in members_of(thing).items() if is_added(thing, name)}
        if (
            isinstance(thing, threading.Thread)
            and not encoder.is_from_setup(thing)
            and background.is_over(thing)
        ):
            attributes = describe_attributes(thing, members, encoder)
            return Node("mixed", type(thing).__name__, None, attributes, recipe=True)
        return Node("mixed", type(thing).__name__, None, encoder.attributes(thing, members))

    def build(self, node: Node, decoder: Decoder) -> Any:
        return (
            background.finished_thread(decoder.class_of(node))
            if node.recipe
            else super().build(node, decoder)
        )

    def fill(self, thing: Any, node: Node, decoder: Decoder) -> None:
        fill_attributes(thing, node, decoder)


class Container(Codec):
    """Uses the built-in type's own methods, whatever a subclass makes of them."""

    def encode(self, thing: Any, encoder: Encoder) -> Node:
        kind: Any = sets.plain_type(type(thing))
        base: Any = kind if kind in _BUILT_IN else kinds.native_base(kind)
        if base.__len__(thing) > WIDE and (fingerprint := encoder.constant(thing)):
            return Node("constant", kind.__name__, fingerprint)
        attributes = (
            {}
            if kind in (list, dict, tuple, set)
            else encoder.attributes(thing, members_of(thing)) | {CLASS: encoder.value(kind)}
        )
        if issubclass(base, dict):
            is_own_dict = bool(kind.__dictoffset__) and _dict_of(thing) is thing
            entries = thing if kind is dict else dict(base.items(thing))
            if base is defaultdict:
                attributes[_FACTORY] = encoder.value(thing.default_factory)
            chunks = encoder.chunks
            if (
                chunks
                and entries
                and chunks.is_worthwhile(len(entries), next(reversed(entries.values())))
                and (loose := encoder.in_chunks(thing, list(entries.values()), list(entries)))
            ):
                return Node("dict", kind.__name__, is_own_dict, attributes, *loose)
            return Node(
                "dict",
                kind.__name__,
                is_own_dict,
                attributes,
                encoder.entries(thing, entries),
                encoder.values(entries),
            )
        # A set's order may differ between processes, so it must not be the first way to anything.
        if base in (set, frozenset):
            members, layout = sets.members(thing), sets.layout(thing)
            return encoder.later(
                lambda: Node(
                    "set",
                    kind.__name__,
                    base is frozenset,
                    attributes,
                    encoder.values(members),
                    recipe=layout,
                )
            )
        items = thing if kind is list else list(base.__iter__(thing))
        head = base.__name__, kind.__name__, thing.maxlen if base is deque else None, attributes
        is_long = encoder.chunks and (last := items[-1:]) and encoder.chunks.is_worthwhile(len(items), *last)
        if is_long and base is not tuple and (loose := encoder.in_chunks(thing, items)):
            return Node(*head, *loose)
        return Node(*head, encoder.values(items))

    def obtain(self, node: Node, live: Any, decoder: Decoder) -> Any:
        if node.codec == "tuple" or (node.codec == "set" and node.data):
            items = _items(node, decoder)
            if live is not MISSING and len(live) == len(items) and all(map(is_, live, items)):
                return live
            base: Any = tuple if node.codec == "tuple" else frozenset
            return base.__new__(decoder.class_of(node) if node.attributes else base, items)
        if live is not MISSING and (node.codec != "deque" or live.maxlen == node.data):
            return live
        kind = (
            decoder.class_of(node)
            if node.attributes
            else {"list": list, "dict": dict, "set": set}[node.codec]
        )
        thing = kinds.native_base(kind).__new__(kind)
        if node.codec == "dict" and node.data:
            object.__setattr__(thing, "__dict__", thing)
        if node.codec == "deque":
            deque.__init__(thing, (), node.data)
        return thing

    def fill(self, thing: Any, node: Node, decoder: Decoder) -> None:
        decoder.setup.large_objects.forget(id(thing))
        if node.attributes:
            fill_attributes(thing, node, decoder)
        base: Any = kinds.native_base(type(thing))
        if node.codec == "set":
            self._fill_set(thing, node, decoder)
            return
        if base is tuple:
            return
        if node.codec == "dict":
            self._fill_dict(thing, base, node, decoder)
            return
        items, present = _items(node, decoder), list(base.__iter__(thing))
        if decoder.is_lenient and len(items) == len(present):
            items = [
                old if decoder.get(value) is MISSING else new
                for value, old, new in zip(node.items, present, items, strict=True)
            ]
        if len(items) != len(present) or not all(map(is_, items, present)):
            base.clear(thing)
            base.extend(thing, items)

    def _fill_set(self, thing: Any, node: Node, decoder: Decoder) -> None:
        items = _items(node, decoder)
        if isinstance(thing, set):
            if decoder.is_lenient and any(decoder.get(each) is MISSING for each in node.items):
                return
            if not node.recipe and set(items) == thing:  # Version 1 has no order to give it.
                return
            set.clear(thing)
            set.update(thing, items)
        if node.recipe:
            sets.arrange(thing, items, node.recipe)

    def _fill_dict(self, thing: Any, base: Any, node: Node, decoder: Decoder) -> None:
        if base is defaultdict:
            (thing.default_factory,) = decoder.elements([node.attributes[_FACTORY]])
        present = dict(base.items(thing))
        entries = decoder.resolve(thing, zip(decoder.keys(node.keys or []), node.items, strict=True), present)
        if len(entries) != len(present) or any(
            not (a is b or _is_equal_key(a, b)) or not base.__contains__(thing, a)  # Its hash has changed.
            for a, b in zip(entries, present, strict=True)
        ):
            base.clear(thing)
        for key, value in entries.items():
            base.__setitem__(thing, key, value)


def _items(node: Node, decoder: Decoder) -> list[Any]:
    return decoder.keys(node.items) if node.codec == "set" else decoder.elements(node.items)


def _is_equal_key(saved: object, own: object) -> bool:
    if type(saved) is str and is_interned(saved):
        return saved is own
    return type(saved) is type(own) and type(saved) in (str, int, tuple) and repr(saved) == repr(own)


class Constant(Codec):
    def obtain(self, node: Node, live: Any, decoder: Decoder) -> Any:
        if live is MISSING or decoder.fingerprint(live) != node.data:
            raise memory.differs_from_setup(decoder.setup.large_objects.has_changed(live))
        return live


class Element(Codec):
    """Of a large object, at any depth."""

    def obtain(self, node: Node, live: Any, decoder: Decoder) -> Any:
        return baseline.child(decoder.complete(node.items[0]), node.data)


class Number(Codec):
    """So large that it may be the `id` of another object, which has another in a new process."""

    def encode(self, thing: Any, encoder: Encoder) -> Node:
        def once_all_is_found() -> Node:
            number = encoder.numbers.get(thing)
            return Node("number", "int", thing) if number is None else Node("number", "int", items=[[number]])

        return encoder.later(once_all_is_found)

    def obtain(self, node: Node, live: Any, decoder: Decoder) -> Any:
        return id(decoder.complete(node.items[0])) if node.items else node.data
