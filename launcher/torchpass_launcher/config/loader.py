"""Finds the site's files and merges them over the defaults, key by key."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from torchpass_launcher.config import yaml_tree
from torchpass_launcher.config.keys import field_types, key_types
from torchpass_launcher.config.messages import Problem, printable
from torchpass_launcher.config.settings import Settings
from torchpass_launcher.config.text_file import read_text
from torchpass_launcher.config.values import read_entries, read_value
from torchpass_launcher.errors import UsageError

SYSTEM_FILE = "/etc/torchpass/config.yaml"
FILE_VARIABLE = "TORCHPASS_CONFIG"
DEFAULT = "default"


@dataclass(frozen=True)
class Loaded:
    settings: Settings
    # Dotted key to "default" or "file:line". These and `files` are safe to print.
    origins: dict[str, str]
    files: tuple[str, ...]


def load(site_config: str | None, env: Mapping[str, str]) -> Loaded:
    """The settings that a job gets. Raises UsageError for any fault in a file."""
    loaded = _defaults()
    if _is_present(SYSTEM_FILE):
        loaded = _overlay(loaded, SYSTEM_FILE)
    if site_config is not None:
        return _overlay(loaded, site_config, "--site-config")
    if env.get(FILE_VARIABLE):
        return _overlay(loaded, env[FILE_VARIABLE], FILE_VARIABLE)
    return loaded


def load_alone(path: str) -> Loaded:
    """One file over the defaults, whatever else this machine has."""
    return _overlay(_defaults(), path)


def _defaults() -> Loaded:
    return Loaded(Settings(), dict.fromkeys(key_types(), DEFAULT), ())


def _is_present(path: str) -> bool:
    """A broken link or a closed directory counts: the site meant its settings to apply."""
    try:
        os.lstat(path)
    except OSError as error:
        return not isinstance(error, FileNotFoundError | NotADirectoryError)
    return True


def _overlay(base: Loaded, path: str, named_by: str | None = None) -> Loaded:
    if not path:
        raise UsageError(f"{named_by or 'the file name'} is empty. Name a YAML file, or leave it out.")
    # A shell leaves the tilde in --site-config=~/x alone.
    path = os.path.expanduser(path)
    settings, origins = base.settings, dict(base.origins)
    try:
        for section, name, value, line in _assignments(read_text(path, named_by)):
            settings = replace(settings, **{section: replace(getattr(settings, section), **{name: value})})
            origins[f"{section}.{name}"] = f"{printable(path)}:{line}"
    except Problem as problem:
        raise problem.in_file(path) from None
    return Loaded(settings, origins, (*base.files, printable(path)))


def _assignments(text: str) -> Iterator[tuple[str, str, object, int]]:
    for section, body in read_entries(yaml_tree.parse(text), Settings, "").items():
        for name, entry in read_entries(body.value, field_types(Settings)[section], section).items():
            key = f"{section}.{name}"
            yield section, name, read_value(entry.value, key_types()[key], key), entry.line
