"""Functions, classes and modules: the script's own can remember things too."""

import enum
import functools
import importlib
import marshal
import sys
import types
import weakref
from contextvars import ContextVar
from typing import Any

from torchpass_hpc.catalog import kinds
from torchpass_hpc.search.codecs import objects
from torchpass_hpc.search.codecs.base import Codec, made_too_late
from torchpass_hpc.search.graph import lru_caches, process_local
from torchpass_hpc.search.graph.decoder import Decoder
from torchpass_hpc.search.graph.encoder import Encoder
from torchpass_hpc.search.graph.naming import Unserializable
from torchpass_hpc.search.graph.nodes import MISSING, Node, is_special
from torchpass_hpc.source import name_usage
from torchpass_hpc.source.user_code import is_own_code, is_own_module

_GLOBAL_GENERATORS = (("torch", "default_generator"), ("random", "_inst"), ("numpy.random.mtrand", "_rand"))
_CONTENTS = "value"


def global_generator_name(thing: object) -> tuple[str, str] | None:
    return next((name for name in _GLOBAL_GENERATORS if process_local.look_up(*name) is thing), None)


@functools.cache
def recipe_of(code: types.CodeType, path: str) -> bytes:
    """Code objects of different files can be equal, hence the path."""
    return marshal.dumps(code)


def function_from(recipe: bytes, module: str, cells: list[Any]) -> types.FunctionType:
    return types.FunctionType(
        marshal.loads(recipe), vars(importlib.import_module(module)), closure=tuple(cells) or None
    )


def _by_name(thing: Any) -> Node | None:
    if isinstance(thing, types.ModuleType):
        return Node("named", "module", (thing.__name__, ""))
    if process_local.is_importable(thing):
        return Node("named", type(thing).__name__, (thing.__module__, thing.__qualname__))
    return None


def _is_our_patch(function: types.FunctionType) -> bool:
    """It stands for a library's function, and its closure leads into this package."""
    home = str(function.__globals__.get("__name__"))
    return (
        home.startswith("torchpass_hpc.")
        and function.__module__ != home
        and not is_own_module(function.__module__)
    )


def _by_package(function: types.FunctionType) -> Node | None:
    """A patch may stand only where a package exports the function."""
    package = kinds.module_of(function)
    while package := package.rpartition(".")[0]:
        if process_local.look_up(package, function.__qualname__) is function:
            return Node("named", "function", (package, function.__qualname__))
    return None


class Named(Codec):
    """What a new process finds by importing it."""

    def encode(self, thing: Any, encoder: Encoder) -> Node:
        return _by_name(thing) or Node("own", type(thing).__name__)

    def obtain(self, node: Node, live: Any, decoder: Decoder) -> Any:
        if node.data[0] not in sys.modules:
            importlib.import_module(node.data[0])
        return process_local.look_up(*node.data)


class Function(Codec):
    def encode(self, thing: Any, encoder: Encoder) -> Node:
        code, module = thing.__code__, thing.__globals__.get("__name__")
        if not is_own_code(code):
            is_process_local = kinds.is_process_local_name(f"{module}.")
            if not is_own_module(thing.__module__) and (named := _by_name(thing)):
                return named
            if (is_patch := _is_our_patch(thing)) and (named := _by_package(thing)):
                return named
            if is_process_local or is_patch or module in sys.stdlib_module_names:
                return Node("own", "function", items=encoder.values([getattr(thing, "__wrapped__", None)]))
        attributes = encoder.attributes(thing, vars(thing))
        attributes["__defaults__"], attributes["__kwdefaults__"] = encoder.values(
            [thing.__defaults__, thing.__kwdefaults__]
        )
        for name, cell in zip(code.co_freevars, thing.__closure__ or (), strict=True):
            if name != "__class__" or not encoder.is_from_setup(thing):
                attributes[f"__cell {name}__"] = encoder.value(cell)
        recipe = (module, thing.__qualname__, recipe_of(code, code.co_filename))
        return Node("function", f"function {code.co_name}", None, attributes, recipe=recipe)

    def obtain(self, node: Node, live: Any, decoder: Decoder) -> Any:
        if node.data == kinds.CACHE:
            return _obtain_cache(node, live, decoder)
        module, name, recipe = node.recipe
        code = marshal.loads(recipe)
        cells = [node.attributes.get(f"__cell {each}__") for each in code.co_freevars]
        if live is MISSING and "<" not in name:
            found = process_local.look_up(module, name)
            live = found if getattr(getattr(found, "__code__", None), "co_name", "") == code.co_name else live
        if (
            live is not MISSING
            and live.__code__.co_code == code.co_code
            and live.__code__.co_names == code.co_names
        ):
            own = live.__closure__ or ()
            if all(not value or decoder.get(value) is cell for value, cell in zip(cells, own, strict=True)):
                return live
        made = function_from(recipe, module, [decoder.complete(each) for each in cells])
        made.__qualname__ = name
        return made

    def fill(self, thing: Any, node: Node, decoder: Decoder) -> None:
        if node.data == kinds.CACHE:
            _fill_cache(thing, node, decoder)
            return
        objects.fill_attributes(thing, node, decoder)
        thing.__defaults__, thing.__kwdefaults__ = decoder.elements(
            node.attributes[each] for each in ("__defaults__", "__kwdefaults__")
        )


class Cell(Codec):
    """Of a closure, or a context variable."""

    def encode(self, thing: Any, encoder: Encoder) -> Node:
        try:
            members = {_CONTENTS: thing.get() if type(thing) is ContextVar else thing.cell_contents}
        except (ValueError, LookupError):
            members = {}
        return Node("cell", type(thing).__name__, None, encoder.attributes(thing, members))

    def build(self, node: Node, decoder: Decoder) -> Any:
        return types.CellType() if node.kind == "cell" else super().build(node, decoder)

    def fill(self, thing: Any, node: Node, decoder: Decoder) -> None:
        contents = decoder.resolve(thing, node.attributes.items(), {})
        if type(thing) is ContextVar:
            if contents:
                thing.set(contents[_CONTENTS])
        elif contents:
            thing.cell_contents = contents[_CONTENTS]
        elif not node.attributes:
            thing.cell_contents = None
            del thing.cell_contents


class Class(Codec):
    def encode(self, thing: Any, encoder: Encoder) -> Node:
        if not is_own_module(thing.__module__) or isinstance(thing, enum.EnumMeta):
            return Named().encode(thing, encoder)
        members = {
            name.strip("_") + " method" if _is_dunder(name) and callable(each) else name: each
            for name, each in _class_members(thing)
        }
        attributes = encoder.attributes(thing, members)
        bases = encoder.values(each for each in thing.__bases__ if is_own_module(each.__module__))
        return Node(
            "class",
            f"class {thing.__name__}",
            None,
            attributes,
            bases,
            recipe=(thing.__module__, thing.__qualname__),
        )

    def build(self, node: Node, decoder: Decoder) -> Any:
        importlib.import_module(node.recipe[0])
        return process_local.look_up(*node.recipe) or super().build(node, decoder)

    def fill(self, thing: Any, node: Node, decoder: Decoder) -> None:
        decoder.elements(node.items)
        changed, deleted = decoder.changes(thing, node, vars(thing))
        for name, value in changed.items():
            if " " not in name:
                type.__setattr__(thing, name, value)
        for name in deleted:
            type.__delattr__(thing, name)


def _class_members(kind: type) -> list[tuple[str, Any]]:
    """Special methods may have defaults that change. Other special names are mostly a library's tables."""
    return [
        (name, each)
        for name, each in vars(kind).items()
        if (type(each) is types.FunctionType and is_own_code(each.__code__))
        or (_is_class_variable(name, each) and not hasattr(type(each), "__set__"))
    ]


def _is_class_variable(name: str, value: Any) -> bool:
    if not _is_dunder(name):
        return name != "_abc_impl"
    is_data = type(value) in (int, float) or (name_usage.is_used_as_attribute(name) and not callable(value))
    return is_data and not is_special(name) and not name.startswith(("__dataclass", "__pydantic"))


def _is_dunder(name: str) -> bool:
    return name[:2] == "__" == name[-2:]


class Method(Codec):
    """Bound, in Python or in C."""

    def encode(self, thing: Any, encoder: Encoder) -> Node:
        owner = getattr(thing, "__self__", None)
        if isinstance(thing, types.MethodType):
            return Node(
                "method", "method", None, {"__self__": encoder.value(owner)}, [encoder.value(thing.__func__)]
            )
        if owner is None or isinstance(owner, types.ModuleType) or type(owner).__name__ == "PyCapsule":
            name = (thing.__module__, thing.__name__)
            return (
                Node("named", "method", name)
                if process_local.look_up(*name) is thing
                else Node("own", "method")
            )
        return Node("method", "method", thing.__name__, {"__self__": encoder.value(owner)})

    def obtain(self, node: Node, live: Any, decoder: Decoder) -> Any:
        owner = decoder.get(node.attributes["__self__"])
        function = decoder.get(node.items[0]) if node.items else None
        if owner is MISSING or function is MISSING:
            return live
        if (
            live is not MISSING
            and live.__self__ is owner
            and getattr(live, "__func__", None) is function
            and node.data in (None, live.__name__)
        ):
            return live
        return types.MethodType(function, owner) if function else getattr(owner, node.data)


class Partial(Codec):
    def encode(self, thing: Any, encoder: Encoder) -> Node:
        attributes = objects.describe_attributes(thing, vars(thing), encoder)
        return Node(
            "partial", "partial", None, attributes, encoder.values([thing.func, thing.args, thing.keywords])
        )

    def build(self, node: Node, decoder: Decoder) -> Any:
        return functools.partial.__new__(decoder.class_of(node), print)

    def fill(self, thing: Any, node: Node, decoder: Decoder) -> None:
        thing.__setstate__((*map(decoder.complete, node.items), vars(thing)))
        objects.fill_attributes(thing, node, decoder)


class Wrapper(Codec):
    """`staticmethod`, `property`, `lru_cache` and the like. A cache is carried with what it holds."""

    def encode(self, thing: Any, encoder: Encoder) -> Node:
        inner = (
            getattr(thing, "__wrapped__", None)
            or getattr(thing, "fget", None)
            or getattr(thing, "func", None)
        )
        if not is_own_module(getattr(inner, "__module__", None)):
            return Named().encode(thing, encoder)
        if not hasattr(thing, "cache_info"):
            return Node("own", type(thing).__name__, items=encoder.values([inner]))
        entries = lru_caches.entries(thing)
        if entries and not isinstance(inner, types.FunctionType):
            raise Unserializable(
                "has cached what a class or a method gave", "put the cache on a plain function"
            )
        items = encoder.values([inner, *(result for _, result in entries), *(call for call, _ in entries)])
        return Node(
            "function", type(thing).__name__, kinds.CACHE, items=items, recipe=thing.cache_parameters()
        )


def _obtain_cache(node: Node, live: Any, decoder: Decoder) -> Any:
    inner = decoder.get(node.items[0])
    if live is not MISSING and (inner is MISSING or inner is live.__wrapped__):
        return live
    return functools.lru_cache(**node.recipe)(decoder.complete(node.items[0]))


def _fill_cache(cache: Any, node: Node, decoder: Decoder) -> None:
    count = len(node.items) // 2
    results = [decoder.get(each) for each in node.items[1 : 1 + count]]
    entries = zip(decoder.keys(node.items[1 + count :]), results, strict=True)
    lru_caches.refill(cache, [(call, result) for call, result in entries if call and result is not MISSING])


class Member(Codec):
    """Of an enumeration."""

    def encode(self, thing: Any, encoder: Encoder) -> Node:
        return Node(
            "member",
            type(thing).__name__,
            thing._name_,
            items=encoder.values([type(thing), thing._value_ if isinstance(thing, enum.Flag) else None]),
        )

    def obtain(self, node: Node, live: Any, decoder: Decoder) -> Any:
        kind = type(live) if live is not MISSING else decoder.complete(node.items[0])
        return kind[node.data] if node.items[1] is None else kind(node.items[1])


class WeakReference(Codec):
    """Or a proxy. It follows its target, if anything else leads to that."""

    def encode(self, thing: Any, encoder: Encoder) -> Node:
        def once_all_is_found() -> Node:
            if (number := encoder.numbers.get(id(target := _target(thing)))) is None or target is None:
                return Node("left", "weakref")
            return Node("weakref", "weakref", type(thing) in weakref.ProxyTypes, items=[[number]])

        return encoder.later(once_all_is_found)

    def obtain(self, node: Node, live: Any, decoder: Decoder) -> Any:
        if (target := decoder.get(node.items[0])) is MISSING:
            raise made_too_late(node.kind)
        if live is not MISSING and _target(live) is target:
            return live
        return weakref.proxy(target) if node.data else weakref.ref(target)


def _target(reference: Any) -> Any:
    if type(reference) not in weakref.ProxyTypes:
        return weakref.ref.__call__(reference)
    try:
        return reference.__repr__.__self__
    except (ReferenceError, AttributeError):
        return None
