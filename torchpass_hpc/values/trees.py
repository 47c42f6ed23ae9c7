"""Walks nested objects down to their leaves. The caller says what lies inside each."""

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
