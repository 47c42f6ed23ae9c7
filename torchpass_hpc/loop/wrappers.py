"""Finds out what stands between one of the library's loops and the script's `for`.

`enumerate`, `zip` and their like keep a count that no variable shows, and a new process would begin it again.
"""

import gc
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, FrameType, GeneratorType
from typing import Any

from torchpass_hpc.source import user_code
from torchpass_hpc.values import trees

_COUNTING = {enumerate, zip, itertools.islice, itertools.zip_longest, itertools.chain, itertools.cycle}
_COUNTING |= {itertools.accumulate, itertools.dropwhile, itertools.groupby, itertools.pairwise}
_CHANGING = {map, filter, itertools.starmap, itertools.takewhile, itertools.filterfalse}
_PROGRESS_BARS = ("tqdm", "rich", "fastprogress", "progressbar", "alive_progress")

_known: dict[tuple[CodeType, int], tuple[str, bool]] = {}


def wrapper_around(loop: FrameType) -> tuple[str, bool]:
    """For a generator's running frame: what its items pass through, and whether that remembers anything.

    The name is empty if they reach the script's own code as they are, perhaps through a progress bar.
    """
    frames = [loop]
    while (frame := frames[-1].f_back) and not _is_reader(frame.f_code):
        frames.append(frame)
    if frame is None:
        return "", False
    if (site := (frame.f_code, frame.f_lasti)) not in _known:
        _known[site] = _look(frames)
    return _known[site]


def _is_reader(code: CodeType) -> bool:
    """A generator of the script's passes the items on, and its variables are carried."""
    return user_code.is_own_code(code) and not code.co_flags & inspect.CO_GENERATOR


def _look(frames: list[FrameType]) -> tuple[str, bool]:
    for frame in frames[1:]:
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in _PROGRESS_BARS and not user_code.is_own_code(frame.f_code):
            return f"{module}.{frame.f_code.co_name}", True
    kinds = _COUNTING | _CHANGING
    wrappers = [each for each in gc.get_objects() if type(each) in kinds]
    found = [type(each) for each in wrappers if any(inner.gi_frame in frames for inner in _generators(each))]
    counting = [kind for kind in found if kind in _COUNTING]
    return ((counting or found)[0].__name__, bool(counting)) if found else ("", False)


def _generators(wrapper: object) -> Iterator[Any]:
    def held_by(node: Any) -> trees.Children:
        is_open = (type(node) is tuple and len(node) < 16) or type(node) in _COUNTING | _CHANGING
        return None if type(node) is GeneratorType else enumerate(gc.get_referents(node) if is_open else ())

    return (generator for _, generator in trees.leaves(wrapper, held_by, depth=5))
