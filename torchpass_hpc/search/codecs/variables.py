"""The variables of running functions, of the script's modules and of waiting generators."""

import gc
import importlib
import inspect
import io
import re
import types
from dataclasses import dataclass
from typing import Any

import torch

from torchpass_hpc.data.torch_internals import CACHED_ITERATOR
from torchpass_hpc.search.codecs import code
from torchpass_hpc.search.codecs.base import Codec
from torchpass_hpc.search.graph.decoder import Decoder
from torchpass_hpc.search.graph.encoder import Encoder
from torchpass_hpc.search.graph.naming import Unserializable
from torchpass_hpc.search.graph.nodes import MISSING, Node
from torchpass_hpc.search.iterators import ResumableIterator
from torchpass_hpc.source import calls, resumable_generators, stock_generators
from torchpass_hpc.source.frames import read_frame, write_frame
from torchpass_hpc.source.user_code import is_own_module

_ACTS_UNSEEN = (torch.nn.Module, torch.optim.Optimizer, types.FunctionType, type, io.IOBase)


@dataclass
class Scope:
    """A frame's variables, or a module's."""

    holder: types.FrameType | types.ModuleType
    dead: frozenset[str] = frozenset()
    line: int = 0
    only: re.Pattern[str] | None = None
    cells: tuple[types.CellType, ...] = ()
    """Of the variables that its inner functions use. One that is made later must get these very cells."""

    def read(self) -> dict[str, Any]:
        if isinstance(self.holder, types.FrameType):
            return read_frame(self.holder)
        return {
            name: each for name, each in vars(self.holder).items() if not self.only or self.only.match(name)
        }

    @property
    def owner(self) -> object:
        """Stands for it from one graph to the next."""
        return self.holder.f_code if isinstance(self.holder, types.FrameType) else self.holder


class Roots(dict[str, Any]):
    """Where a graph starts."""


class Root(Codec):
    def encode(self, thing: Roots, encoder: Encoder) -> Node:
        return Node("roots", "roots", None, {name: encoder.value(each) for name, each in thing.items()})

    def fill(self, thing: Roots, node: Node, decoder: Decoder) -> None:
        for name, each in zip(node.attributes, map(decoder.get, node.attributes.values()), strict=True):
            if each is not MISSING:
                thing[name] = each


class Variables(Codec):
    def encode(self, thing: Scope, encoder: Encoder) -> Node:
        """A dead variable still counts if it holds something from the set-up that a hook may use."""
        members = {
            name: each
            for name, each in thing.read().items()
            if name not in thing.dead
            or type(each) is ResumableIterator
            or (encoder.is_from_setup(each) and _acts_unseen(each))
        }
        attributes = encoder.attributes(thing.owner, members)
        if isinstance(holder := thing.holder, types.FrameType):
            place = (
                holder.f_code.co_filename,
                holder.f_code.co_name,
                holder.f_code.co_firstlineno,
                thing.line,
            )
            return Node(
                "scope",
                f"function {holder.f_code.co_name}",
                None,
                attributes,
                encoder.values(thing.cells),
                recipe=place,
            )
        return Node(
            "module",
            "module",
            holder.__name__,
            attributes,
            recipe=(holder.__file__, "<module>", 1, thing.line),
        )

    def build(self, node: Node, decoder: Decoder) -> Any:
        if node.codec == "scope":
            raise Unserializable(f"is in {node.kind}, to which the new process has not come")
        return Scope(importlib.import_module(node.data))

    def fill(self, thing: Scope, node: Node, decoder: Decoder) -> None:
        changed, deleted = decoder.changes(thing.owner, node, thing.read(), is_live=True)
        if isinstance(thing.holder, types.FrameType):
            write_frame(thing.holder, changed, deleted)
        else:
            vars(thing.holder).update(changed)
            for name in deleted:
                del vars(thing.holder)[name]


def _acts_unseen(thing: object) -> bool:
    return isinstance(thing, _ACTS_UNSEEN) or is_own_module(type(thing).__module__)


class Generator(Codec):
    """Always made anew, and sent to the same `yield`."""

    def encode(self, thing: Any, encoder: Encoder) -> Node:
        body, frame = thing.gi_code, thing.gi_frame
        if frame is None:
            return Node("generator", "generator")
        added: dict[str, Any] = {}
        if not (resumable_generators.is_resumable(body) or thing.gi_running):
            if encoder.is_excused(thing):
                return Node("left", "generator")
            body, added = stock_generators.as_rewritten(thing) or (body, added)
        if not resumable_generators.is_resumable(body) or thing.gi_running:
            raise Unserializable(
                f"is a live generator ({body.co_name} in {body.co_filename} line {body.co_firstlineno}) "
                "that cannot be resumed",
                "make it a function of the script's own, with no `with` or `finally` around its yield; "
                "or loop over it directly",
            )
        variables = read_frame(frame) | added
        own = {name: each for name, each in variables.items() if name not in body.co_freevars}
        own = {".0": own[".0"]} if ".0" in own else own
        recipe = (code.recipe_of(body, body.co_filename), frame.f_globals["__name__"])
        place = (body.co_name, variables.get(resumable_generators.PLACE, 0), len(body.co_freevars))
        return Node(
            "generator",
            "generator",
            place,
            encoder.attributes(thing, own),
            encoder.values(_cells_of(thing)),
            recipe=recipe,
        )

    def obtain(self, node: Node, live: Any, decoder: Decoder) -> Any:
        if node.data is None:
            nothing = (each for each in range(0))
            next(nothing, None)
            return nothing
        own, shared = (
            node.items[: len(node.items) - node.data[2]],
            node.items[len(node.items) - node.data[2] :],
        )
        function = code.function_from(node.recipe[0], node.recipe[1], list(map(decoder.complete, shared)))
        if function.__code__.co_name == "<genexpr>":
            return function(decoder.complete(node.attributes[".0"]))
        parameters = inspect.signature(function).parameters.values()
        generator = function(
            *(None for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)),
            **{each.name: None for each in parameters if each.kind is each.KEYWORD_ONLY},
        )
        if place := node.data[1]:
            calls.send_to(generator, place)
        for value, cell in zip(own, _cells_of(generator), strict=False):
            decoder.live[value[0]] = cell
        return generator

    def fill(self, thing: Any, node: Node, decoder: Decoder) -> None:
        if node.data is not None and ".0" not in node.attributes:
            write_frame(thing.gi_frame, decoder.resolve(thing, node.attributes.items(), {}), [])


def _cells_of(generator: Any) -> list[types.CellType]:
    """In the order of its variables, where those from outside are the last."""
    return [each for each in gc.get_referents(generator, generator.gi_frame) if type(each) is types.CellType]


class DataIterator(Codec):
    """A `ResumableIterator`, which goes to its place once its source has been restored."""

    def encode(self, thing: ResumableIterator, encoder: Encoder) -> Node:
        source = None if thing.is_one_shot else thing.source
        mark = thing.mark() if encoder.has_contents else None
        return Node(
            "reading", "Reading", (thing.count, thing.is_over), {"source": encoder.value(source)}, recipe=mark
        )

    def build(self, node: Node, decoder: Decoder) -> Any:
        if node.attributes["source"] is None:
            raise Unserializable(
                "reads from an iterator that a new process would lack", "make a new iterator in each epoch"
            )
        return ResumableIterator.__new__(ResumableIterator)

    def fill(self, thing: ResumableIterator, node: Node, decoder: Decoder) -> None:
        source, (count, is_over) = decoder.get(node.attributes["source"]), node.data

        def go_to_place() -> bool:
            """A new pass clears a loader's `_iterator`, where a subclass may keep this very iterator."""
            kept = getattr(source, "__dict__", {}).get(CACHED_ITERATOR)
            has_moved = thing.go_to(source, count, is_over, node.recipe)
            if type(kept) is ResumableIterator:
                vars(source)[CACHED_ITERATOR] = kept
            return has_moved

        decoder.afterwards.append((decoder.number, go_to_place))
