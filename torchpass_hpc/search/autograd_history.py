"""A tensor is carried without its autograd history, so no later backward pass may go through that."""

import functools
import weakref
from collections import deque
from collections.abc import Callable

import torch
from torch.utils.hooks import RemovableHandle, unserializable_hook

from torchpass_hpc.search.graph import naming
from torchpass_hpc.search.graph.encoder import Encoder
from torchpass_hpc.search.graph.nodes import Node, way_to

_MOST_WATCHED = 64
"""Of those from earlier snapshots. A sum of losses keeps every step's history, and would keep every hook."""


class AutogradHistoryCheck:
    def __init__(self, refuse: Callable[[str], None]) -> None:
        self._refuse = refuse
        self._watched: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._handles: deque[RemovableHandle] = deque()

    def watch(self, encoder: Encoder) -> None:
        graph, earlier = encoder.graph, len(self._handles)
        for number in (*encoder.by_codec.get("tensor", ()), *encoder.by_codec.get("whole", ())):
            tensor = encoder.objects[number]
            if not (tensor.is_leaf or number in graph.from_setup or id(tensor) in self._watched):
                self._watched[id(tensor)] = tensor
                hook = unserializable_hook(functools.partial(self._report, graph.nodes, number))
                self._handles.append(tensor.register_hook(hook))
        for _ in range(earlier - _MOST_WATCHED if len(self._handles) > earlier else 0):
            self._handles.popleft().remove()

    def _report(self, nodes: list[Node], number: int, _: torch.Tensor) -> None:
        self._refuse(
            f"{naming.name_of(nodes, way_to(nodes, number))} takes its autograd history from one step into "
            "the next; detach it, or call backward in the step that computes it"
        )
