"""Tensors that share memory are carried once, and share it again afterwards."""

import bisect
import warnings
from collections.abc import Iterator, Sequence
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import Any, NamedTuple

import torch

from torchpass_hpc.catalog import kinds
from torchpass_hpc.search.graph.decoder import Decoder
from torchpass_hpc.search.graph.encoder import Encoder, Purpose
from torchpass_hpc.search.graph.large_objects import LARGE_BYTES
from torchpass_hpc.search.graph.naming import Unserializable
from torchpass_hpc.search.graph.nodes import ABSENT, Block
from torchpass_hpc.search.graph.unchanged import Changed
from torchpass_hpc.values import tensors
from torchpass_hpc.values.torch_internals import BUFFERS, storage_id

GRADIENT = "__grad__"
SMALL_BYTES = 1 << 14
_ALIGNMENT = 64
"""A kernel may sum in another order for data that is aligned otherwise."""


class View(NamedTuple):
    offset: int
    """In bytes, from the start of the block."""
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    requires_grad: bool


def is_kept(decoder: Decoder, number: int, live: object) -> bool:
    """Whether this process's own tensor or array for that node is to be restored in place."""
    return number in decoder.graph.from_setup or decoder.keeps_tensors or isinstance(live, torch.nn.Parameter)


def plain_gradients(found: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return _plain_gradients(list(filter(attrgetter("is_leaf"), found)))


def _plain_gradients(leaves: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    gradients = list(map(attrgetter("grad"), leaves))
    return list(filter(tensors.is_plain, compress(gradients, map(is_not, gradients, repeat(None)))))


def shared_gradients(encoder: Encoder) -> Iterator[torch.Tensor]:
    """Gradients travel with the optimizer's parameters, but come back as copies. These must not."""
    shown = [encoder.objects[number] for number in encoder.by_codec.get("tensor", ())]
    if part := encoder.part:
        kept = _plain_gradients(part.tensors(encoder.objects))
        for gradient in (*kept, *plain_gradients(shown)):
            part.check_apart(gradient.untyped_storage())
        if not encoder.storages.keys().isdisjoint(map(storage_id, kept)):
            raise Changed
    with_gradient = [(each, each.grad) for each in shown if each.is_leaf and each.grad is not None]
    for tensor, gradient in with_gradient:
        if tensors.is_plain(gradient) and storage_id(gradient) in encoder.storages:
            number = encoder.numbers[id(tensor)]
            node = encoder.graph.nodes[number]
            encoder.graph.nodes[number] = node._replace(
                attributes=node.attributes | {GRADIENT: encoder.value(gradient)}
            )
            yield gradient


def block_of(encoder: Encoder, tensor: torch.Tensor) -> int | None:
    """For the present node. `lay_out` settles what the block is, once all its tensors are known."""
    storage, blocks = tensor.untyped_storage(), encoder.graph.blocks
    if not (storage.nbytes() and tensor.numel()):
        return None
    if encoder.part:
        encoder.part.check_apart(storage)
    block, numbers = encoder.storages.setdefault(storage_id(tensor), (len(blocks), []))
    if not numbers:
        blocks.append(ABSENT)
    numbers.append(encoder.number)
    return block


def lay_out(encoder: Encoder) -> None:
    graph, arrays = encoder.graph, _arrays(encoder)
    trained: set[int] | None = None
    if encoder.part and encoder.purpose is Purpose.EPOCH:
        trained = _held_for_training(encoder)
        for each in encoder.part.tensors(encoder.objects):
            if not (id(each) in trained or type(each) is torch.nn.Parameter or each.nbytes > SMALL_BYTES):
                raise Changed  # It is no longer the model's, so its value is now carried.
    for block, numbers in encoder.storages.values():
        group = [encoder.objects[number] for number in numbers]
        first = group[0]
        is_model = any(issubclass(type(each), torch.nn.Parameter) for each in group)
        if not is_model and (
            encoder.purpose is Purpose.EPOCH or first.untyped_storage().nbytes() > LARGE_BYTES
        ):
            trained = _held_for_training(encoder) if trained is None else trained
            is_model = not trained.isdisjoint(map(id, group))
        borrowed = _borrowed(encoder, group, arrays) if arrays else None
        if (
            not borrowed
            and len(group) == 1
            and not first.storage_offset()
            and first.is_contiguous()
            and (is_model or first.nbytes <= LARGE_BYTES)
        ):
            graph.blocks[block] = carry(encoder, "view", first.detach(), is_model)
            continue
        graph.blocks[block], start = (borrowed, 0) if borrowed else _block(encoder, group, is_model)
        for number, each in zip(numbers, group, strict=True):
            node = graph.nodes[number]
            graph.nodes[number] = node._replace(data=(_start(each) - start, *node.data[1:]))


def _arrays(encoder: Encoder) -> list[tuple[int, int, int]]:
    """The start, the end and the node of each that a tensor could have been made from, in order."""
    numbers = (
        each
        for codec in ("array", "constant", "mapped", "element")
        for each in encoder.by_codec.get(codec, ())
    )
    found = (
        (encoder.objects[each], each) for each in numbers if kinds.is_numeric_array(encoder.objects[each])
    )
    return sorted(
        (each.ctypes.data, each.ctypes.data + each.nbytes, number)
        for each, number in found
        if each.flags.forc
    )


def _borrowed(
    encoder: Encoder, group: list[torch.Tensor], arrays: list[tuple[int, int, int]]
) -> Block | None:
    """For what `torch.from_numpy` has made during training. The set-up's tensors are restored in place."""
    storage = group[0].untyped_storage()
    if storage.resizable() or not group[0].is_cpu or any(map(encoder.is_from_setup, group)):
        return None
    address = storage.data_ptr()
    start, end, number = arrays[bisect.bisect(arrays, address, key=lambda each: each[0]) - 1]
    is_inside = start <= address and address + storage.nbytes() <= end
    return Block("borrowed", (number, address - start, storage.nbytes())) if is_inside else None


def _held_for_training(encoder: Encoder) -> set[int]:
    """Buffers and optimizers' moments."""
    models, plain = encoder.all_of("model"), encoder.all_of("object")
    states = (vars(each).get("state", {}) for each in plain if isinstance(each, torch.optim.Optimizer))
    tables = [
        *(getattr(each, BUFFERS) for each in models),
        *(table for state in states for table in state.values()),
    ]
    return {id(each) for table in tables if hasattr(table, "values") for each in table.values()}


def carry(encoder: Encoder, how: str, payload: Any, is_model: bool = False) -> Block:
    if not encoder.has_contents:
        return ABSENT
    if encoder.purpose is Purpose.EPOCH:
        if is_model or payload.nbytes > SMALL_BYTES:
            return ABSENT
        payload = payload.detach().clone() if isinstance(payload, torch.Tensor) else payload.copy()
    encoder.graph.payloads.append(payload)
    return Block(how, len(encoder.graph.payloads) - 1)


def _block(encoder: Encoder, group: list[torch.Tensor], is_model: bool) -> tuple[Block, int]:
    first = group[0]
    start, end = min(map(_start, group)), max(map(_end, group))
    if not is_model and end - start > LARGE_BYTES:
        # Such as a data set's splits, and the batch that has been cut from one.
        constant = [(each, found) for each in group if (found := encoder.constant(each))]
        if all(
            any(_start(whole) <= _start(each) and _end(each) <= _end(whole) for whole, _ in constant)
            for each in group
        ):
            return Block("constant", sorted(found for _, found in constant)), start
    is_alone = len(group) == 1 or len(set(map(tensors.identity, group))) == 1
    if is_alone and end - start == first.nbytes and not start % _ALIGNMENT:
        return carry(encoder, "view", first.detach(), is_model), start
    start -= start % _ALIGNMENT
    return carry(encoder, "span", _bytes(first, start, end - start), is_model), start


class Memory:
    """In a restore: where each block's memory is."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._members: dict[int, list[int]] = {}
        self._homes: dict[int, tuple[torch.Tensor, int]] = {}
        self._taken: set[object] = set()
        for number, node in enumerate(decoder.graph.nodes):
            if node.codec == "tensor" and node.recipe is not None:
                self._members.setdefault(node.recipe, []).append(number)

    def restore_in_place(self) -> None:
        """Only the blocks that have a home here, which are the model's weights above all."""
        for block in self._members:
            if self._decoder.graph.blocks[block].how in ("view", "span") and self._own_home(block):
                self._home(block)

    def view(self, block: int, view: View) -> torch.Tensor:
        holder, start = self._home(block)
        offset = (start + view.offset) // view.dtype.itemsize
        made = torch.empty(0, dtype=view.dtype, device=holder.device)
        return made.set_(holder.untyped_storage(), offset, view.shape, view.strides)

    def _home(self, number: int) -> tuple[torch.Tensor, int]:
        """A tensor on the block's memory, and the byte at which the block starts there."""
        if number not in self._homes:
            block, home = self._decoder.graph.blocks[number], self._own_home(number)
            if block.how == "constant":
                self._check_constant(number, block, home)
                assert home
            elif block.how == "borrowed":
                owner, offset, size = block.detail
                array = self._decoder.complete([owner])
                with warnings.catch_warnings():  # The script has been warned of a read-only array.
                    warnings.simplefilter("ignore")
                    home = torch.from_numpy(array.ravel("K").view("uint8")[offset : offset + size]), 0
            else:
                payload = self._decoder.graph.payloads[block.detail]
                source = _bytes(payload, _start(payload), payload.nbytes)
                if (
                    home
                    and home[0].device == payload.device
                    and home[1] + len(source) <= home[0].untyped_storage().nbytes()
                ):
                    target = _bytes(*home, len(source))
                    # The same bytes may lie in memory that cannot be written.
                    if target.data_ptr() != source.data_ptr() and not torch.equal(target, source):
                        target.copy_(source)
                    for member in self._members[number]:
                        self._decoder.setup.large_objects.forget(id(self._decoder.live.get(member)))
                else:
                    home = (payload.clone() if self._decoder.is_lenient else payload), _start(payload)
            self._homes[number] = home
            self._taken.add(storage_id(home[0]))
        return self._homes[number]

    def _own_home(self, block: int) -> tuple[torch.Tensor, int] | None:
        decoder = self._decoder
        for number in self._members[block]:
            live, view = decoder.live.get(number), View(*decoder.graph.nodes[number].data)
            if live is None or not is_kept(decoder, number, live):
                continue
            if (
                live.layout is not torch.strided
                or (live.dtype, live.shape, live.stride()) != view[1:4]
                or not tensors.has_memory(live)
            ):
                continue
            if _start(live) >= view.offset and storage_id(live) not in self._taken:
                return live.detach(), _start(live) - view.offset
        return None

    def _check_constant(self, number: int, block: Block, home: object) -> None:
        live = self._decoder.live
        own = [live[each] for each in self._members[number] if each in live]
        if not (home and set(map(self._decoder.fingerprint, own)).issuperset(block.detail)):
            raise differs_from_setup(any(map(self._decoder.setup.large_objects.has_changed, own)))


def differs_from_setup(has_changed: bool) -> Unserializable:
    if has_changed:
        return Unserializable(
            "is large and has changed for the first time since the snapshot, which has no copy of it",
            "change it in the first step, so that it is carried from the start",
        )
    return Unserializable(
        "is large, so it is not carried unless it changes, but it is different here",
        "have the set-up make it the same every time, with a seed",
    )


def _start(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def _end(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():
        return _start(tensor) + tensor.nbytes
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return _start(tensor) + (reach + 1) * tensor.element_size()


def _bytes(holder: torch.Tensor, start: int, size: int) -> torch.Tensor:
    made = torch.empty(0, dtype=torch.uint8, device=holder.device)
    return made.set_(holder.untyped_storage(), start, (size,), (1,))
