"""The hooks on a layer or a tensor, as attributes whose names say where each goes.

Those of torch's own machinery are left out: they come and go by themselves.
"""

import sys
import weakref
from typing import Any

import torch
from torch.nn.modules import module
from torch.utils.hooks import RemovableHandle

from torchpass_hpc.catalog import kinds

LAYER_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_MARKS = ("_with_kwargs", "_always_called")
TENSOR_TABLES = {
    "_backward_hooks": "register_hook",
    "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook",
}
_GLOBAL = {
    name: table
    for holder in (module, sys.modules["torch.optim.optimizer"])
    for name, table in vars(holder).items()
    if name.startswith("_global_") and isinstance(table, dict)
}


class GlobalHooks:
    """Those for all layers or all optimizers. Their numbers differ between processes, so they go by order."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[str, int], tuple[int, Any]] = {}
        """The number that the script's handle has for each hook that was ever seen, which is kept alive."""

    def read(self) -> list[tuple[str, Any, tuple[str, ...]]]:
        found = []
        for name, table in _GLOBAL.items():
            for number, hook in table.items():
                if not name.endswith(_MARKS) and not is_process_local(hook):
                    self._numbers[name, id(hook)] = number, hook
                    marks = tuple(mark for mark in _MARKS if number in _GLOBAL.get(name + mark, ()))
                    found.append((name, hook, marks))
        return found

    def write(self, wanted: list[tuple[str, Any, tuple[str, ...]]]) -> None:
        present = self.read()
        if [(name, id(hook)) for name, hook, _ in present] == [(name, id(hook)) for name, hook, _ in wanted]:
            return
        for name, hook, marks in present:
            for table in (name, *(name + mark for mark in marks)):
                _GLOBAL[table].pop(self._numbers[name, id(hook)][0], None)
        for name, hook, marks in wanted:
            known = self._numbers.get((name, id(hook)))
            number = known[0] if known else RemovableHandle(_GLOBAL[name]).id
            _GLOBAL[name][number] = hook
            for mark in marks:
                _GLOBAL[name + mark][number] = True


def is_hook(name: str) -> bool:
    return " " in name


def of_layer(layer: torch.nn.Module) -> dict[str, Any]:
    found, members = {}, vars(layer)
    for table in LAYER_TABLES:
        for number, hook in members[table].items():
            if not is_process_local(hook):
                marks = [mark for mark in _MARKS if number in members.get(table + mark, ())]
                found[" ".join([table, str(number), *marks])] = hook
    return found


def of_tensor(tensor: Any) -> dict[str, Any]:
    if not (tensor._backward_hooks or tensor._post_accumulate_grad_hooks) or not tensor.is_leaf:
        return {}
    return {
        f"{table} {number}": hook
        for table in TENSOR_TABLES
        for number, hook in (getattr(tensor, table) or {}).items()
        if not is_process_local(hook)
    }


def put(owner: Any, name: str, hook: Any) -> None:
    """Under the number that the script's handle has. None removes it."""
    table, number, *marks = name.split()
    if isinstance(owner, torch.Tensor) and getattr(owner, table) is None:
        getattr(owner, TENSOR_TABLES[table])(hook).remove()  # Makes the table, and ties it to autograd.
    for each, value in ((table, hook), *((table + mark, True) for mark in marks)):
        if hook is None:
            getattr(owner, each).pop(int(number), None)
        else:
            getattr(owner, each)[int(number)] = value
    RemovableHandle.next_id = max(RemovableHandle.next_id, int(number) + 1)


def tables(owner: Any) -> list[tuple[str, Any]]:
    names = TENSOR_TABLES if isinstance(owner, torch.Tensor) else LAYER_TABLES
    return [(name, table) for name in names if (table := getattr(owner, name))]


def point(handle: RemovableHandle, owner: Any, table: str, number: int) -> None:
    marks = (getattr(owner, table + mark) for mark in _MARKS if hasattr(owner, table + mark))
    handle.id, handle.hooks_dict_ref = number, weakref.ref(getattr(owner, table))
    handle.extra_dict_ref = tuple(map(weakref.ref, marks))


def is_process_local(hook: Any) -> bool:
    owner = getattr(hook, "__self__", getattr(hook, "func", hook))
    name = kinds.full_name(owner if type(owner).__name__ == "function" else type(owner))
    return kinds.is_process_local_name(name) or name.startswith("torchpass_hpc.")
