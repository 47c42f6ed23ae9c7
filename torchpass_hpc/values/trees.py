"""Walks nested objects. The caller says what lies inside each."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

Path = tuple[Any, ...]
Children = Iterable[tuple[Any, Any]] | None
"""Each with its key. None for a leaf."""


def items(node: Any) -> Children:
    """For plain containers. Anything else is a leaf."""
    if isinstance(node, Mapping):
        return node.items()
    return enumerate(node) if isinstance(node, list | tuple) else None


def leaves(
    node: Any,
    children: Callable[[Any], Children] = items,
    depth: int = 40,
    path: Path = (),
    ancestors: tuple[int, ...] = (),
) -> Iterator[tuple[Path, Any]]:
    """Depth first, each with the keys that lead to it. A node inside itself is not opened again."""
    if (inside := children(node)) is None:
        yield path, node
    elif len(path) < depth and id(node) not in ancestors:
        for key, child in inside:
            yield from leaves(child, children, depth, (*path, key), (*ancestors, id(node)))


def reachable(
    roots: Iterable[tuple[Any, Any]], children: Callable[[Path, Any], Children], skip: Iterable[Any] = ()
) -> Iterator[tuple[Path, Any]]:
    """Each object that is no leaf, once, and nearest first."""
    seen = {id(each): each for each in skip}
    waiting: deque[tuple[Path, Any]] = deque(((key,), root) for key, root in roots)
    while waiting:
        path, node = waiting.popleft()
        if id(node) not in seen and (inside := children(path, node)) is not None:
            seen[id(node)] = node
            waiting.extend(((*path, key), child) for key, child in inside)
            yield path, node


def refill(container: Any, contents: Any) -> None:
    """In place, since others may hold the same dict, set, list, deque or array."""
    if hasattr(container, "clear"):
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(contents)
    else:
        container[...] = contents
