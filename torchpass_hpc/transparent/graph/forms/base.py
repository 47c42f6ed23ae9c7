"""A form is the way in which objects of some types are described, and brought back."""

from dataclasses import dataclass
from typing import Any

from torchpass_hpc.transparent.graph.decoding import Decoder
from torchpass_hpc.transparent.graph.encoding import Encoder
from torchpass_hpc.transparent.graph.naming import Obstacle
from torchpass_hpc.transparent.graph.nodes import MISSING, Node


class Form:
    def describe(self, thing: Any, encoder: Encoder) -> Node:
        raise NotImplementedError

    def obtain(self, node: Node, live: Any, decoder: Decoder) -> Any:
        """The object for the node: `live`, this process's own, unless that is MISSING or will not do."""
        return self.build(node, decoder) if live is MISSING else live

    def build(self, node: Node, decoder: Decoder) -> Any:
        raise made_too_late(node.kind)

    def fill(self, thing: Any, node: Node, decoder: Decoder) -> None:
        """Gives it its contents. Others may hold it already, which is what allows cycles."""


class Left(Form):
    """What could not be carried, and need not be."""

    def obtain(self, node: Node, live: Any, decoder: Decoder) -> Any:
        return MISSING


class Exempt(Form):
    """What is saved by other means. Each process keeps its own."""

    def obtain(self, node: Node, live: Any, decoder: Decoder) -> Any:
        return live


@dataclass
class Unsaved:
    """Stands in a picture for state that has been found and cannot be carried."""

    what: str
    fix: str


class Refused(Form):
    def describe(self, thing: Unsaved, encoder: Encoder) -> Node:
        raise Obstacle(thing.what, thing.fix)


def made_too_late(kind: str) -> Obstacle:
    return Obstacle(
        f"is a {kind} that was made during training, and a new process would lack it",
        "make it before the training loop",
    )
