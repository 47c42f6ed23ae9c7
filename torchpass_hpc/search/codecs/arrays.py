"""Tensors, NumPy's arrays and random generators."""

import importlib
import random
from typing import Any

import torch

from torchpass_hpc.parallel import fsdp2
from torchpass_hpc.search.codecs import code, natives, objects
from torchpass_hpc.search.codecs.base import Codec
from torchpass_hpc.search.graph import hooks, memory
from torchpass_hpc.search.graph.decoder import Decoder
from torchpass_hpc.search.graph.encoder import Encoder
from torchpass_hpc.search.graph.large_objects import LARGE_BYTES
from torchpass_hpc.search.graph.memory import GRADIENT, View
from torchpass_hpc.search.graph.nodes import CLASS, MISSING, Node
from torchpass_hpc.source import name_usage
from torchpass_hpc.values import dtensor, rng, tensors

_TORCHS_OWN = ("_dynamo", "_is_param", "_fsdp", "_is_flat_param", "_specialized", "_has_dynamo")


class Tensor(Codec):
    """A plain one's `data` is its `memory.View`. Others are carried whole, as the archive does it."""

    def encode(self, thing: Any, encoder: Encoder) -> Node:
        kind = type(thing)
        if kind.__name__ == "AsyncCollectiveTensor":
            thing = encoder.stand_in(dtensor.local(thing).detach())
            kind = type(thing)
        if hasattr(thing._base, "_is_flat_param"):  # FSDP1 makes these views anew in each pass.
            return Node("left", kind.__name__)
        members = _members(thing)
        is_bare = kind is torch.Tensor and not members
        attributes = {} if is_bare else objects.describe_attributes(thing, members, encoder)
        if not _is_plain(thing):
            payload = thing if thing.is_leaf else thing.detach()
            encoder.graph.blocks.append(memory.carry(encoder, "whole", payload, is_model=True))
            return Node("whole", kind.__name__, None, attributes, recipe=len(encoder.graph.blocks) - 1)
        layout = (thing.dtype, tuple(thing.shape))
        is_trained = thing.requires_grad and thing.is_leaf
        if (block := memory.block_of(encoder, thing)) is None:
            return Node("hollow", kind.__name__, (*layout, str(thing.device), is_trained), attributes)
        return Node(
            "tensor", kind.__name__, (0, *layout, thing.stride(), is_trained), attributes, recipe=block
        )

    def obtain(self, node: Node, live: Any, decoder: Decoder) -> Any:
        is_kept = live is not MISSING and memory.is_kept(decoder, decoder.number, live)
        if node.codec == "hollow":
            dtype, shape, device, requires_grad = node.data
            if is_kept and (live.dtype, live.shape, tensors.has_memory(live)) == (dtype, shape, False):
                return live
            made = torch.empty(shape, dtype=dtype, device=device)
            made.untyped_storage().resize_(0)
        elif (block := decoder.graph.blocks[node.recipe]).how == "absent":
            return live
        elif node.codec == "whole":
            return _restore_whole(decoder.graph.payloads[block.detail], live if is_kept else MISSING)
        else:
            view = View(*node.data)
            made, requires_grad = decoder.shared(memory.Memory).view(node.recipe, view), view.requires_grad
        if is_kept and not live.is_leaf and tensors.identity(live) == tensors.identity(made):
            return live  # The set-up has made its history, and every step goes back through that.
        if not is_kept or not live.is_leaf:
            return (
                torch.Tensor._make_subclass(decoder.class_of(node), made, requires_grad)
                if CLASS in node.attributes
                else made.requires_grad_(requires_grad)
            )
        if (
            tensors.identity(live) != tensors.identity(made)
            or live.untyped_storage()._cdata != made.untyped_storage()._cdata
        ):
            live.data = made
        return live if live.requires_grad == requires_grad else live.requires_grad_(requires_grad)

    def fill(self, thing: Any, node: Node, decoder: Decoder) -> None:
        changed, deleted = decoder.changes(thing, node, _members(thing))
        for name, value in (*((name, None) for name in deleted), *changed.items()):
            if hooks.is_hook(name):
                hooks.put(thing, name, value)
            elif name in changed:
                vars(thing)[name] = value
            else:
                vars(thing).pop(name, None)
        if (
            GRADIENT in node.attributes
            and (gradient := decoder.get(node.attributes[GRADIENT])) is not MISSING
        ):
            thing.grad = gradient
            decoder.gradients.append((thing, gradient))


def _members(tensor: Any) -> dict[str, Any]:
    """A wrapper's attributes are part of its payload, and those of FSDP's flat parameter are FSDP's."""
    members = vars(tensor)
    if not members or "_is_flat_param" in members or not _is_plain(tensor):
        return hooks.of_tensor(tensor)
    return {
        name: each
        for name, each in members.items()
        if not name.startswith(_TORCHS_OWN) or name_usage.is_assigned_attribute(name)
    } | hooks.of_tensor(tensor)


def _is_plain(tensor: torch.Tensor) -> bool:
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    has_own_memory = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return has_own_memory and tensor.layout is torch.strided and not is_special


def _restore_whole(payload: torch.Tensor, live: Any) -> torch.Tensor:
    if (
        live is MISSING
        or live.layout is not torch.strided
        or (live.shape, live.dtype) != (payload.shape, payload.dtype)
    ):
        return payload
    tensors.overwrite(live, payload)
    own: torch.Tensor = live.requires_grad_(payload.requires_grad) if live.is_leaf else live
    return own


class Array(Codec):
    """One that is a view of another is carried as that."""

    def encode(self, thing: Any, encoder: Encoder) -> Node:
        kind, root = type(thing).__name__, thing
        while isinstance(root.base, type(thing).__mro__[-2]):
            root = root.base
        if thing.dtype.hasobject or kind not in ("ndarray", "memmap"):
            return natives.Pickled().encode(thing, encoder)
        if root is not thing and (root.flags.c_contiguous or root.flags.f_contiguous) and thing.size:
            offset = thing.ctypes.data - root.ctypes.data
            return Node(
                "slice", kind, (thing.dtype, thing.shape, thing.strides, offset), items=[encoder.value(root)]
            )
        if _is_view_of_tensor(thing) and not encoder.is_from_setup(thing):
            layout = (thing.dtype, thing.shape, thing.strides, 0)
            return Node("slice", kind, layout, items=[encoder.value(thing.base)])
        if getattr(thing, "filename", None) and thing.mode != "c":  # Its contents are the file's.
            return Node(
                "mapped",
                kind,
                (thing.dtype, thing.shape, thing.offset),
                recipe=(str(thing.filename), "r" if thing.mode == "r" else "r+"),
            )
        if thing.nbytes > LARGE_BYTES and (fingerprint := encoder.constant(thing)):
            return Node("constant", kind, fingerprint)
        encoder.graph.blocks.append(memory.carry(encoder, "view", thing.view(type(thing).__mro__[-2])))
        return Node("array", kind, recipe=len(encoder.graph.blocks) - 1)

    def obtain(self, node: Node, live: Any, decoder: Decoder) -> Any:
        numpy = importlib.import_module("numpy")
        if node.codec == "mapped":
            dtype, shape, offset = node.data
            is_own_copy = decoder.number in decoder.graph.from_setup and node.recipe[1] == "r"
            is_same = live is not MISSING and (is_own_copy or str(live.filename) == node.recipe[0])
            if is_same:
                return live
            return numpy.memmap(node.recipe[0], dtype, node.recipe[1], offset, shape)
        if node.codec == "slice":
            root, (dtype, shape, strides, offset) = decoder.complete(node.items[0]), node.data
            if isinstance(root, torch.Tensor):
                return root.numpy()
            if (
                live is not MISSING
                and (live.dtype, live.shape, live.strides, live.ctypes.data - root.ctypes.data) == node.data
            ):
                return live
            return numpy.ndarray.__new__(getattr(numpy, node.kind), shape, dtype, root, offset, strides)
        if (block := decoder.graph.blocks[node.recipe]).how == "absent":
            return live
        payload = decoder.graph.payloads[block.detail]
        is_kept = live is not MISSING and memory.is_kept(decoder, decoder.number, live)
        if not is_kept or (live.dtype, live.shape) != (payload.dtype, payload.shape):
            return (
                payload.copy("K").view(getattr(numpy, node.kind))
                if node.kind == "memmap"
                else payload.copy("K")
            )
        decoder.setup.large_objects.forget(id(live))
        if live.flags.writeable:
            live[...] = payload
        return live


def _is_view_of_tensor(array: Any) -> bool:
    """As `Tensor.numpy` gives it."""
    return type(array.base) is torch.Tensor and array.size > 0 and array.shape == array.base.shape


class Rng(Codec):
    def encode(self, thing: Any, encoder: Encoder) -> Node:
        if name := code.global_generator_name(thing):
            return Node("named", type(thing).__name__, name)
        state = tuple(rng.freeze(thing)) if encoder.has_contents else None
        if type(thing) in rng.rng_types():
            return Node("draws", type(thing).__name__, state)
        attributes = objects.describe_attributes(thing, objects.members_of(thing), encoder)
        return Node("draws", type(thing).__name__, state, attributes)

    def build(self, node: Node, decoder: Decoder) -> Any:
        if not node.attributes:
            return rng.from_frozen(rng.FrozenRng(*node.data))
        kind = decoder.class_of(node)
        return (
            random.Random.__new__(kind) if issubclass(kind, random.Random) else super().build(node, decoder)
        )

    def fill(self, thing: Any, node: Node, decoder: Decoder) -> None:
        if node.attributes:
            objects.fill_attributes(thing, node, decoder)
        rng.set_frozen(thing, rng.FrozenRng(*node.data))


class TensorOrGathered(Tensor):
    """A tensor in FSDP2's gathered weights must lie in them again, or writes to it would be lost."""

    def encode(self, thing: Any, encoder: Encoder) -> Node:
        if place := fsdp2.place_in_gathered(thing):
            return Node("gathered", type(thing).__name__, place)
        return super().encode(thing, encoder)

    def obtain(self, node: Node, live: Any, decoder: Decoder) -> Any:
        if node.codec == "gathered":
            return fsdp2.tensor_at(node.data)
        return super().obtain(node, live, decoder)

    def fill(self, thing: Any, node: Node, decoder: Decoder) -> None:
        if node.codec != "gathered":
            super().fill(thing, node, decoder)
