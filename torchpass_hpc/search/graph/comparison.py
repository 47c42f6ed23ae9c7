"""Finds the first variable in which a restored process differs from the graph that it was given."""

import pickle
from collections import deque
from collections.abc import Container
from typing import Any

from torchpass_hpc.search.graph import version1
from torchpass_hpc.search.graph.nodes import Graph, Node, Value
from torchpass_hpc.search.graph.process_local import ProcessValue
from torchpass_hpc.values import digest

_WITHOUT_IDENTITY = ("tuple", "number", "named", "method", "reduced", "pickled", "weakref", "member")
_ABSENT: Any = object()


def checksums(graph: Graph) -> list[digest.Digest]:
    """To be taken before a restore, which may reuse the payloads."""
    return [digest.quick_digest(each) for each in graph.payloads]


def first_difference(
    theirs: Graph, their_sums: list[digest.Digest], ours: Graph, passed_over: Container[object]
) -> tuple[int, Any] | None:
    """One of their nodes, and perhaps the label of what differs in it. `passed_over` are nodes of ours."""
    our_sums = checksums(ours)
    pairs, back = {0: 0}, {0: 0}
    compared: set[tuple[int, int]] = set()
    blocks: dict[int, int] = {}
    waiting, is_old = deque([(0, 0)]), theirs.version == 1

    def is_same(their: Value, our: Value) -> object:
        if type(their) is ProcessValue:
            return our is not _ABSENT
        if type(their) is not list:
            return type(their) is type(our) and (their is our or their == our or repr(their) == repr(our))
        if not their:
            return our is not _ABSENT
        if theirs.nodes[their[0]].codec in ("left", "exempt"):
            return True
        if type(our) is not list or not our:
            return False
        if theirs.nodes[their[0]].codec not in _WITHOUT_IDENTITY:
            if their[0] in pairs or our[0] in back:
                return pairs.get(their[0]) == our[0]
            pairs[their[0]], back[our[0]] = our[0], their[0]
        elif (their[0], our[0]) in compared:  # A tuple's attributes can lead back to it.
            return True
        else:
            compared.add((their[0], our[0]))
        waiting.append((their[0], our[0]))
        return True

    def has_same_memory(their: Node, our: Node) -> object:
        if their.codec not in ("tensor", "whole", "array") or their.recipe is None:
            return True
        if their.recipe in blocks or our.recipe is None:
            return blocks.get(their.recipe) == our.recipe
        blocks[their.recipe] = our.recipe
        block, other = theirs.blocks[their.recipe], ours.blocks[our.recipe]
        if is_old and block.how == "constant":
            return True
        if block.how == other.how == "borrowed":
            return block.detail[1:] == other.detail[1:] and is_same([block.detail[0]], [other.detail[0]])
        if block.how != other.how or block.how == "constant":
            return block == other
        return their_sums[block.detail] == our_sums[other.detail]

    while waiting:
        number, counterpart = waiting.popleft()
        their, our = theirs.nodes[number], ours.nodes[counterpart]
        if counterpart in passed_over or (is_old and version1.is_described_otherwise(their, our)):
            continue
        if their.codec == our.codec == "own":
            if not all(map(is_same, their.items, our.items)):
                return number, None
            continue
        if their[:2] != our[:2] or not is_same(their.data, our.data) or not has_same_memory(their, our):
            return number, None
        for name, value in their.attributes.items():
            # What one process has changed, the other's set-up may have set.
            if not (is_same(value, our.attributes.get(name, _ABSENT)) or (number, name) == (0, "switches")):
                return number, name
        # From Python 3.12 a frame's variable cannot be unset, only set to None.
        extra = [
            name
            for name, value in our.attributes.items()
            if name not in their.attributes
            and value is not None
            and not (is_old and version1.may_lack(their, name))
        ]
        if extra and their.codec != "roots":
            return number, extra[0]
        if len(their.items) != len(our.items):
            return number, None
        if their.codec == "set":
            if _plain(their.items, is_old) != _plain(our.items, is_old):
                return number, None
        elif not all(map(is_same, [*their.items, *(their.keys or ())], [*our.items, *(our.keys or ())])):
            return number, None
    return None


def first_changed_pickle(graph: Graph, objects: list[Any]) -> tuple[int, None] | None:
    """For the process that took the graph. In another, equal objects may pickle differently."""
    for number, (node, thing) in enumerate(zip(graph.nodes, objects, strict=True)):
        if node.codec == "pickled" and pickle.dumps(thing) != node.recipe:
            return number, None
    return None


def _plain(values: list[Value], in_any_order: bool) -> list[str]:
    found = [repr(each) for each in values if type(each) is not list]
    return sorted(found) if in_any_order else found
