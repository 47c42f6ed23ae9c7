"""Finds the site's files and merges them over the defaults, key by key."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from torchpass_launcher.config.layers import read_layers
from torchpass_launcher.config.problems import Problem
from torchpass_launcher.config.settings import Settings
from torchpass_launcher.config.values import key_types
from torchpass_launcher.errors import UsageError
from torchpass_launcher.wording import printable

SYSTEM_FILE = "/etc/torchpass/config.yaml"
FILE_VARIABLE = "TORCHPASS_CONFIG"
PARTITION_VARIABLE = "SLURM_JOB_PARTITION"
DEFAULT = "default"

_CAP = "spares.max"
_LARGEST_KIB = 256


@dataclass(frozen=True)
class Loaded:
    settings: Settings
    # Dotted key to "default" or "file:line". These, `locks` and `files` are safe to print.
    origins: dict[str, str]
    # Dotted key to the "file:line" that forbids later files and flags to change it.
    locks: dict[str, str]
    files: tuple[str, ...]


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
    settings, origins, locks = base.settings, dict(base.origins), {}
    try:
        layers = read_layers(_read(path, named_by), partition)
        # A file's locks bind what comes after it, and not its own partitions.
        for key, (value, line) in {
            key: each for layer in layers for key, each in layer.values.items()
        }.items():
            if key not in base.locks:
                settings, origins[key] = _with_value(settings, key, value), f"{printable(path)}:{line}"
            elif _with_value(settings, key, value) != settings:
                raise Problem(line, f"locked by {base.locks[key]}. Remove it, or ask the site's admins.", key)
    except Problem as problem:
        raise problem.in_file(path) from None
    if settings.spares.max is not None:
        locks[_CAP] = origins[_CAP]  # A cap that the next file could raise would be none.
    locks |= {key: f"{printable(path)}:{line}" for layer in layers for key, line in layer.locks.items()}
    return Loaded(settings, origins, locks | base.locks, (*base.files, printable(path)))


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
