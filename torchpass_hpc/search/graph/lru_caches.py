"""Reads and refills an `lru_cache`. What a function gave once may differ from what it would give again."""

import functools
import gc
from types import CodeType
from typing import Any

Call = tuple[tuple[Any, ...], tuple[tuple[str, Any], ...]]
"""The arguments, and the keywords with their values."""


def entries(cache: Any) -> list[tuple[Call, Any]]:
    """Each call with its result, the least recently used first."""
    is_typed = cache.cache_parameters()["typed"]
    return [(_call(key, is_typed), result) for key, result in _table(cache)]


def results(cache: Any) -> list[Any]:
    return [result for _, result in _table(cache)]


def refill(cache: Any, wanted: list[tuple[Call, Any]]) -> None:
    """A cache takes entries only from its function, which is therefore made to give them for a moment."""
    cache.cache_clear()
    if not wanted:
        return
    function = cache.__wrapped__
    code, keyword_defaults = function.__code__, function.__kwdefaults__
    function.__code__ = _answering(len(code.co_freevars))
    try:
        for (arguments, keywords), result in wanted:
            function.__kwdefaults__ = {"torchpass_answer": result}
            cache(*arguments, **dict(keywords))
    finally:
        function.__code__, function.__kwdefaults__ = code, keyword_defaults


def _table(cache: Any) -> list[tuple[Any, Any]]:
    """A bounded one refers to each key and result itself, ahead of its table. Others have only the table."""
    held = gc.get_referents(cache)
    table = max(place for place, each in enumerate(held) if type(each) is dict and each is not vars(cache))
    if not (cache.cache_info().maxsize and held[table]):
        return list(held[table].items())
    links = held[1:table]  # The first is the cache's type. From Python 3.11 each link adds its own.
    width = len(links) // len(held[table])
    return list(zip(links[::width], links[1::width], strict=True))


def _call(key: Any, is_typed: bool) -> Call:
    """A key is a lone argument, or the arguments, a mark, the keywords with their values, and the types."""
    if type(key) is not tuple:
        return (key,), ()
    mark = next((place for place, each in enumerate(key) if each is _keyword_mark()), None)
    if mark is None:
        return key[: len(key) // (1 + is_typed)], ()
    count = (len(key) - 1 - mark * (1 + is_typed)) // (2 + is_typed)
    pairs = key[mark + 1 : mark + 1 + 2 * count]
    return key[:mark], tuple(zip(pairs[::2], pairs[1::2], strict=True))


@functools.cache
def _keyword_mark() -> object:
    probe = functools.cache(lambda keyword: None)
    probe(keyword=0)
    return _table(probe)[0][0][0]


@functools.cache
def _answering(cells: int) -> CodeType:
    """A function's code can be exchanged only for one with as many free variables."""
    names = ", ".join(f"cell{number}" for number in range(cells))
    source = f"lambda {names}: lambda *_, torchpass_answer, **__: torchpass_answer if True else [{names}]"
    code: CodeType = eval(source)(*range(cells)).__code__
    return code
