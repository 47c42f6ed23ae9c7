"""`torchpass config check` and `torchpass config show`."""

import argparse
import json
import os
import sys
from typing import Any, get_args, get_origin

from msgspec import Struct

from torchpass_launcher.cli.common import Subparsers
from torchpass_launcher.config import loader
from torchpass_launcher.config.settings import Bytes, Ports, Seconds, Settings, Share, flatten
from torchpass_launcher.config.units import format_duration, format_share, format_size
from torchpass_launcher.config.values import field_types, key_types
from torchpass_launcher.console import complain
from torchpass_launcher.errors import FINISHED, UsageError
from torchpass_launcher.wording import printable

_COMMENT_COLUMN = 32


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("config", help="check or show the site configuration")
    actions = parser.add_subparsers(dest="action", required=True, metavar="{check,show}")

    check = actions.add_parser("check", help="validate a file, or the files that a job would read")
    source = check.add_mutually_exclusive_group()
    source.add_argument("file", nargs="?", metavar="FILE", help="check this file alone")
    check.set_defaults(handler=_check)

    show = actions.add_parser("show", help="print the merged settings and where each came from")
    show.set_defaults(handler=_show)

    for options in (source, show):
        options.add_argument(
            "--site-config",
            metavar="FILE",
            help=f"read after {loader.SYSTEM_FILE} (default: ${loader.FILE_VARIABLE})",
        )
    for action in (check, show):
        action.add_argument(
            "--partition", metavar="NAME", help=f"as for a job there (default: ${loader.PARTITION_VARIABLE})"
        )


def _check(args: argparse.Namespace) -> int:
    if args.file is None:
        loaded = loader.load(args.site_config, os.environ, args.partition)
    else:
        loaded = loader.load_alone(args.file, args.partition)
    if loaded.unknown:
        raise UsageError(loaded.unknown[0])
    for path in loaded.files:
        _print(f"{path}: ok")
    if not loaded.files:
        print(f"There is no {loader.SYSTEM_FILE} and {loader.FILE_VARIABLE} is not set: the defaults apply.")
    return FINISHED


def _show(args: argparse.Namespace) -> int:
    """Prints YAML, so that the output can serve as a site's file."""
    loaded = loader.load(args.site_config, os.environ, args.partition)
    for text in loaded.warnings():
        complain(text, "warning")
    values = flatten(loaded.settings)
    for section, struct in field_types(Settings).items():
        print(f"{section}:")
        for name in field_types(struct):
            key = f"{section}.{name}"
            first, *rest = _yaml_lines(name, values[key], key_types()[key])
            lock = f", locked by {loaded.locks[key]}" if key in loaded.locks else ""
            _print(f"{first:<{_COMMENT_COLUMN}} # {loaded.origins[key]}{lock}", *rest)
    return FINISHED


def _print(*lines: str) -> None:
    """A batch job's locale may be ASCII. YAML reads the escapes that stand in for other letters."""
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding))


def _yaml_lines(name: str, value: Any, kind: Any) -> list[str]:
    if get_origin(kind) is tuple and value:
        return [f"  {name}:", *(f"    - {_yaml_value(item, type(item))}" for item in value)]
    return [f"  {name}: {_yaml_value(value, kind)}"]


def _yaml_value(value: Any, kind: Any) -> str:
    if isinstance(value, Struct):
        kinds = field_types(type(value))
        fields = (f"{name}: {_yaml_value(getattr(value, name), kinds[name])}" for name in kinds)
        return "{" + ", ".join(fields) + "}"
    if value is not None and Seconds in (kind, *get_args(kind)):
        return format_duration(value)
    if value is not None and Bytes in (kind, *get_args(kind)):
        return format_size(value)
    if kind is Share:
        return format_share(value)
    if value is not None and Ports in (kind, *get_args(kind)):
        return f"{value[0]}-{value[1]}"
    return printable(json.dumps(value, ensure_ascii=False))
