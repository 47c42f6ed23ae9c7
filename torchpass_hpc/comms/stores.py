"""Follows the script's own use of torch's stores.

The job's store is replaced with each generation. So every rank logs what it writes there, the log is part of
its snapshot, and the script's calls then go to the new store, which is filled from the logs of all ranks.
"""

import functools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal, NamedTuple, NoReturn

import msgspec
import torch.distributed as dist

from torchpass_hpc.comms import errors
from torchpass_hpc.stored import stored_as

Answers = list[tuple[str, Any]]
"""The calls of a section, each with its result."""

_WRITES = ("set", "add", "append", "compare_set", "delete_key", "multi_set", "queue_push", "queue_pop")
_READS = ("get", "multi_get", "check", "wait", "queue_len", "num_keys", "list_keys")
_MOST_CALLS = 200_000
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.02
_STOCK: Any = dist.Store
"""Only its subclasses are patched, so its methods are the real ones."""

_LoggedMethod = Literal["set", "add", "append", "delete_key", "queue_push", "queue_pop"]
_SharedWrites = dict[str, list[tuple[tuple[int, int], _LoggedMethod, tuple[bytes | int, ...]]]]
"""A log as it lies in the store. Anyone who reaches the store can change that, so it is no pickle."""


@stored_as("store_log")
@dataclass
class Log:
    """One rank's writes to the job's store."""

    generation: int = 0
    writes: dict[str, list[tuple[tuple[int, int], str, tuple[Any, ...]]]] = field(default_factory=dict)
    """By key: each write's place in the order of all ranks' writes, its method and its values."""


@dataclass
class _Server:
    """What a store and the PrefixStores over it talk to."""

    name: str
    port: int = 0
    is_the_jobs: bool = False
    is_private: bool = False
    """It is no outside service, but the job's snapshots cannot hold its keys."""
    is_written: bool = False


class _View(NamedTuple):
    server: _Server
    prefix: str


class Stores:
    """One for the process. It does nothing until `follow`."""

    def __init__(self) -> None:
        self.in_setup = True
        self.queue_names: set[str] = set()
        """Of the queues in any HashStore, with their prefixes. torch has no way to list them."""
        self._views: dict[int, _View] = {}
        self._log = Log()
        self._logged = 0
        self._root: dist.Store | None = None
        self._moved: dist.Store | None = None
        """Where the script's keys are once they have moved."""
        self._is_filled = False
        self._ranks = 0
        self._hosted: list[int] = []
        self._is_restarting = False
        self._answers: Answers | None = None
        self._expected: deque[tuple[str, Any]] | None = None
        self._mismatch: Callable[[str], NoReturn] = _fail
        self._needs_restart: Callable[[str], object] = str
        self._refuse: Callable[[str], object] = str

    def follow(
        self, is_restarting: bool, needs_restart: Callable[[str], None], refuse: Callable[[str], None]
    ) -> None:
        self._is_restarting, self._needs_restart, self._refuse = is_restarting, needs_restart, refuse
        for kind in (dist.TCPStore, dist.FileStore, dist.PrefixStore):
            self._patch_constructor(kind)
            for name in (*_WRITES, *_READS, "clone"):
                if hasattr(_STOCK, name):
                    setattr(kind, name, self._method(name))
        if hasattr(_STOCK, "queue_push"):
            self._follow_queues(dist.HashStore)
            self._follow_queues(dist.PrefixStore)

    def note_default(self, store: dist.Store) -> None:
        """The default group is about to be made on it."""
        if view := self._views.get(id(store)):
            if view.server.is_written and not view.server.is_the_jobs:
                self._refuse(
                    f"the script writes to {view.server.name} before init_process_group; do so after"
                )
            view.server.is_the_jobs = True
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        self._root = store
        self._announce_hosted()

    def note_successor(self, old: dist.Store, new: dist.Store) -> None:
        if view := self._views.get(id(old)):
            self._note(new, view)

    def prefix_of(self, store: object) -> str | None:
        """None unless it is a view of the job's store."""
        view = self._views.get(id(store))
        return view.prefix if view and view.server.is_the_jobs else None

    def in_memory(self, store: object) -> dist.Store | None:
        """The HashStore that it is, or that it is a PrefixStore over, unless that stands for the job's."""
        if type(store) is dist.PrefixStore and self.prefix_of(store) is not None:
            return None
        while type(store) is dist.PrefixStore:
            store = store.underlying_store
        return store if type(store) is dist.HashStore else None

    def view_at(self, prefix: str, timeout: timedelta) -> dist.Store:
        """For a restore, after which all its calls are sent on."""
        store = dist.HashStore()
        store.set_timeout(timeout)
        view = dist.PrefixStore("", store)
        self._note(view, _View(_Server("the job's store", is_the_jobs=True), prefix))
        return view

    def begin_section(self, expected: Answers | None, mismatch: Callable[[str], NoReturn] | None) -> None:
        """With `expected`, the calls have been made before, and get the same answers."""
        self._answers, self._mismatch = [], mismatch or _fail
        self._expected = None if expected is None else deque(expected)

    def end_section(self) -> Answers:
        answers, self._answers, self._expected = self._answers, None, None
        return answers or []

    def capture(self) -> Log:
        return self._log

    def restore(self, log: Log | None) -> None:
        self._log = log or self._log
        self._logged = sum(map(len, self._log.writes.values()))
        if self._is_restarting and self._root and dist.is_initialized():
            self.move_to(self._root)

    def move_to(self, root: dist.Store) -> None:
        """Every rank calls it. None waits: the first that needs the keys puts them there."""
        self._root, self._moved, self._is_filled = root, dist.PrefixStore("torchpass/script", root), False
        self._log.generation += 1
        self._is_restarting, self._ranks = False, dist.get_world_size()
        _STOCK.set(root, f"torchpass/log/{dist.get_rank()}", _pack(self._log))

    def _note(self, store: dist.Store, view: _View) -> None:
        self._views[id(store)] = view
        weakref.finalize(store, self._views.pop, id(store), None).atexit = False

    def _patch_constructor(self, kind: Any) -> None:
        construct = kind.__init__

        def construct_and_note(store: Any, *args: Any, **kwargs: Any) -> None:
            construct(store, *args, **kwargs)
            if kind is dist.PrefixStore:
                given = dict(zip(("prefix", "store"), args, strict=False)) | kwargs
                under = self._views.get(id(given["store"])) or _View(_Server("a store"), "")
                self._note(store, _View(under.server, f"{under.prefix}{given['prefix']}/"))
            elif kind is dist.FileStore:
                self._note(store, _View(_Server(f"the FileStore {store.path}", is_private=True), ""))
            else:
                self._note_tcp(store, bool(args[3] if len(args) > 3 else kwargs.get("is_master")))

        kind.__init__ = construct_and_note

    def _follow_queues(self, kind: Any) -> None:
        push = kind.queue_push

        @functools.wraps(push)
        def queue_push(store: dist.Store, key: str, value: Any) -> None:
            if self.in_memory(store):
                view = self._views.get(id(store))
                self.queue_names.add((view.prefix if view else "") + key)
            push(store, key, value)

        kind.queue_push = queue_push

    def _note_tcp(self, store: dist.TCPStore, is_master: bool) -> None:
        server = _Server(f"the TCPStore on port {store.port}", store.port, is_private=is_master)
        self._note(store, _View(server, ""))
        if is_master:
            self._needs_restart("the script serves a TCPStore, whose clients would lose it")
            self._hosted.append(store.port)
            self._announce_hosted()
        elif str(store.port) == os.environ.get("MASTER_PORT"):
            server.is_the_jobs, self._root = True, self._root or store

    def _announce_hosted(self) -> None:
        """To its clients, a store that a rank serves looks like any outside service."""
        while self._root and self._hosted:
            _STOCK.set(self._root, f"torchpass/served/{self._hosted.pop()}", "")

    def _method(self, name: str) -> Callable[..., Any]:
        stock = getattr(_STOCK, name)

        @functools.wraps(stock)
        def method(store: dist.Store, *args: Any, **kwargs: Any) -> Any:
            if not (view := self._views.get(id(store))):
                return stock(store, *args, **kwargs)
            if name == "clone":
                self._note(clone := stock(store), view)
                return clone
            if view.server.is_the_jobs:
                call = functools.partial(self._on_the_jobs, store, view.prefix, name, *args, *kwargs.values())
            else:
                call = functools.partial(stock, store, *args, **kwargs)
                if name in _WRITES:
                    self._note_write_elsewhere(view.server)
                if not view.server.is_private or view.server.port:
                    return call()
            return self._answer(f"{name} {args[:1]}", call)

        return method

    def _note_write_elsewhere(self, server: _Server) -> None:
        server.is_written = True
        if self.in_setup:
            return
        if server.port and self._root and not server.is_private:
            server.is_private = _STOCK.check(self._root, [f"torchpass/served/{server.port}"])
        if server.is_private:
            self._refuse(
                f"the script writes to {server.name} as it trains, and no snapshot holds those keys; "
                "use a PrefixStore over the process group's store"
            )

    def _answer(self, signature: str, call: Callable[[], Any]) -> Any:
        if self._answers is None or threading.current_thread() is not threading.main_thread():
            return call()
        if self._expected is None:
            try:
                answer = call()
            except dist.DistStoreError as error:
                answer = error
        elif self._expected and self._expected[0][0] == signature:
            answer = self._expected.popleft()[1]
        else:
            self._mismatch(f"the script's use of a store does not match its record, at {signature}")
        if len(self._answers) < _MOST_CALLS:
            self._answers.append((signature, answer))
        if isinstance(answer, dist.DistStoreError):
            raise answer
        return answer

    def _on_the_jobs(self, store: Any, prefix: str, name: str, *args: Any) -> Any:
        _raise_if_aborted()
        try:
            if name in ("num_keys", "list_keys"):
                self._refuse(f"the script calls {name} on the job's store, where torch's own keys change")
                return getattr(_STOCK, name)(self._moved or store)
            if name == "multi_set":
                for key, value in zip(*args, strict=True):
                    self._on_the_jobs(store, prefix, "set", key, value)
                return None
            timeout = args[1] if name == "wait" and len(args) > 1 else store.timeout
            if self._moved:
                self._fill(self._moved, timeout)
                store = dist.PrefixStore(prefix[:-1], self._moved) if prefix else self._moved
            return self._run(store, prefix, name, args, timeout)
        except dist.DistNetworkError as error:
            raise dist.DistBackendError(f"the job's store is out of reach: {error}") from error

    def _run(self, store: dist.Store, prefix: str, name: str, args: Any, timeout: timedelta) -> Any:
        key, *values = args
        if name in ("get", "multi_get", "wait"):
            _wait(lambda: _STOCK.check(store, [key] if name == "get" else key), key, timeout)
        elif name == "queue_pop" and values != [False]:
            _wait(lambda: _STOCK.queue_len(store, key), key, timeout)
        if name not in _WRITES:
            return getattr(_STOCK, name)(store, *args)
        # Before the write, so that whoever has seen it comes later in the order.
        order = (self._log.generation, _STOCK.add(self._root, "torchpass/order", 1))
        result = getattr(_STOCK, name)(store, *args)
        if name == "compare_set":
            if result != (values[1].encode() if isinstance(values[1], str) else values[1]):
                return result
            name, values = "set", values[1:]
        self._add_to_log(prefix + key, order, name, () if name == "queue_pop" else tuple(values))
        return result

    def _add_to_log(self, key: str, order: tuple[int, int], name: str, values: tuple[Any, ...]) -> None:
        if self._logged >= _MOST_CALLS:
            self._refuse(f"the script has over {_MOST_CALLS} writes in the job's store; use fewer keys")
            return
        writes = self._log.writes.setdefault(key, [])
        if name in ("set", "delete_key"):
            self._logged -= len(writes)
            writes.clear()
        if not (writes and name == writes[-1][1] == "add" and values == (0,)):  # That is how a count is read.
            writes.append((order, name, values))
            self._logged += 1

    def _fill(self, moved: dist.Store, timeout: timedelta) -> None:
        if self._is_filled:
            return
        root, logs = self._root, [f"torchpass/log/{rank}" for rank in range(self._ranks)]
        if _STOCK.add(root, "torchpass/filling", 1) == 1:
            _wait(lambda: _STOCK.check(root, logs), logs, timeout)
            writes = [
                (order, name, key, values)
                for log in _STOCK.multi_get(root, logs)
                for key, own in msgspec.msgpack.decode(log, type=_SharedWrites).items()
                for order, name, values in own
            ]
            for _, name, key, values in sorted(writes, key=lambda write: write[0]):
                # A rank may have popped what another pushed only after its own snapshot.
                if name != "queue_pop" or _STOCK.queue_len(moved, key):
                    getattr(_STOCK, name)(moved, key, *values)
                else:
                    raise dist.DistBackendError(f"the queue {key} in the job's store cannot be restored")
            _STOCK.set(root, "torchpass/filled", "")
        _wait(lambda: _STOCK.check(root, ["torchpass/filled"]), logs, timeout)
        self._is_filled = True


def _pack(log: Log) -> bytes:
    return msgspec.msgpack.encode(
        {
            key: [(order, name, [*map(_plain, values)]) for order, name, values in writes]
            for key, writes in log.writes.items()
        }
    )


def _plain(value: Any) -> bytes | int:
    """As the store takes it. A count may be a tensor, and a text an enum."""
    if isinstance(value, str):
        return value.encode()
    return bytes(value) if isinstance(value, bytes | bytearray) else int(value)


def _wait(is_ready: Callable[[], object], keys: object, timeout: timedelta) -> None:
    """torch's own wait would outlast the rank that was to set the keys."""
    deadline, pause = time.monotonic() + (timeout or timedelta.max).total_seconds(), _SHORTEST_PAUSE
    while not is_ready():
        _raise_if_aborted()
        if time.monotonic() > deadline:
            raise dist.DistStoreError(
                f"wait timeout after {timeout.total_seconds() * 1000:.0f}ms, keys: {keys}"
            )
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE)


def _raise_if_aborted() -> None:
    if errors.is_aborted():
        raise dist.DistBackendError(errors.ABANDONED)


def _fail(reason: str) -> NoReturn:
    raise SystemExit(f"torchpass: {reason}")


STORES = Stores()
