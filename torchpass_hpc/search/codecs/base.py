"""The interface of all codecs, and those for objects that are not saved."""

from dataclasses import dataclass
from typing import Any

from torchpass_hpc.search.graph.decoder import Decoder
from torchpass_hpc.search.graph.encoder import Encoder
from torchpass_hpc.search.graph.naming import Unserializable
from torchpass_hpc.search.graph.nodes import MISSING, Node


class Codec:
    def encode(self, thing: Any, encoder: Encoder) -> Node:
        raise NotImplementedError

    def obtain(self, node: Node, live: Any, decoder: Decoder) -> Any:
        """The object for the node: `live`, this process's own, unless that is MISSING or will not do."""
        return self.build(node, decoder) if live is MISSING else live

    def build(self, node: Node, decoder: Decoder) -> Any:
        raise made_too_late(node.kind)

    def fill(self, thing: Any, node: Node, decoder: Decoder) -> None:
        """Gives it its contents. Others may hold it already, which is what allows cycles."""


class Skipped(Codec):
    """What could not be carried, and need not be."""

    def obtain(self, node: Node, live: Any, decoder: Decoder) -> Any:
        return MISSING


class Exempt(Codec):
    """What is saved by other means. Each process keeps its own."""

    def obtain(self, node: Node, live: Any, decoder: Decoder) -> Any:
        return live


@dataclass
class Unsaved:
    """Stands in a graph for state that has been found and cannot be carried."""

    what: str
    fix: str


class Refused(Codec):
    def encode(self, thing: Unsaved, encoder: Encoder) -> Node:
        raise Unserializable(thing.what, thing.fix)


def made_too_late(kind: str) -> Unserializable:
    return Unserializable(
        f"is a {kind} that was made during training, and a new process would lack it",
        "make it before the training loop",
    )
