"""`nn.Module`s, by their attributes. `state_dict` is never asked: it may leave things out, or gather."""

import weakref
from collections import OrderedDict
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from torchpass_hpc.catalog import kinds
from torchpass_hpc.search.codecs import objects
from torchpass_hpc.search.codecs.base import Codec
from torchpass_hpc.search.graph import hooks
from torchpass_hpc.search.graph.decoder import Decoder
from torchpass_hpc.search.graph.encoder import Encoder
from torchpass_hpc.search.graph.nodes import Node

STOCK = frozenset(vars(torch.nn.Module()))
_CONTENTS = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
_OF_FSDP2 = "__composable_api_"
"""torch ends these names with a new UUID in each process. `parallel/` looks after what they hold."""
_WRAPPERS = {"DistributedDataParallel", "FullyShardedDataParallel", "OptimizedModule", "ScriptModule"}


class Model(Codec):
    def encode(self, thing: Any, encoder: Encoder) -> Node:
        everything = objects.members_of(thing)
        members = {
            name: value
            for name, value in everything.items()
            if name not in STOCK and not name.startswith(_OF_FSDP2)
        }
        if is_wrapper(type(thing)):
            members = {name: value for name, value in members.items() if _is_the_scripts(thing, name, value)}
        members["training"] = thing.training
        members.update(
            (name, everything[name])
            for name in _CONTENTS
            if everything[name] and isinstance(everything[name], dict | set)
        )
        members.update(hooks.of_layer(thing))
        if everything["_backward_hooks"]:
            members["_is_full_backward_hook"] = everything["_is_full_backward_hook"]
        is_scripted = isinstance(thing, torch.jit.ScriptModule)
        items = encoder.values([*thing.parameters(), *thing.buffers()]) if is_scripted else []
        return Node(
            "model", type(thing).__name__, None, objects.describe_attributes(thing, members, encoder), items
        )

    def build(self, node: Node, decoder: Decoder) -> Any:
        kind = decoder.class_of(node)
        if is_wrapper(kind):
            return super().build(node, decoder)
        thing = object.__new__(kind)
        torch.nn.Module.__init__(thing)
        return thing

    def fill(self, thing: Any, node: Node, decoder: Decoder) -> None:
        decoder.elements(node.items)
        objects.fill_class(thing, node, decoder)
        members = vars(thing)
        changed, deleted = decoder.changes(
            thing, node, members | hooks.of_layer(thing) | {"training": thing.training}
        )
        for name in deleted:
            if hooks.is_hook(name):
                hooks.put(thing, name, None)
            elif name in STOCK:
                members[name] = type(members[name])() if name in _CONTENTS else None
            else:
                del members[name]
        for name, value in changed.items():
            if hooks.is_hook(name):
                hooks.put(thing, name, value)
            elif name == "training":
                thing.training = value
            else:
                members[name] = value


@kinds.per_type
def is_wrapper(kind: type) -> bool:
    return any(
        base.__name__ in _WRAPPERS and kinds.module_of(base).startswith("torch.") for base in kind.__mro__
    )


def _is_the_scripts(wrapper: Any, name: str, value: Any) -> bool:
    """Whether the script may have put it on a wrapper. `parallel/` looks after the rest."""
    is_setting = name[0] != "_" and kinds.is_scalar(value)
    is_added = objects.is_added(wrapper, name) and not kinds.is_process_local(type(value))
    return is_setting or is_added or name == "_comm_hooks"


class Handle(Codec):
    """With which the script may yet remove a hook."""

    def encode(self, thing: Any, encoder: Encoder) -> Node:
        def once_all_is_found() -> Node:
            table = thing.hooks_dict_ref()
            if table is None or thing.id not in table:
                return Node("handle", "handle")
            if not encoder.hook_tables:
                for owner in (*encoder.all_of("model"), *encoder.all_of("tensor")):
                    number = encoder.numbers[id(owner)]
                    encoder.hook_tables.update(
                        (id(each), (number, name)) for name, each in hooks.tables(owner)
                    )
            if id(table) not in encoder.hook_tables or hooks.is_process_local(table[thing.id]):
                return Node("own", "handle")
            number, name = encoder.hook_tables[id(table)]
            return Node("handle", "handle", (name, thing.id), items=[[number]])

        return encoder.later(once_all_is_found)

    def build(self, node: Node, decoder: Decoder) -> Any:
        return RemovableHandle(OrderedDict())

    def fill(self, thing: Any, node: Node, decoder: Decoder) -> None:
        def point_at_hook() -> bool:
            hooks.point(thing, decoder.get(node.items[0]), *node.data)
            return False

        if node.data:
            decoder.get(node.items[0])
            decoder.afterwards.append((decoder.number, point_at_hook))
        else:
            thing.hooks_dict_ref, thing.extra_dict_ref = weakref.ref(OrderedDict()), ()
