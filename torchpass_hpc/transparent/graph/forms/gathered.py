"""Variables that hold FSDP2's gathered weights. The rank's layout carries the values."""

from typing import Any

from torchpass_hpc.parallel import fsdp2
from torchpass_hpc.transparent.graph.decoding import Decoder
from torchpass_hpc.transparent.graph.encoding import Encoder
from torchpass_hpc.transparent.graph.forms import arrays
from torchpass_hpc.transparent.graph.nodes import Node


class Tensor(arrays.Tensor):
    """One that lies in the gathered weights must lie in them again, or writes to it would be lost."""

    def describe(self, thing: Any, encoder: Encoder) -> Node:
        if place := fsdp2.place_in_gathered(thing):
            return Node("gathered", type(thing).__name__, place)
        return super().describe(thing, encoder)

    def obtain(self, node: Node, live: Any, decoder: Decoder) -> Any:
        if node.form == "gathered":
            return fsdp2.tensor_at(node.data)
        return super().obtain(node, live, decoder)

    def fill(self, thing: Any, node: Node, decoder: Decoder) -> None:
        if node.form != "gathered":
            super().fill(thing, node, decoder)
