"""What decides which kernels torch.compile builds: its cache, and the shapes that it has seen.

The cache holds the choices that were made by timing. The shapes decide which dimensions are dynamic.
"""

import importlib
import pickle
import sys
from collections.abc import Callable, Collection
from typing import Any

from torchpass_hpc.imports import when_imported

Artifact = tuple[str, str, bytes]
"""An entry of the cache: its type, its key and its content."""

_CACHE, _PROFILE = "torch.compiler._cache", "torch._dynamo.pgo"


def artifacts() -> list[Artifact]:
    """Those that this process has used. `save_cache_artifacts` would lose some from its second call on."""
    return [(each.type(), each.key, each.content) for each in _used()]


def progress() -> tuple[int, int, int]:
    """It changes with the artifacts or the shapes. A kernel is tuned only when it first runs."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    graphs, frames = counters.get("stats", {}), counters.get("frames", {})
    return graphs.get("unique_graphs", 0), frames.get("total", 0), len(_used())


def load(given: Collection[Artifact]) -> None:
    if given:
        cache = importlib.import_module(_CACHE)
        cache.CacheArtifactManager._ensure_cache_artifacts_registered()
        by_type: dict[str, list[Any]] = {}
        for kind, key, content in given:
            by_type.setdefault(kind, []).append(cache.CacheArtifactFactory.create(kind, key, content))
        cache.CacheArtifactManager.populate_caches(by_type)


def before_each_compilation(callback: Callable[[], None]) -> None:
    when_imported("torch._dynamo.callback", lambda module: module.on_compile_start(lambda _: callback()))


class SeenShapes:
    """The sizes and numbers that each compiled function has been called with."""

    def __init__(self) -> None:
        self._packed: tuple[object, bytes] = None, b""

    def capture(self) -> bytes:
        if self._packed[0] != (now := progress()):
            self._packed = now, pickle.dumps(seen) if (seen := _seen()) else b""
        return self._packed[1]

    def restore(self, packed: bytes) -> None:
        """Code that was compiled for other shapes is dropped, since its kernels may sum in another order."""
        self._packed = None, b""
        try:
            saved = pickle.loads(packed) if packed else {}
        except (AttributeError, ImportError):  # A job may resume under another release of torch.
            return
        if any(saved[at] != own if at in saved else _has_varied(own) for at, own in _seen().items()):
            sys.modules["torch._dynamo"].reset_code_caches()
        for (code, source), entry in saved.items():
            sys.modules[_PROFILE].get_code_state()[code].automatic_dynamic[source] = entry


def _has_varied(entry: Any) -> bool:
    """A number's sizes count as dynamic from the start, and so does a tensor's value."""
    return all("AutoDynamic" in repr(each) for each in (entry.scalar, (entry.size, entry.stride)))


def _used() -> Collection[Any]:
    return getattr(getattr(sys.modules.get(_CACHE), "CacheArtifactManager", None), "_seen_artifacts", ())


def _seen() -> dict[tuple[Any, str], Any]:
    states = getattr(sys.modules.get(_PROFILE), "_CODE_STATE", None) or {}
    return {
        (code, source): entry
        for code, state in states.items()
        for source, entry in state.automatic_dynamic.items()
    }
