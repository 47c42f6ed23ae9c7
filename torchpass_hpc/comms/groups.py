"""Tracks the script's process groups, and gives each a new backend when the membership changes.

A *link* is one connected set of ranks. A group from the set-up has a link of its own, which a replacement
finds by running the set-up again. A *late* group, made during training, is known by the line that made it.
A replacement may or may not come by that line again, alone (a group made on first use) or with everybody
(a group for each validation). So after a move, every group made there gets the same, ready link.
"""

import inspect
import os
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torchpass_hpc.comms import gloo, severing
from torchpass_hpc.wire.messages import Address

_STORE_TIMEOUT = timedelta(seconds=60)
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)


@dataclass(frozen=True)
class Link:
    name: str
    """The same on all its ranks."""
    ranks: tuple[int, ...]
    timeout: timedelta


@dataclass
class LateGroups:
    links: dict[str, Link]
    count: int


class Generation:
    """The backends of a membership to come. Dropping it changes nothing."""

    def __init__(self, number: int, address: Address) -> None:
        self.number = number
        self.address = address
        self.store = dist.TCPStore(address.host, address.port, is_master=False, timeout=_STORE_TIMEOUT)
        self.backends: dict[str, gloo.Backend] = {}

    def connect(self, links: dict[str, Link], rank: int) -> None:
        # One order for all ranks, or two could wait for each other in different groups.
        for key, link in sorted(links.items(), key=lambda pair: pair[1].name):
            self.backends[key] = gloo.connect(self.store, link.name, link.ranks, rank, link.timeout)


class Groups:
    def __init__(self, on_obstacle: Callable[[str], None]) -> None:
        self.setup_links: dict[str, Link] = {}
        self.calls = 0
        """How often the script has asked for a group."""
        self._late_links: dict[str, Link] = {}
        self._keys: dict[str, str] = {}
        self._ready: dict[str, gloo.Backend] = {}
        self._made: Counter[tuple[int, ...]] = Counter()
        self._in_setup = True
        self._detached = False
        self._generation: Generation | None = None
        self._on_obstacle = on_obstacle
        self._make_group = c10d._new_process_group_helper
        self._rendezvous = c10d.rendezvous
        c10d._new_process_group_helper = self._make_tracked_group
        if dist.is_initialized():
            on_obstacle("torchpass_hpc was imported after init_process_group; import it at the top")

    def detach(self, rank: int, links: dict[str, Link], mismatch: Callable[[str], NoReturn]) -> None:
        """In a replacement: make groups without any peer, until `switch`."""
        self._detached = True
        self.setup_links = dict(links)

        def rendezvous(url: str, rank_given: int = -1, size: int = -1, **_: Any) -> Any:
            yield _Untouchable(mismatch), rank, size if size > 0 else int(os.environ["WORLD_SIZE"])

        c10d.rendezvous = rendezvous  # type: ignore[assignment]

    def end_setup(self) -> None:
        self._in_setup = False
        in_use = set(self._in_use().values())
        self.setup_links = {key: link for key, link in self.setup_links.items() if key in in_use}

    def late(self) -> LateGroups:
        wanted = {*self._in_use().values(), *self._ready}
        links = {key: link for key, link in self._late_links.items() if key in wanted}
        return LateGroups(links, c10d._world.group_count)

    def switch(self, generation: Generation, late: LateGroups) -> list[gloo.Backend]:
        """Points every group at the new generation. Returns the old backends, for the caller to drop."""
        replaced = list(self._ready.values())
        for group, key in self._in_use().items():
            if key in generation.backends:
                replaced += gloo.install(group, generation.backends[key])
            store = dist.PrefixStore(f"groups/{self._store_name(key, late)}", generation.store)
            c10d._world.pg_map[group] = (c10d._world.pg_map[group][0], store)
        self._ready = {key: generation.backends[key] for key in late.links}
        self._late_links = dict(late.links)
        generation.backends = {}
        self._generation, self._detached = generation, False
        self._made.clear()
        c10d._world.group_count = late.count
        c10d.rendezvous = self._rendezvous
        # Emptying a group also dropped its own reference to the store.
        dist.ProcessGroup.get_group_store = c10d._get_process_group_store  # type: ignore[method-assign, assignment]
        os.environ.update(MASTER_ADDR=generation.address.host, MASTER_PORT=str(generation.address.port))
        return replaced

    def _store_name(self, key: str, late: LateGroups) -> str:
        link = self.setup_links.get(key) or late.links.get(key)
        return link.name if link else key

    def _in_use(self) -> dict[dist.ProcessGroup, str]:
        return {group: self._keys[name] for group, name in c10d._world.pg_names.items() if name in self._keys}

    def _make_tracked_group(self, *args: Any, **kwargs: Any) -> Any:
        self.calls += 1
        given = inspect.signature(self._make_group).bind(*args, **kwargs).arguments
        if obstacle := gloo.obstacle(given["backend"]):
            self._on_obstacle(obstacle)
            return self._make_group(*args, **kwargs)
        known = set(c10d._world.pg_names)
        if self._detached or self._generation:
            with gloo.unconnected():
                group, store = self._make_group(*args, **kwargs)
        else:
            with severing.noting_backends():
                group, store = self._make_group(*args, **kwargs)
        if isinstance(group, dist.ProcessGroup) and group not in known:
            ranks = tuple(given["global_ranks_in_group"] or range(given["group_size"]))
            self._track(group, ranks, given["timeout"])
        return group, store

    def _track(self, group: dist.ProcessGroup, ranks: tuple[int, ...], timeout: timedelta) -> None:
        members = _abbreviate(ranks)
        since = self._generation.number if self._generation else 0
        link = Link(f"{members}/{since}/{self._made[ranks]}", ranks, timeout)
        key = link.name if self._in_setup else f"{members} at {_calling_line()}"
        self._keys[group.group_name] = key
        if key in self._ready:
            gloo.install(group, self._ready[key])
            return
        self._made[ranks] += 1
        (self.setup_links if self._in_setup else self._late_links)[key] = link
        if self._generation:
            rank = ranks[group.rank()]
            self._generation.store.set_timeout(timeout)
            gloo.install(group, gloo.connect(self._generation.store, link.name, ranks, rank, timeout))


class _Untouchable(dist.Store):
    """A replacement's store during set-up. Nobody would answer on a real one."""

    def __init__(self, mismatch: Callable[[str], NoReturn]) -> None:
        super().__init__()
        self._mismatch = mismatch
        _kept_alive.append(self)

    def _touched(self, *_: Any) -> NoReturn:
        self._mismatch("the set-up cannot be replayed: it uses the process group's store directly")

    set = get = add = wait = check = compare_set = delete_key = num_keys = _touched  # type: ignore[assignment]


_kept_alive: list[_Untouchable] = []


def _abbreviate(ranks: Sequence[int]) -> str:
    return f"{ranks[0]}-{ranks[-1]}x{len(ranks)}-{zlib.crc32(repr(ranks).encode()):08x}"


def _calling_line() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
