"""Finds the site's files and merges them over the defaults, key by key."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from torchpass_launcher.config import yaml_tree
from torchpass_launcher.config.settings import Name, Settings
from torchpass_launcher.config.values import (
    OnUnknown,
    described,
    field_types,
    key_types,
    read_entries,
    read_value,
    unknown_lock,
)
from torchpass_launcher.config.yaml_tree import (
    Entry,
    Node,
    Problem,
    Scalar,
    Sequence,
    UnknownKey,
    dotted,
    is_null,
)
from torchpass_launcher.errors import UsageError
from torchpass_launcher.wording import printable, quoted

SYSTEM_FILE = "/etc/torchpass/config.yaml"
FILE_VARIABLE = "TORCHPASS_CONFIG"
PARTITION_VARIABLE = "SLURM_JOB_PARTITION"
DEFAULT = "default"

_CAP = "spares.max"
_LARGEST_KIB = 256

_PARTITIONS = "partitions"
_LOCKED = "locked"


@dataclass(frozen=True)
class Loaded:
    settings: Settings
    # Dotted key to "default" or "file:line". These, `locks` and `files` are safe to print.
    origins: dict[str, str]
    # Dotted key to the "file:line" that forbids later files and flags to change it.
    locks: dict[str, str]
    files: tuple[str, ...]
    # The keys that were skipped, each as an error would name it.
    unknown: tuple[str, ...] = ()

    def warnings(self) -> list[str]:
        return [f"{text} It is skipped, as it may be a newer release's." for text in self.unknown]


def load(site_config: str | None, env: Mapping[str, str], partition: str | None = None) -> Loaded:
    """The settings that a job gets, by default in `env`'s partition. Raises UsageError for a faulty file."""
    loaded, partition = _defaults(), partition or env.get(PARTITION_VARIABLE)
    if _is_present(SYSTEM_FILE):
        loaded = _overlay(loaded, SYSTEM_FILE, partition)
    if site_config is not None:
        return _overlay(loaded, site_config, partition, "--site-config")
    if env.get(FILE_VARIABLE):
        return _overlay(loaded, env[FILE_VARIABLE], partition, FILE_VARIABLE)
    return loaded


def load_alone(path: str, partition: str | None = None) -> Loaded:
    """One file over the defaults, whatever else this machine has."""
    return _overlay(_defaults(), path, partition)


def _defaults() -> Loaded:
    return Loaded(Settings(), dict.fromkeys(key_types(), DEFAULT), {}, ())


def _is_present(path: str) -> bool:
    """A broken link or a closed directory counts: the site meant its settings to apply."""
    try:
        os.lstat(path)
    except OSError as error:
        return not isinstance(error, FileNotFoundError | NotADirectoryError)
    return True


def _overlay(base: Loaded, path: str, partition: str | None, named_by: str | None = None) -> Loaded:
    if not path:
        raise UsageError(f"{named_by or 'the file name'} is empty. Name a YAML file, or leave it out.")
    # A shell leaves the tilde in --site-config=~/x alone.
    path = os.path.expanduser(path)
    settings, origins, locks, unknown = base.settings, dict(base.origins), {}, list(base.unknown)

    def on_unknown(problem: UnknownKey) -> None:
        # Users install releases of their own, and cannot mend the system's file.
        if problem.is_slip and path != SYSTEM_FILE:
            raise problem
        unknown.append(printable(f"{path}:{problem.line}: {problem}"))

    try:
        layers = read_layers(_read(path, named_by), partition, on_unknown)
        # A file's locks bind what comes after it, and not its own partitions.
        for key, (value, line) in {
            key: each for layer in layers for key, each in layer.values.items()
        }.items():
            if key not in base.locks:
                settings, origins[key] = _with_value(settings, key, value), f"{printable(path)}:{line}"
            elif _with_value(settings, key, value) != settings:
                raise Problem(line, f"locked by {base.locks[key]}. Remove it, or ask the site's admins.", key)
    except Problem as problem:
        raise UsageError(printable(f"{path}:{problem.line}: {problem}")) from None
    if settings.spares.max is not None:
        locks[_CAP] = origins[_CAP]  # A cap that the next file could raise would be none.
    locks |= {key: f"{printable(path)}:{line}" for layer in layers for key, line in layer.locks.items()}
    return Loaded(settings, origins, locks | base.locks, (*base.files, printable(path)), tuple(unknown))


def _read(path: str, named_by: str | None) -> bytes:
    """`named_by` is the flag or variable that gave the path, for the error message."""
    try:
        with open(path, "rb") as file:
            if len(data := file.read(_LARGEST_KIB * 1024 + 1)) <= _LARGEST_KIB * 1024:
                return data
        fault = f"over {_LARGEST_KIB} KiB is too large for a configuration. Check the path."
    except FileNotFoundError:
        fault = "no such file. Correct the path, or create the file."
    except IsADirectoryError:
        fault = "this is a directory. Name the YAML file in it."
    except OSError as error:
        fault = f"cannot be read ({error.strerror}). Check the path, and that this user may read it."
    source = f" (from {named_by})" if named_by else ""
    raise UsageError(printable(f"{path}{source}: {fault}"))


def _with_value(settings: Settings, key: str, value: object) -> Settings:
    section, _, name = key.partition(".")
    return replace(settings, **{section: replace(getattr(settings, section), **{name: value})})


@dataclass(frozen=True)
class Layer:
    """What one file says for every job, or for the jobs of one partition."""

    # Both by dotted key. A lock is the line that asks for it.
    values: dict[str, tuple[object, int]]
    locks: dict[str, int]


def read_layers(data: bytes, partition: str | None, on_unknown: OnUnknown) -> list[Layer]:
    """Those that apply in `partition`, the weakest first. The other partitions' are checked all the same."""
    entries = read_entries(yaml_tree.parse(data), Settings, "", on_unknown, also=(_PARTITIONS, _LOCKED))
    layers = [_read_layer(entries, "", on_unknown)]
    for name, body in _partitions(entries.get(_PARTITIONS), on_unknown).items():
        parent = dotted(_PARTITIONS, name)
        layer = _read_layer(
            read_entries(body.value, Settings, parent, on_unknown, also=(_LOCKED,)), parent, on_unknown
        )
        if name == partition:
            layers.append(layer)
    return layers


def _partitions(entry: Entry | None, on_unknown: OnUnknown) -> dict[str, Entry]:
    if entry is None or is_null(entry.value):
        return {}
    if not isinstance(entry.value, yaml_tree.Mapping):
        advice = 'Write "NAME:" for each, with its sections indented under it.'
        raise Problem(
            entry.line, f"expected partitions, found {described(entry.value)}. {advice}", _PARTITIONS
        )
    for name, body in entry.value.entries.items():
        if (
            read_value(Scalar(body.line, name, bare=False), Name, _PARTITIONS, on_unknown) != name
            or "," in name
        ):
            advice = "Give each its own entry; a YAML alias can repeat one."
            raise Problem(body.line, f"{quoted(name)} is not one partition's name. {advice}", _PARTITIONS)
    return entry.value.entries


def _read_layer(entries: dict[str, Entry], parent: str, on_unknown: OnUnknown) -> Layer:
    values: dict[str, tuple[object, int]] = {}
    for section, body in entries.items():
        if struct := field_types(Settings).get(section):
            for name, entry in read_entries(body.value, struct, dotted(parent, section), on_unknown).items():
                key = dotted(section, name)
                value = read_value(entry.value, key_types()[key], dotted(parent, key), on_unknown)
                values[key] = value, entry.line
    locked = entries.get(_LOCKED)
    locks = dict(_read_locks(locked.value, dotted(parent, _LOCKED), on_unknown)) if locked else {}
    return Layer(values, locks)


def _read_locks(node: Node, key: str, on_unknown: OnUnknown) -> Iterator[tuple[str, int]]:
    if is_null(node):
        return
    for item in node.items if isinstance(node, Sequence) else [node]:
        if not isinstance(item, Scalar):
            advice = "List whole keys or sections, such as [slurm.poll_interval, health]."
            raise Problem(item.line, f"expected a key's name, found {described(item)}. {advice}", key)
        covered = [each for each in key_types() if item.text in (each, each.partition(".")[0])]
        if not covered:
            on_unknown(unknown_lock(item, key))
        yield from ((each, item.line) for each in covered)
