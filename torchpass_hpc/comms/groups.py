"""Tracks the script's process groups, and gives each new backends when the membership changes.

A group from the set-up has a connection of its own, which a replacement finds by running the set-up again. A
*late* group, made during training, is known by the line that made it. A replacement may or may not come by
that line again, alone (a group made on first use) or with everybody (a group for each validation). So after
a move, every group made there gets the same, ready connection. One that a variable holds is made again with
the variable.
"""

import inspect
import os
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn
from urllib.parse import urlparse

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torchpass_hpc.comms import backends, gloo, nccl
from torchpass_hpc.comms.backends import Backend, Kinds
from torchpass_hpc.comms.links import Generation, GroupSpec, LateGroups
from torchpass_hpc.comms.stores import STORES
from torchpass_hpc.stored import stored_as
from torchpass_hpc.values.replicas import abbreviate

LATE_NCCL = "the script makes an NCCL group during training; make it during set-up"

_NO_DEVICE: dict[str, Any] = {"device_id": None}
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_REMADE_NAMES = 1 << 30
"""torch numbers its groups. From here on no number is taken."""

_current: "Groups | None" = None


def late_group_recipe(group: dist.ProcessGroup) -> tuple[Any, ...] | None:
    """A function and its arguments, by which the group's members make it again in new processes."""
    found = _current.tracked(group) if _current else None
    if not (_current and found and group.group_name.isdecimal()) or found[0] in _current.setup_specs:
        return None
    number = int(group.group_name) % _REMADE_NAMES + _REMADE_NAMES
    return _remake, found[0], number, found[1].ranks, found[1].timeout, str(dist.get_backend(group))


@stored_as("late_group")
def _remake(*arguments: Any) -> dist.ProcessGroup:
    assert _current
    return _current.remake(*arguments)


class Groups:
    """Owns a spec for each of the script's process groups, and swaps their backends at a new generation.

    The script's thread makes and switches groups. Other threads only list them.
    """

    def __init__(self, on_obstacle: Callable[[str], None], before_nccl: Callable[[bool], None]) -> None:
        global _current
        _current = self
        self.setup_specs: dict[str, GroupSpec] = {}
        self.calls = 0
        """How often the script has asked for a group."""
        self._late_specs: dict[str, GroupSpec] = {}
        self._tracked: dict[str, tuple[str, GroupSpec]] = {}
        """By the group's name: its spec, and the key to that."""
        self._ready: dict[str, gloo.Backend] = {}
        self._made: Counter[tuple[int, ...]] = Counter()
        self._remade_key = ""
        self._in_setup = True
        self._detached = False
        self._generation: Generation | None = None
        self._on_obstacle = on_obstacle
        self._before_nccl = before_nccl
        self._make_group = c10d._new_process_group_helper
        self._split_group = dist.ProcessGroup.split_group
        self._rendezvous = c10d.rendezvous
        c10d._new_process_group_helper = self._make_tracked_group
        dist.ProcessGroup.split_group = lambda *args, **kwargs: self._split(*args, **kwargs)  # type: ignore[method-assign]

    def detach(self, rank: int, specs: dict[str, GroupSpec], mismatch: Callable[[str], NoReturn]) -> None:
        """In a replacement: make groups without any peer, until `switch`."""
        self._detached = True
        self.setup_specs = dict(specs)

        def rendezvous(url: str, rank_given: int = -1, size: int = -1, **_: Any) -> Any:
            yield _Untouchable(mismatch), rank, size if size > 0 else int(os.environ["WORLD_SIZE"])

        c10d.rendezvous = rendezvous  # type: ignore[assignment]

    def end_setup(self) -> None:
        self._in_setup = STORES.in_setup = False
        in_use = {key for _, key, _ in self._in_use()}
        self.setup_specs = {key: spec for key, spec in self.setup_specs.items() if key in in_use}

    def late(self) -> LateGroups:
        wanted = {*(key for _, key, _ in self._in_use()), *self._ready}
        specs = {key: spec for key, spec in self._late_specs.items() if key in wanted}
        return LateGroups(specs, c10d._world.group_count)

    def tracked(self, group: dist.ProcessGroup) -> tuple[str, GroupSpec] | None:
        return self._tracked.get(c10d._world.pg_names.get(group, ""))

    def remake(
        self, key: str, number: int, ranks: tuple[int, ...], timeout: timedelta, backend: str
    ) -> dist.ProcessGroup:
        """Ranks outside it take no part, so it must not count among the groups that all have made."""
        if known := [group for group, name in c10d._world.pg_names.items() if name == str(number)]:
            return known[0]
        count, c10d._world.group_count, self._remade_key = c10d._world.group_count, number, key
        try:
            group: dist.ProcessGroup = dist.new_group(list(ranks), timeout, backend)
        finally:
            c10d._world.group_count, self._remade_key = count, ""
        return group

    def count_on_from(self, late: LateGroups) -> None:
        """After a warm restart, so that no later group gets the number of one that has been made again."""
        c10d._world.group_count = max(c10d._world.group_count, late.count)

    def communicators(self) -> list[Backend]:
        """The NCCL backends, in an order that all ranks share."""
        return [
            backends.held(group, spec.kinds)["nccl"] for group, _, spec in self._in_use() if spec.uses("nccl")
        ]

    def switch(self, generation: Generation, late: LateGroups) -> list[Backend]:
        """Points every group at the new generation. Returns the old backends, for the caller to drop."""
        replaced = list(self._ready.values())
        self._generation, self._detached = generation, False
        for group, key, own in self._in_use():
            spec = self.setup_specs.get(key) or late.specs.get(key)
            if spec and key not in generation.kept:
                replaced += backends.held(group, own.kinds).values()
                self._connect(group, spec, generation.backends.get(key))
            store = dist.PrefixStore(f"groups/{spec.name if spec else key}", generation.store)
            STORES.note_successor(c10d._world.pg_map[group][1], store)
            c10d._world.pg_map[group] = (c10d._world.pg_map[group][0], store)
        if dist.is_initialized():
            STORES.move_to(generation.store)
        self._ready = {key: generation.backends[key] for key in late.specs}
        self._late_specs = dict(late.specs)
        generation.backends = {}
        self._made.clear()
        c10d._world.group_count = late.count
        c10d.rendezvous = self._rendezvous
        dist.ProcessGroup.get_group_store = _store_of  # type: ignore[method-assign, assignment]
        os.environ.update(MASTER_ADDR=generation.address.host, MASTER_PORT=str(generation.address.port))
        return replaced

    def _in_use(self) -> list[tuple[dist.ProcessGroup, str, GroupSpec]]:
        """In order of creation. Another thread may ask while the script makes one."""
        names = list(c10d._world.pg_names.items())
        return [(group, *self._tracked[name]) for group, name in names if name in self._tracked]

    def _connect(self, group: dist.ProcessGroup, spec: GroupSpec, connected: gloo.Backend | None) -> None:
        assert self._generation
        made = {"gloo": connected}
        if spec.uses("nccl"):
            self._before_nccl(True)
            like, store = backends.held(group, spec.kinds)["nccl"], self._generation.store
            store.set_timeout(like.options._timeout)
            made["nccl"] = nccl.create(
                store, spec.name, spec.ranks, spec.ranks[group.rank()], like, group.bound_device_id
            )
        backends.install(group, spec.kinds, made)
        if group.bound_device_id and made.get("nccl"):
            made["nccl"].eager_connect_single_device(group.bound_device_id)  # type: ignore[union-attr]

    def _admits(self, kinds: Kinds) -> bool:
        """A group is about to be made. Whether it can be tracked."""
        self.calls += 1
        if set(kinds.values()) == {"fake"}:  # For a mesh's unused dimension. It has no peer to lose.
            return False
        if obstacle := backends.obstacle(kinds):
            self._on_obstacle(obstacle)
        if any("nccl" in kind for kind in kinds.values()):  # "nccl2" and its like have the same watchdog.
            if not (self._in_setup or obstacle):
                self._on_obstacle(LATE_NCCL)
            self._before_nccl(not obstacle)
        return not obstacle

    def _make_tracked_group(self, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(self._make_group).bind(*args, **kwargs).arguments
        kinds, known = backends.kinds_of(given["backend"]), set(c10d._world.pg_names)
        if not dist.is_initialized():
            STORES.note_default(given["store"])
        if given.get("enable_reconfigure"):
            self._on_obstacle("the script reconnects a process group itself, with enable_reconfigure")
        is_tracked = self._admits(kinds)
        if is_tracked and (self._detached or self._generation):
            with backends.unconnected():
                group, store = self._make_group(**given | _NO_DEVICE)
        else:
            with gloo.noting_backends():
                group, store = self._make_group(**given)
        if is_tracked and isinstance(group, dist.ProcessGroup) and group not in known:
            # The new NCCL backend chooses a device if the script has not.
            group.bound_device_id = given.get("device_id") or group.bound_device_id
            self._track(
                group, given["global_ranks_in_group"] or range(given["group_size"]), given["timeout"], kinds
            )
        return group, store

    def _split(self, parent: dist.ProcessGroup, members: list[int], **given: Any) -> dist.ProcessGroup | None:
        """What `dist.split_group` and DeviceMesh come down to when the default group has a device."""
        devices = {device.type for device in given.get("device_types") or parent._device_types}
        kinds = {
            device: kind
            for device, kind in backends.kinds_of(dist.get_backend(parent)).items()
            if device in devices
        }
        is_tracked = self._admits(kinds)
        group: dist.ProcessGroup | None
        if is_tracked and (self._detached or self._generation):
            group = (
                backends.unconnected_split(parent, kinds, members, given)
                if parent.rank() in members
                else None
            )
        else:
            with gloo.noting_backends():
                group = self._split_group(parent, members, **given)
        if is_tracked and group:
            group.bound_device_id = parent.bound_device_id
            self._track(
                group, [dist.get_global_rank(parent, each) for each in members], given["timeout"], kinds
            )
        return group

    def _track(
        self, group: dist.ProcessGroup, ranks: Sequence[int], timeout: timedelta, kinds: Kinds
    ) -> None:
        ranks = tuple(ranks)
        members, since = abbreviate(ranks), self._generation.number if self._generation else 0
        spec = GroupSpec(f"{members}/{since}/{self._made[ranks]}", ranks, timeout, kinds)
        key = spec.name if self._in_setup else self._remade_key or f"{members} at {_calling_line()}"
        self._tracked[group.group_name] = (key, spec)
        if obstacle := backends.obstacle_in(group, kinds):
            self._on_obstacle(obstacle)
        if key in self._ready and not spec.uses("nccl"):
            self._connect(group, spec, self._ready[key])
            return
        self._made[ranks] += 1
        (self.setup_specs if self._in_setup else self._late_specs)[key] = spec
        if generation := self._generation:
            generation.store.set_timeout(timeout)
            generation.connect({key: spec}, ranks[group.rank()])
            self._connect(group, spec, generation.backends.pop(key, None))


_own_store = dist.ProcessGroup.get_group_store


def _store_of(group: dist.ProcessGroup) -> dist.Store:
    """Emptying a group also drops its own reference to the store."""
    return c10d._get_process_group_store(group) if group in c10d._world.pg_map else _own_store(group)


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


def _calling_line() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def is_alone() -> bool:
    return not dist.is_initialized() or dist.get_world_size() == 1


def collectives_made() -> int:
    """By the present backends, of which a new one starts from nothing."""
    count = 0
    for group in list(c10d._world.pg_map):
        with suppress(RuntimeError):  # Some backends do not count.
            count += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count


def redirect_init_process_group(address: Mapping[str, str]) -> None:
    """Sends it to the launcher's store, wherever the script has told it to go.

    A script written for `srun python` names a host and port of its own, and expects rank 0 to open a store
    there. Under a launcher no rank does, so it would wait for ever.
    """
    rendezvous = c10d.rendezvous

    def at_the_launchers_store(url: str, *args: Any, **kwargs: Any) -> Any:
        parts = urlparse(url)
        if parts.scheme in ("env", "tcp") and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            os.environ.update(address)
            url = f"env://?{parts.query}" if parts.query else "env://"
        return rendezvous(url, *args, **kwargs)

    c10d.rendezvous = at_the_launchers_store
