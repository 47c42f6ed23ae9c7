"""The random generators that installed libraries keep in an `lru_cache`."""

import functools
import importlib
import types
from typing import Any

from torchpass_hpc.loop.data import frozen
from torchpass_hpc.transparent.graph import baseline, caches, kinds

Contents = dict[tuple[str, str], list[tuple[caches.Call, Any]]]
"""By the module and the name of each cached function."""

_CACHE = type(functools.cache(int))
_MOST_ENTRIES = 64


class CachedGenerators:
    """Any other cache of a library's is taken to give the same again, and stays with its process."""

    def __init__(self) -> None:
        self._caches: dict[tuple[str, str], Any] = {}

    def watch(self, name: str, module: Any) -> None:
        for variable, cache in baseline.attributes(module).items():
            if type(cache) is _CACHE and "cache_parameters" in vars(cache):
                function = vars(cache).get("__wrapped__")
                if type(function) is types.FunctionType and function.__module__ == name:
                    self._caches[name, variable] = cache

    def read(self) -> Contents:
        return {
            place: entries
            for place, cache in sorted(self._caches.items())
            if 0 < cache.cache_info().currsize <= _MOST_ENTRIES
            and _are_generators(entries := caches.entries(cache))
        }

    def write(self, wanted: Contents) -> None:
        for module, _ in wanted:
            importlib.import_module(module)
        present = self.read()
        for place in (present.keys() | wanted.keys()) & self._caches.keys():
            entries = wanted.get(place, [])
            if entries != present.get(place) and _are_generators(entries):
                caches.refill(self._caches[place], entries)


def _are_generators(entries: list[tuple[caches.Call, Any]]) -> bool:
    return all(
        issubclass(type(result), frozen.generator_types())
        and not kinds.is_machinery(type(result))
        and kinds.are_scalars([*arguments, *(value for _, value in keywords)])
        for (arguments, keywords), result in entries
    )
