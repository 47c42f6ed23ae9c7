"""What a map-style dataset or a collate function remembers inside a worker, such as a buffer of samples.

Small plain values are saved. Anything else that keeps changing may be a cache or may decide the next batch,
so the loader is then replayed from the start of its pass. Counters beside it are saved for the next pass.
Persistent workers' next pass would lack the rest, which is refused unless it behaves as a cache.
"""

import pickle
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from torchpass_hpc import stored
from torchpass_hpc.catalog import kinds
from torchpass_hpc.data import attributes
from torchpass_hpc.data.content_hash import ContentHasher
from torchpass_hpc.data.walk import Path, attributes_of, global_generators, globals_named, is_followed, walk
from torchpass_hpc.refusal import names_to_leave
from torchpass_hpc.source.user_code import is_own_module
from torchpass_hpc.values import rng, trees

Carried = dict[Path, tuple[bytes, bool]]
"""Each changed attribute's value, and whether it is still the set-up's object."""

_MOST_ITEMS, _MOST_BYTES = 4096, 1 << 18
_NUMBER_BYTES = 32
_SCALARS = (type(None), bool, int, float, str)
_CONTAINERS = (list, tuple, dict, set, deque)

_ITEMS_PER_BATCH = 4096
_FEW = 64
_CHANGES = 3
_NUMBERS = (int, float)

_Entries = dict[Any, tuple[bool, Any]]
"""By key or index: whether it is a number, and that number or the object's id."""


class _Look(NamedTuple):
    identity: int
    contents: bytes | None
    """None if it cannot be saved. The rest concerns such a value."""
    size: int = 0
    content_hash: int = 0


class WorkerMemory:
    """Compares the dataset's attributes and globals with those at the worker's start, after each batch.

    What cannot be saved is hashed: the larger it is, the less often. What cannot be read counts as changing.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._roots = roots
        self._things = {path: thing for path, thing in walk(roots) if attributes_of(thing)}
        self._owners = {path: attributes_of(thing) for path, thing in self._things.items()}
        self._owners[()] = dict(roots)  # One may be a closure or a plain list.
        self._names: dict[Path, set[str]] = {}
        """Of a module's globals, only those that the dataset's code names."""
        for space, name in globals_named(roots):
            self._owners[path := ("module", space["__name__"])] = space
            self._names.setdefault(path, set()).add(name)
        self._of_libraries = {path for path in self._names if not is_own_module(path[1])}
        self._left = names_to_leave()
        self._unreadable: set[Path] = set()
        self._unseen: set[Path] = set()
        self._natives: set[Path] = set()
        """Those of the unseen values that hold a native object."""
        self.buffers = BufferDetector()
        self.lost: set[Path] = set()
        """What has changed and is not saved."""
        self.keeps_changing = False
        """Whether that is more than a file that the first batch has opened, as a new worker's will too."""
        self.is_checked = True
        """Whether the latest capture has hashed."""
        self.has_just_lost = False
        self._hashes: dict[Path, int] = {}
        self._private: set[tuple[int, int]] = set()
        self._captures = self._next_check = 0
        self._first = self._latest = self._look_at_all(check=True)
        self._counters: set[Path] = set()
        self._no_counters: set[Path] = set()
        self._first_hashes = dict(self._hashes)
        self._bound_to: dict[Path, int | None] = {}

    def capture(self, check: bool = False) -> tuple[Carried, bool]:
        """Also whether a new worker can go on from that."""
        self._captures += 1
        self.is_checked = check or self._captures >= self._next_check
        earlier, self._latest = self._latest, self._look_at_all(self.is_checked)
        is_complete, self.has_just_lost = not self._unseen, False
        self.lost |= self._unseen
        for path, now in self._latest.items():
            before = earlier[path]
            moved = [name for name, look in now.items() if look != before.get(name)]
            for name in moved:
                if now[name].contents is None:
                    self.lost.add((*path, name))
                    self.keeps_changing |= self._is_written_to(path, name)
                    is_complete, self.has_just_lost = False, True
            if moved and self._has_lost_data(path):
                self._note_counters(path, before, now)
                is_complete = False
        self.keeps_changing |= self._captures > 1 and not is_complete
        return self._carried(), is_complete and not (self.keeps_changing or self.buffers.found)

    def inherit(self, lost: Iterable[Path], keeps_changing: bool) -> None:
        """From the worker whose place this one takes."""
        self.lost.update(lost)
        self._unreadable.update(lost)
        self.keeps_changing |= keeps_changing

    def hashes(self) -> dict[Path, int]:
        """Of all that cannot be saved, as it is now."""
        self._look_at_all(check=True)
        return self._hashes

    def hashes_before_version_7(self) -> dict[Path, int]:
        """The same, as those archives have them."""
        hasher = ContentHasher(self._things.values(), self._private, opens_libraries=False)
        return {path: hasher.hash(self._members(path[:-1])[str(path[-1])]) for path in self.hashes()}

    def note_bindings(self) -> None:
        """For `kept`, after each batch."""
        for path in self._owners:
            for name, value in self._members(path).items():
                if value is not None and self._bound_to.setdefault((*path, name), id(value)) != id(value):
                    self._bound_to[(*path, name)] = None

    def kept(self) -> dict[Path, int]:
        """The hashes of the values that have changed. A handle has no contents."""
        blank = ContentHasher().hash(object())
        return {
            path: now
            for path, now in self.hashes().items()
            if now not in (blank, self._first_hashes.get(path)) and self._is_lasting(path)
        }

    def kept_natives(self) -> list[Path]:
        """Call after `kept`."""
        return sorted(filter(self._is_lasting, self._natives), key=repr)

    def _is_lasting(self, path: Path) -> bool:
        """A value that is replaced again and again is not, nor is the cache of a trusted library."""
        owner = self._things.get(path[:-1])
        return bool(self._bound_to.get(path)) and (owner is None or is_followed(type(owner).__module__))

    def restore(self, carried: Carried) -> None:
        """Also takes back what this worker would carry and the captured one had not changed."""
        mixed = {path[:-1] for path, (contents, _) in carried.items() if _number(contents) is None}
        self._counters.update(path for path in carried if path[:-1] not in mixed)
        self._latest = self._look_at_all(check=False)
        for path, (_, is_in_place) in self._carried().items():
            first = self._first[path[:-1]].get(str(path[-1]))
            if path not in carried and first and first.contents:
                self._assign(path, first.contents, is_in_place)
        self.assign(carried)

    def small_globals(self) -> Carried:
        """Those that have changed and can be saved."""
        return {path: each for path, each in self.capture()[0].items() if path[0] == "module"}

    def assign(self, carried: Carried) -> None:
        for path, (contents, is_in_place) in carried.items():
            self._assign(path, contents, is_in_place)
        self._latest = self._look_at_all(check=False)

    def _assign(self, path: Path, contents: bytes, is_in_place: bool) -> None:
        members, name, value = self._owners[path[:-1]], str(path[-1]), stored.loads(contents)
        old = members.get(name)
        if not is_in_place or isinstance(old, tuple):
            members[name] = value
        else:
            trees.refill(old, value)

    def _carried(self) -> Carried:
        """A value beside lost data may be its key, and wrong without it."""
        carried: Carried = {}
        for path, now in self._latest.items():
            first, has_lost = self._first[path], self._has_lost_data(path)
            for name, look in now.items():
                is_safe = not has_lost or (*path, name) in self._counters
                if look.contents is not None and look != first.get(name) and is_safe:
                    is_in_place = name in first and look.identity == first[name].identity != 0
                    carried[(*path, name)] = (look.contents, is_in_place)
        return carried

    def _has_lost_data(self, path: Path) -> bool:
        """As against what a function or a class keeps, such as an `lru_cache`."""
        lost = [str(each[-1]) for each in self.lost if each[:-1] == path]
        return not all(callable(self._members(path).get(name)) for name in lost)

    def _is_written_to(self, path: Path, name: str) -> bool:
        first = self._first[path].get(name)
        value = self._members(path)[name]
        return bool(first and first.identity == id(value) and hasattr(type(value), "shape"))

    def _note_counters(self, path: Path, before: dict[str, _Look], now: dict[str, _Look]) -> None:
        """A number that only grows, also while no handle or cache changes, is not the key of one."""
        moved = {name: look for name, look in now.items() if look != before.get(name)}
        is_alone = self.is_checked and all(look.contents is not None for look in moved.values())
        for name, look in moved.items():
            old, new = _number(before[name].contents) if name in before else 0, _number(look.contents)
            if old is None or new is None or new < old:
                self._no_counters.add((*path, name))
            elif is_alone:
                self._counters.add((*path, name))
        self._counters -= self._no_counters

    def _members(self, path: Path) -> dict[str, Any]:
        members = self._owners[path]
        if path in self._names:
            return {name: members[name] for name in self._names[path] if name in members}
        return members | ({"__class__": type(self._things[path])} if path in self._things else {})

    def _look_at_all(self, check: bool) -> dict[Path, dict[str, _Look]]:
        hasher = ContentHasher(self._things.values(), self._private, self._carried_generators)
        if check:
            self._hashes = {}
        looks = {path: self._look(path, hasher) for path in self._owners}
        if check:  # Often at first, when a cache shows itself.
            self._next_check = self._captures + 1 + min(self._captures, hasher.batches_to_pay())
        return looks

    def _carried_generators(self) -> list[object]:
        return [*global_generators(), *(thing for _, thing in walk(self._roots))]

    def _look(self, path: Path, hasher: ContentHasher) -> dict[str, _Look]:
        looks, generators = {}, rng.rng_types()
        for name, value in self._members(path).items():
            place = (*path, name)
            # A library's flag may say that it has set itself up, which a new worker has yet to do.
            if type(value) in _SCALARS and not (type(value) is bool and path in self._of_libraries):
                looks[name] = _Look(0, pickle.dumps(value))
            elif not isinstance(value, generators):  # `AttributeState` has those.
                size = len(value) if isinstance(value, _CONTAINERS) else 0
                if (contents := self._contents(place, value)) is not None:
                    looks[name] = _Look(id(value), contents)
                    continue
                if name in self._left:
                    continue
                if isinstance(value, list | deque | dict):
                    self.buffers.look(place, value)
                if place not in self._hashes:
                    self._hashes[place] = hasher.hash(value)
                    self._note_unseen(place, hasher)
                looks[name] = _Look(id(value), None, size, self._hashes[place])
        return looks

    def _note_unseen(self, path: Path, hasher: ContentHasher) -> None:
        """The native part of a tokenizer or an open data set is known to keep nothing."""
        is_resource = kinds.is_process_local(type(self._things.get(path[:-1])))
        if (hasher.has_met_native or hasher.has_given_up) and not is_resource:
            self._unseen.add(path)
            self._natives.update([path] if hasher.has_met_native else [])

    def _contents(self, path: Path, value: Any) -> bytes | None:
        is_readable = path not in self._unreadable and type(value) is not bool
        if is_readable and (contents := small_contents(value)) is not None:
            return contents
        self._unreadable.add(path)
        return None


def small_contents(value: Any) -> bytes | None:
    """None unless it is small and plain."""
    is_short = not isinstance(value, _CONTAINERS) or len(value) <= _MOST_ITEMS
    if is_short and (type(value) in _SCALARS or _is_private_and_small(value)):
        return attributes.freeze_plain(value, _MOST_BYTES)
    return None


def name_of(path: Path) -> str:
    return ".".join(map(str, path[1:] if path[0] == "module" else path))


def _number(contents: bytes | None) -> float | None:
    value = stored.loads(contents) if contents and len(contents) <= _NUMBER_BYTES else None
    return value if type(value) in (int, float) else None


def _is_private_and_small(value: Any) -> bool:
    """Shared memory is the training process's to change."""
    if isinstance(value, torch.Tensor):
        return value.layout is torch.strided and value.nbytes <= _MOST_BYTES and not value.is_shared()
    if type(value).__name__ == "ndarray":
        return bool(value.nbytes <= _MOST_BYTES and value.flags.owndata)
    return isinstance(value, _CONTAINERS) or type(value).__module__ == "numpy"


class BufferDetector:
    """Tells a buffer from a cache, among the containers that cannot be saved. Keeps no entry alive.

    A cache gains and loses entries, and a new worker fills it again. A buffer depends on what was loaded
    before: it is added to, or its entries are overwritten. A long container is read less often.
    """

    def __init__(self) -> None:
        self.found = ""
        """The name of the first buffer."""
        self._latest: dict[Path, _Entries] = {}
        self._looks: Counter[Path] = Counter()
        self._changes: Counter[Path] = Counter()

    def look(self, path: Path, container: Any) -> None:
        self._looks[path] += 1
        if self.found or self._looks[path] % (1 + len(container) // _ITEMS_PER_BATCH):
            return
        is_dict = isinstance(container, dict)
        pairs = list(dict.items(container) if is_dict else enumerate(container))
        now = {
            key: (True, each) if type(each) in _NUMBERS and each == each else (False, id(each))
            for key, each in pairs
            if each is not None
        }
        before, self._latest[path] = self._latest.get(path, now), now
        if now == before:
            return
        if _is_overwritten(before, now) or (not is_dict and _is_added_to(before, now, len(pairs))):
            self._changes[path] += 1
            if self._changes[path] >= _CHANGES:
                self.found = name_of(path)


def _is_overwritten(before: _Entries, now: _Entries) -> bool:
    """A small cache may have dropped an entry and loaded it again. A new shard replaces all of them."""
    changed = [old for key, old in before.items() if now.get(key, old) != old]
    if not changed or not before.keys() <= now.keys() or len(changed) > len(before) / 2:
        return False
    return len(before) > _FEW or any(is_number for is_number, _ in changed)


def _is_added_to(before: _Entries, now: _Entries, length: int) -> bool:
    """Of a sequence without gaps, which keeps most of its objects as it grows or moves along."""
    old, new = set(before.values()), set(now.values())
    is_moved = len(now) > len(before) or all(now.get(key) != before[key] for key in list(before)[:_FEW])
    return len(now) == length and is_moved and len(old & new) > len(old) / 2
