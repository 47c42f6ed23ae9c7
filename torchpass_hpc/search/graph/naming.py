"""Says which variable a node is, in the words of the script."""

from typing import Any

from torchpass_hpc.refusal import LEAVE_VARIABLE
from torchpass_hpc.search.graph.nodes import Node, is_special, way_to
from torchpass_hpc.source import files, name_usage
from torchpass_hpc.values import torch_internals

Way = list[tuple[int, Any]]

_SCOPES = ("scope", "module")


class Unserializable(Exception):
    """Something that cannot be carried. The text says what it is, as in "is a live generator"."""

    def __init__(self, what: str, fix: str = "") -> None:
        super().__init__(what)
        self.fix = fix


def explain(nodes: list[Node], number: int, obstacle: Unserializable, label: Any = None) -> str:
    way = way_to(nodes, number) + ([(number, label)] if label is not None else [])
    name, labels = last_own_name(way), [label for _, label in way]
    is_model = number < len(nodes) and nodes[number].codec == "model"
    fixes = [obstacle.fix] if obstacle.fix else []
    # Leaving a name leaves all that is under it, which must not be a model or a whole trainer.
    if name in labels[-2:] and name != "self" and not is_model:
        fixes.append(f"if it has no bearing on the training, set {LEAVE_VARIABLE}={name}")
    fix = "; or, ".join(fixes) or "protect the script with the library instead"
    return f"{name_of(nodes, way)} {obstacle}; {fix}"


def name_of(nodes: list[Node], way: Way) -> str:
    """As in "`trainer.history[0]` (train.py line 12)"."""
    start = max((depth for depth, (number, _) in enumerate(way) if nodes[number].codec in _SCOPES), default=0)
    if not way[start:]:
        return "the script's state"
    text, is_in_module = "", False
    for _, label in way[start:]:
        if isinstance(label, str) and is_special(label):
            text += f".{label[7:-2]}" if label.startswith("__cell ") else ""
        elif isinstance(label, str):
            is_in_module = label in torch_internals.MODULE_TABLES
            text += "" if is_in_module else f".{label}"
        else:
            text += f".{label[-1]}" if is_in_module else f"[{label[-1]!r}]"
    names = [label for _, label in way[start:] if isinstance(label, str)]
    where = next(filter(None, map(_where_attribute, names[:0:-1])), "") or _where_variable(nodes, way[start])
    return f"`{text.removeprefix('.')}`" + (f" ({where})" if where else "")


def last_own_name(way: Way) -> str:
    """The last on the way that the script's own source gives a value."""
    names = [label for _, label in way[1:] if isinstance(label, str)]
    return next((name for name in names[:0:-1] if _where_attribute(name)), names[0] if names else "")


def _where_attribute(name: str) -> str:
    return name_usage.where_assigned(name, None, None, 0)


def _where_variable(nodes: list[Node], step: tuple[int, Any]) -> str:
    if nodes[step[0]].codec not in _SCOPES:
        return ""
    path, name, first_line, line = nodes[step[0]].recipe
    file = files.read(path)
    return name_usage.where_assigned(str(step[1]), path, file.scope(name, first_line) if file else None, line)
