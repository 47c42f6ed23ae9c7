"""Objects that are written in C, and those that belong to the process."""

import gc
import importlib
import io
import logging
import pickle
import sys
import threading
import warnings
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from types import MappingProxyType
from typing import Any

import torch.distributed as dist

from torchpass_hpc.catalog import kinds
from torchpass_hpc.comms.groups import late_group_recipe
from torchpass_hpc.comms.stores import STORES
from torchpass_hpc.search.codecs import objects
from torchpass_hpc.search.codecs.base import Codec
from torchpass_hpc.search.graph import background
from torchpass_hpc.search.graph.decoder import Decoder
from torchpass_hpc.search.graph.encoder import Encoder
from torchpass_hpc.search.graph.naming import Unserializable
from torchpass_hpc.search.graph.nodes import MISSING, Node
from torchpass_hpc.search.graph.process_local import look_up
from torchpass_hpc.stored import stored_as
from torchpass_hpc.values import digest, torch_internals
from torchpass_hpc.writes import monitors, queues

_FIX = "keep what it holds in tensors or plain Python values"
_LOOKED_THROUGH = ("submod", *torch_internals.PIPELINE_STAGES, "writer")
_ANNOTATIONS = ("inspect", "typing", "types")
# Made during training, these are values like any other. The first are carried as pickles.
_PICKLED_IF_LATE = (
    *(
        "torch.distributed.checkpoint.metadata.",
        "datasets.info.",
        "datasets.features.",
        "tokenizers.Encoding",
    ),
    *("pyarrow.lib.",),
)
_PLAIN_IF_LATE = (
    *("torch.distributed.checkpoint.", "datasets.arrow_dataset.Column", "subprocess.CompletedProcess"),
    *("transformers.tokenization_utils_base.BatchEncoding", "contextlib.nullcontext"),
)
_VALUE = "value"
_STAND_INS = {"lock": threading.Lock, "RLock": threading.RLock}


class ProcessLocal(Codec):
    """Each process keeps its own. What its `items` lead to is carried, but never put into it."""

    def encode(self, thing: Any, encoder: Encoder) -> Node:
        _refuse_writable_hdf5(thing)
        kind, members = type(thing), getattr(thing, "__dict__", {})
        held = [
            members[name]
            for name in _LOOKED_THROUGH
            if name in members and kinds.module_of(kind).startswith(("csv", "torch.distributed.pipelining"))
        ]
        if kind.__module__ == "_csv":
            held = [each.__self__ for each in gc.get_referents(thing) if hasattr(each, "__self__")]
        if kinds.module_of(kind).startswith(
            ("torch._ops", "torch._higher_order_ops", "torch._inductor")
        ) and (name := _operator_name(thing)):
            return Node("named", "operator", name)
        # A database's cursor that has selected nothing is only written through.
        if isinstance(thing, Iterator) and getattr(thing, "description", True):
            raise Unserializable(
                f"is a {kind.__name__}, whose place cannot be seen", "loop over a DataLoader or a list"
            )
        if kind.__module__ == "datasets.arrow_dataset" and "_indices" in members:
            return _describe_data_set(thing, encoder)
        if not encoder.is_from_setup(thing) and (node := _describe_late(thing, encoder)):
            return node
        if store := STORES.in_memory(thing):
            return Node("own", kind.__name__, items=[_keys_in(store), _queues_in(store)])
        if (settings := _settings_of(thing)) is not None:
            return Node("own", kind.__name__, None, encoder.attributes(thing, settings))
        if isinstance(thing, logging.Logger):
            return Node("own", kind.__name__, recipe=(logging.getLogger, thing.name))
        if isinstance(thing, threading.Thread) and thing.ident and not thing.is_alive():
            return Node("own", kind.__name__, recipe=(background.finished_thread,))
        if kinds.module_of(kind).startswith("tqdm") and "n" in members:
            attributes = {"n": thing.n, "iterable": encoder.value(thing.iterable)}
            return Node("own", kind.__name__, None, attributes, recipe=(_idle_bar,))
        if kind is threading.Event:
            return Node("own", "Event", None, {"_flag": thing.is_set()}, recipe=(threading.Event,))
        if kind.__module__ in _ANNOTATIONS and not encoder.is_from_setup(thing):
            return Node("own", kind.__name__, recipe=(pickle.loads, pickle.dumps(thing)))
        stand_in = _STAND_INS.get(kind.__name__)
        return Node(
            "own", kind.__name__, items=encoder.values(held), recipe=stand_in and (_lock, kind.__name__)
        )

    def obtain(self, node: Node, live: Any, decoder: Decoder) -> Any:
        """The one that this process has in a late value's place may be another step's."""
        return super().obtain(node, MISSING if node.data == _VALUE else live, decoder)

    def build(self, node: Node, decoder: Decoder) -> Any:
        return node.recipe[0](*node.recipe[1:]) if node.recipe else super().build(node, decoder)

    def fill(self, thing: Any, node: Node, decoder: Decoder) -> None:
        decoder.elements(node.items)
        if node.items and (store := STORES.in_memory(thing)):
            _set_keys(store, dict(node.items[0]))
            _set_queues(store, dict(node.items[1]))
        for name, value in decoder.resolve(
            thing, node.attributes.items(), getattr(thing, "__dict__", {})
        ).items():
            setattr(thing, name, value)


def _refuse_writable_hdf5(thing: Any) -> None:
    """An HDF5 file is whole only once it is closed. A group or a data set keeps its file open too."""
    is_h5py = isinstance(thing, getattr(sys.modules.get("h5py"), "HLObject", ()))
    if is_h5py and thing.id.valid and thing.file.mode != "r":
        raise Unserializable(
            f"keeps the HDF5 file {thing.file.filename} open for writing",
            "open it in a `with` block within the step",
        )


def _describe_data_set(data_set: Any, encoder: Encoder) -> Node:
    """A Hugging Face one is its tables, format and features. Search indexes stay the set-up's own."""
    members = dict(vars(data_set))
    if encoder.is_from_setup(data_set):
        members.pop("_indexes", None)
    attributes = dict(zip(members, encoder.values(members.values()), strict=True))
    return Node("own", type(data_set).__name__, None, attributes, recipe=(_blank, type(data_set)))


def _keys_in(store: Any) -> tuple[tuple[str, bytes], ...]:
    """Of a store that lies in this process's memory."""
    if not hasattr(store, "list_keys"):
        if store.num_keys():
            raise Unserializable("is a HashStore, whose keys this version of torch cannot list", "use a dict")
        return ()
    return tuple((key, store.get(key)) for key in sorted(store.list_keys()))


def _set_keys(store: Any, wanted: dict[str, bytes]) -> None:
    for key in dict(_keys_in(store)).keys() - wanted.keys():
        store.delete_key(key)
    for key, value in wanted.items():
        store.set(key, value)


def _queues_in(store: Any) -> tuple[tuple[str, tuple[bytes, ...]], ...]:
    """A queue can be read only by emptying it."""
    queues = {name: values for name in sorted(STORES.queue_names) if (values := _empty_queue(store, name))}
    _set_queues(store, queues)
    return tuple(queues.items())


def _set_queues(store: Any, wanted: dict[str, tuple[bytes, ...]]) -> None:
    for name in STORES.queue_names | wanted.keys():
        _empty_queue(store, name)
        for value in wanted.get(name, ()):
            store.queue_push(name, value)


def _empty_queue(store: Any, name: str) -> tuple[bytes, ...]:
    return tuple(store.queue_pop(name, False) for _ in range(store.queue_len(name)))


def _settings_of(thing: Any) -> dict[str, Any] | None:
    """A tokenizer or a processor decides the batches, and scripts change it, say to pad on the left."""
    bases = {
        base.__name__ for base in type(thing).__mro__ if kinds.module_of(base).startswith("transformers.")
    }
    if "ProcessorMixin" in bases:
        return dict(vars(thing))
    if "PreTrainedTokenizerBase" in bases:
        return {name: value for name, value in vars(thing).items() if kinds.is_scalar(value)}
    return None


def _describe_late(thing: Any, encoder: Encoder) -> Node | None:
    """None unless a new process can make the same."""
    kind, name = type(thing), kinds.full_name(type(thing))
    if name.startswith(_PICKLED_IF_LATE):
        with suppress(TypeError, pickle.PicklingError):
            pickled = pickle.dumps(thing) if encoder.has_contents else None
            return Node("own", kind.__name__, _VALUE, recipe=(pickle.loads, pickled))
    elif name.startswith(_PLAIN_IF_LATE) and kinds.native_base(kind) is object:
        return objects.Plain().encode(thing, encoder)
    elif (prefix := STORES.prefix_of(thing)) is not None:
        return Node("own", "PrefixStore", _VALUE, recipe=(_store_at, prefix, thing.timeout))
    elif kind is dist.ProcessGroup and (recipe := late_group_recipe(thing)):
        return Node("own", kind.__name__, recipe=recipe)
    elif kind is ThreadPoolExecutor and getattr(thing, "_initializer", True) is None:
        return Node("own", kind.__name__, _VALUE, recipe=(_pool, thing._max_workers, thing._shutdown))
    elif recipe := background.recipe(thing):
        is_monitor = isinstance(thing, threading.Thread) and monitors.includes(thing)  # A survivor keeps it.
        return Node("own", kind.__name__, None if is_monitor else _VALUE, recipe=recipe)
    return None


@stored_as("blank_object")
def _blank(kind: type) -> Any:
    return object.__new__(kind)


@stored_as("prefix_store")
def _store_at(prefix: str, timeout: Any) -> dist.Store:
    return STORES.view_at(prefix, timeout)


@stored_as("thread_pool")
def _pool(workers: int, is_shut_down: bool) -> ThreadPoolExecutor:
    pool = ThreadPoolExecutor(workers)
    if is_shut_down:
        pool.shutdown()
    return pool


def _operator_name(thing: Any) -> tuple[str, str] | None:
    """Sets of operators are common, and nothing is paired through a set."""
    names = (("torch", f"ops.{prefix}{thing}") for prefix in ("", "higher_order."))
    return next(
        (name for name in names if str(thing).replace(".", "").isidentifier() and look_up(*name) is thing),
        None,
    )


@stored_as("idle_bar")
def _idle_bar() -> Any:
    return importlib.import_module("tqdm").tqdm(disable=True)


@stored_as("lock")
def _lock(name: str) -> Any:
    return _STAND_INS[name]()


class EndedFuture(Codec):
    """A future that has ended. `data` says how, unless it was with a result."""

    def encode(self, thing: Any, encoder: Encoder) -> Node:
        if not thing.done():
            background.note_running(thing)
            raise Unserializable("is a future whose work does not end", "wait for its result within the step")
        if thing.cancelled():
            return Node("future", "Future", "cancelled")
        if error := thing.exception():
            return Node("future", "Future", "failed", items=[encoder.value(error)])
        return Node("future", "Future", items=[encoder.value(thing.result())])

    def obtain(self, node: Node, live: Any, decoder: Decoder) -> Any:
        future: Future[Any] = Future()
        if node.data == "cancelled":
            future.cancel()
            future.set_running_or_notify_cancel()
        else:
            (future.set_exception if node.data else future.set_result)(*decoder.elements(node.items))
        return future


class Pickled(Codec):
    def encode(self, thing: Any, encoder: Encoder) -> Node:
        # A section of an OmegaConf configuration stays a part of the whole.
        if (
            kinds.module_of(type(thing)).startswith("omegaconf")
            and (parent := vars(thing).get("_parent")) is not None
        ):
            key = thing._key()
            with suppress(LookupError, TypeError):
                if vars(parent)["_content"][key] is thing and isinstance(thing, Collection):
                    return Node("element", type(thing).__name__, key, items=[encoder.value(parent)])
        if fingerprint := encoder.constant(thing):
            return Node("constant", type(thing).__name__, fingerprint)
        return Node(
            "pickled", type(thing).__name__, recipe=pickle.dumps(thing) if encoder.has_contents else None
        )

    def obtain(self, node: Node, live: Any, decoder: Decoder) -> Any:
        return pickle.loads(node.recipe)


class Opaque(Codec):
    def encode(self, thing: Any, encoder: Encoder) -> Node:
        kind = type(thing)
        if queues.is_idle(thing):
            is_stock = kind.__module__ == "queue"
            return Node("own", kind.__name__, recipe=(kind, thing.maxsize) if is_stock else None)
        raise Unserializable(f"is a {kind.__module__}.{kind.__name__}, whose state cannot be seen", _FIX)


class Native(Codec):
    """Carried as pickle would carry it, but with the objects that it holds kept as they are."""

    def encode(self, thing: Any, encoder: Encoder) -> Node:
        name = type(thing).__name__
        with suppress(TypeError, ValueError, BufferError), memoryview(thing) as contents:
            if contents.readonly:
                return Node("own", name)
            if not isinstance(thing, bytearray) and not hasattr(thing, "append"):
                return Node("buffer", name, contents.tobytes() if encoder.has_contents else None)
        if isinstance(thing, MappingProxyType):
            items = encoder.values([_read_only, *gc.get_referents(thing)])
            return Node("reduced", name, None, {"__state__": None}, items)
        try:
            with _quietly():
                reduction = digest.reduce(thing)
        except Exception:
            return Opaque().encode(thing, encoder)
        if isinstance(reduction, str):  # A function of Cython's, for one.
            is_found = look_up(module := getattr(thing, "__module__", None), reduction) is thing
            return Node("named", name, (module, reduction)) if is_found else Opaque().encode(thing, encoder)
        make, arguments, *more = reduction
        state = more.pop(0) if more else None
        if not callable(make) or any(more):
            return Opaque().encode(thing, encoder)
        if make is iter:  # It may come back as another kind of iterator, over a list of what is left.
            name, state = "iterator", state or None
        return Node(
            "reduced", name, None, {"__state__": encoder.value(state)}, encoder.values([make, *arguments])
        )

    def obtain(self, node: Node, live: Any, decoder: Decoder) -> Any:
        if node.codec == "buffer":
            memoryview(super().obtain(node, live, decoder)).cast("B")[:] = node.data
            return live
        make, *arguments = map(decoder.complete, node.items)
        state, own = decoder.complete(node.attributes["__state__"]), decoder.live_node()
        may_stay = own is not None and (not isinstance(live, Iterator) or isinstance(live, io.IOBase))
        thing = live if may_stay and _has_arguments(live, arguments) else make(*arguments)
        if state is not None:
            with _quietly():
                thing.__setstate__(state) if hasattr(thing, "__setstate__") else vars(thing).update(state)
        return thing


@stored_as("read_only_mapping")
def _read_only(mapping: Any) -> Any:
    return MappingProxyType(mapping)


def _has_arguments(thing: Any, arguments: list[Any]) -> bool:
    own = gc.get_referents(thing) if isinstance(thing, MappingProxyType) else digest.reduce(thing)[1]
    return len(own) == len(arguments) and all(
        a is b or (type(a) is type(b) and isinstance(a, int | float | str | bytes) and a == b)
        for a, b in zip(own, arguments, strict=True)
    )


def _quietly() -> AbstractContextManager[None]:
    """Python 3.12 and 3.13 warn that itertools will stop pickling."""
    if (3, 12) <= sys.version_info < (3, 14):
        return warnings.catch_warnings(action="ignore")
    return nullcontext()
