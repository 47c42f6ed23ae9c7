"""What installed libraries keep in an `lru_cache`, where calling the function again may not bring it back."""

import importlib
import types
from collections.abc import Callable, Collection
from typing import Any

from torchpass_hpc.catalog import kinds, trust
from torchpass_hpc.search.graph import baseline, lru_caches
from torchpass_hpc.search.graph.baseline import Baseline, Sort
from torchpass_hpc.search.graph.setup_objects import SetupObjects
from torchpass_hpc.search.libraries import bytecode
from torchpass_hpc.values import rng

Entry = tuple[lru_caches.Call, Any]
Place = tuple[str, str]
"""A module to import, and the cache's name."""
Contents = dict[Place, tuple[bool, dict[str, Entry]]]
"""Whether a result has been seen to change, and the entries."""

_MOST_ENTRIES = 512
_MOST_BYTES = 1 << 21
_BYTES_PER_ITEM, _BYTES_PER_OBJECT = 64, 1 << 12
_DRAWS = frozenset(
    """
    random rand randn randint randperm randrange rand_like randn_like getrandbits uniform uniform_ normal
    normal_ gauss bernoulli multinomial choice choices shuffle permutation integers manual_seed
    """.split()  # noqa: SIM905
)


class LibraryCaches:
    """A result is carried if it can be changed, or if it depends on more than the function's arguments.

    The others stay with their process: a function may be cached so that it sets something up only once.
    """

    def __init__(self, setup: SetupObjects, holds_resource: Callable[[Any], bool]) -> None:
        self.left: dict[Place, list[Any]] = {}
        """The results that the latest `read` could not give, because of a resource in them."""
        self._setup, self._holds_resource = setup, holds_resource
        self._caches: dict[Place, _Cache] = {}

    def watch(self, place: Place, cache: Any) -> None:
        function = vars(cache).get("__wrapped__")
        if type(function) is not types.FunctionType or "cache_parameters" not in vars(cache):
            return
        if "<" not in function.__qualname__:
            place = function.__module__, function.__qualname__
        if trust.is_watched(function.__module__) and all(cache is not e.cache for e in self._caches.values()):
            self._caches.setdefault(place, _Cache(cache, self._setup))

    def read(self, changing: Collection[str]) -> Contents:
        """`changing` are the names of the libraries' variables that are carried."""
        contents, self.left = {}, {}
        for place, cache in sorted(self._caches.items()):
            if cache.review(changing) and (entries := self._portable(place, cache, changing)):
                contents[place] = cache.has_changed, {_label(*each): each[1] for each in enumerate(entries)}
        return contents

    def write(self, wanted: Contents, changing: Collection[str]) -> None:
        for module, _ in wanted:
            importlib.import_module(module)
        for place, cache in self._caches.items():
            if cache.review(changing) or place in wanted:
                has_changed, entries = wanted.get(place, (False, {}))
                cache.replace(self._portable(place, cache, changing), list(entries.values()), has_changed)

    def write_generators(self, wanted: Contents) -> None:
        """For a graph of small values, which may lack parts of any other result."""
        for place in wanted.keys() & self._caches.keys():
            entries = list(wanted[place][1].values())
            if all(isinstance(result, rng.rng_types()) and _is_plain(call) for call, result in entries):
                self._caches[place].replace([], entries, wanted[place][0])

    def _portable(self, place: Place, cache: "_Cache", changing: Collection[str]) -> list[Entry]:
        found = []
        for entry in cache.candidates(changing):
            if self._holds_resource(entry):
                self.left.setdefault(place, []).append(entry[1])
            else:
                found.append(entry)
        return found


class _Cache:
    """Many or large results from the set-up are only watched, and carried once one of them has changed.

    A later result may have been changed before a snapshot first sees it, so it is always carried.
    """

    def __init__(self, cache: Any, setup: SetupObjects) -> None:
        self.cache = cache
        self.has_changed = False
        self._setup = setup
        self._names: tuple[set[str], set[str]] | None = None
        self._watch_results()

    def review(self, changing: Collection[str]) -> bool:
        """Whether its `candidates` are to be carried."""
        info = self.cache.cache_info()
        self.has_changed |= self._stamp != (info.misses, info.currsize)
        if not info.currsize:
            return False
        self.has_changed = self.has_changed or any(True for _ in self._baseline.changed())
        is_small = info.currsize <= _MOST_ENTRIES and self._weight <= _MOST_BYTES
        return is_small or self.has_changed or self._is_impure(changing, False)

    def candidates(self, changing: Collection[str]) -> list[Entry]:
        if self._is_impure(changing, False):
            return lru_caches.entries(self.cache)
        is_few = self.cache.cache_info().currsize <= _MOST_ENTRIES
        if not is_few and kinds.are_scalars(lru_caches.results(self.cache)):
            return []
        may_be_impure = is_few and self._is_impure(changing, True)
        return [
            (call, result)
            for call, result in lru_caches.entries(self.cache)
            if _is_mutable(result)
            # A function that only sets something up returns one of these.
            or (
                is_few
                and type(result) not in (bool, type(None))
                and (may_be_impure or self._takes_state(call))
            )
        ]

    def replace(self, old: list[Entry], new: list[Entry], has_changed: bool) -> None:
        if old or new:
            dropped = {_identity(call) for call, _ in old}
            kept = [each for each in lru_caches.entries(self.cache) if _identity(each[0]) not in dropped]
            calls = {call for call, _ in new if _is_plain(call)}
            kept = [each for each in kept if not (_is_plain(each[0]) and each[0] in calls)]
            lru_caches.refill(self.cache, kept + new)
            self._watch_results()
        self.has_changed = has_changed

    def _watch_results(self) -> None:
        info, results = self.cache.cache_info(), lru_caches.results(self.cache)
        self._stamp = info.misses, info.currsize
        self._baseline = Baseline(hashes=lambda each: id(each) not in self._setup.numbers)
        self._weight = sum(map(_weight, self._baseline.add(filter(_is_mutable, results))))

    def _is_impure(self, changing: Collection[str], follows_calls: bool) -> bool:
        """Whether it draws random numbers, or uses a variable that changes."""
        if self._names is None:
            function = self.cache.__wrapped__
            while type(inner := vars(function).get("__wrapped__")) is types.FunctionType:
                function = inner
            reached = bytecode.reached([function.__code__], trust.package(kinds.module_of(function)))
            self._names = _names_in([function.__code__]), _names_in(reached)
        names = self._names[follows_calls]
        return not (names.isdisjoint(_DRAWS) and names.isdisjoint(changing))

    def _takes_state(self, call: lru_caches.Call) -> bool:
        """Whether an argument is an object of the script's, which may have been otherwise at the time."""
        return any(self._setup.numbers.get(id(each), -1) >= 0 and _is_mutable(each) for each in _given(call))


def _names_in(codes: list[types.CodeType]) -> set[str]:
    """With the strings that may name a variable of the environment."""
    return {
        name for code in codes for name in bytecode.mentions(code) if name in code.co_names or name.isupper()
    }


def _given(call: lru_caches.Call) -> list[Any]:
    return [*call[0], *(value for _, value in call[1])]


def _is_plain(call: lru_caches.Call) -> bool:
    return kinds.are_scalars(_given(call))


def _identity(call: lru_caches.Call) -> object:
    return tuple(map(id, _given(call))), tuple(name for name, _ in call[1])


def _label(position: int, entry: Entry) -> str:
    """A result is restored in place of the one that has its label."""
    return repr(entry[0]) if _is_plain(entry[0]) else str(position)


def _is_mutable(result: Any) -> bool:
    if issubclass(type(result), tuple | frozenset):
        return any(map(_is_mutable, result))
    if type(result) is types.FunctionType:
        return bool(result.__closure__) and trust.is_watched_code(result)
    return baseline.sort_of(type(result)) in (Sort.HOLDER, Sort.NATIVE)


def _weight(thing: Any) -> int:
    """In bytes of a tensor that would take as long to carry."""
    base = kinds.native_base(type(thing))
    if baseline.sort_of(type(thing)) is Sort.NATIVE:
        return _BYTES_PER_OBJECT + int(
            getattr(thing, "nbytes", 0) if not getattr(thing, "is_sparse", 0) else 0
        )
    return _BYTES_PER_OBJECT + _BYTES_PER_ITEM * (base.__len__(thing) if hasattr(base, "__len__") else 0)
