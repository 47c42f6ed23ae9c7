"""Prints every attribute of another package's module or class that holds code of torchpass's."""

import json
import os
import sqlite3  # noqa: F401
import sys
import types

import numpy.random  # noqa: F401
import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed._symmetric_memory
import torch.distributed.checkpoint
import torch.distributed.fsdp
import torch.distributed.pipelining
import torchdata.stateful_dataloader  # noqa: F401
import tqdm  # noqa: F401

import torchpass_hpc

OURS = os.path.dirname(torchpass_hpc.__file__)


def is_ours(value):
    if type(value) is property:
        return is_ours(value.fget)
    if type(value) in (types.MethodType, staticmethod, classmethod):
        return is_ours(value.__func__)
    if type(value) is types.BuiltinFunctionType:  # `as_builtin` hides the function in a module's class.
        return is_ours(vars(type(value.__self__)).get("__call__"))
    return type(value) is types.FunctionType and value.__code__.co_filename.startswith(OURS)


def find_patches():
    """Each under the shortest of its names."""
    for module_name, module in sorted(sys.modules.items(), key=lambda each: (len(each[0]), each[0])):
        if module_name.startswith(("torchpass", "__", "sitecustomize")):
            continue
        for name, value in list(getattr(module, "__dict__", {}).items()):
            is_class = issubclass(type(value), type)
            if is_class and name != value.__name__:
                continue
            for member_name, member in list(vars(value).items()) if is_class else [("", value)]:
                if is_ours(member):
                    key = (id(value), member_name) if is_class else (id(member), name)
                    found.setdefault(key, f"{module_name}.{name}.{member_name}".rstrip("."))


found = {}
dist.init_process_group("gloo")
find_patches()
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
for _ in range(2):
    model(torch.ones(1)).backward()
    optimizer.step()
find_patches()
print("patched", json.dumps(sorted(set(found.values()))))
