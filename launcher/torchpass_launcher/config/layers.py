"""What one file says: its values and locks for every job, and those for the jobs of each partition."""

from collections.abc import Iterator
from dataclasses import dataclass

from torchpass_launcher.config import yaml_tree
from torchpass_launcher.config.problems import Problem, quoted
from torchpass_launcher.config.settings import Name, Settings
from torchpass_launcher.config.values import (
    advice_for_unknown_lock,
    described,
    field_types,
    key_types,
    read_entries,
    read_value,
)
from torchpass_launcher.config.yaml_tree import Entry, Mapping, Node, Scalar, Sequence, dotted, is_null

_PARTITIONS = "partitions"
_LOCKED = "locked"


@dataclass(frozen=True)
class Layer:
    # Both by dotted key. A lock is the line that asks for it.
    values: dict[str, tuple[object, int]]
    locks: dict[str, int]


def read_layers(data: bytes, partition: str | None) -> list[Layer]:
    """Those that apply in `partition`, the weakest first. The other partitions' are checked all the same."""
    entries = read_entries(yaml_tree.parse(data), Settings, "", also=(_PARTITIONS, _LOCKED))
    layers = [_read_layer(entries, "")]
    for name, body in _partitions(entries.get(_PARTITIONS)).items():
        parent = dotted(_PARTITIONS, name)
        layer = _read_layer(read_entries(body.value, Settings, parent, also=(_LOCKED,)), parent)
        if name == partition:
            layers.append(layer)
    return layers


def _partitions(entry: Entry | None) -> dict[str, Entry]:
    if entry is None or is_null(entry.value):
        return {}
    if not isinstance(entry.value, Mapping):
        advice = 'Write "NAME:" for each, with its sections indented under it.'
        raise Problem(
            entry.line, f"expected partitions, found {described(entry.value)}. {advice}", _PARTITIONS
        )
    for name, body in entry.value.entries.items():
        if read_value(Scalar(body.line, name, bare=False), Name, _PARTITIONS) != name or "," in name:
            advice = "Give each its own entry; a YAML alias can repeat one."
            raise Problem(body.line, f"{quoted(name)} is not one partition's name. {advice}", _PARTITIONS)
    return entry.value.entries


def _read_layer(entries: dict[str, Entry], parent: str) -> Layer:
    values: dict[str, tuple[object, int]] = {}
    for section, body in entries.items():
        if struct := field_types(Settings).get(section):
            for name, entry in read_entries(body.value, struct, dotted(parent, section)).items():
                key = dotted(section, name)
                values[key] = read_value(entry.value, key_types()[key], dotted(parent, key)), entry.line
    locked = entries.get(_LOCKED)
    return Layer(values, dict(_read_locks(locked.value, dotted(parent, _LOCKED))) if locked else {})


def _read_locks(node: Node, key: str) -> Iterator[tuple[str, int]]:
    if is_null(node):
        return
    for item in node.items if isinstance(node, Sequence) else [node]:
        if not isinstance(item, Scalar):
            advice = "List whole keys or sections, such as [slurm.poll_interval, health]."
            raise Problem(item.line, f"expected a key's name, found {described(item)}. {advice}", key)
        covered = [each for each in key_types() if item.text in (each, each.partition(".")[0])]
        if not covered:
            advice = advice_for_unknown_lock(item.text)
            raise Problem(item.line, f"{quoted(item.text)} is no key or section. {advice}", key)
        yield from ((each, item.line) for each in covered)
