"""The keys that exist, and the nearest one to a key that does not."""

import difflib
from functools import cache
from typing import Any, get_type_hints

from msgspec import Struct

from torchpass_launcher.config.settings import Settings

_SIMILAR = 0.7


@cache
def field_types(struct: type[Struct]) -> dict[str, Any]:
    hints = get_type_hints(struct, include_extras=True)
    return {name: hints[name] for name in struct.__struct_fields__}


@cache
def key_types() -> dict[str, Any]:
    """The type of every setting, by its dotted key."""
    return {
        f"{section}.{name}": kind
        for section, struct in field_types(Settings).items()
        for name, kind in field_types(struct).items()
    }


def advice_for_unknown_lock(name: str) -> str:
    spelling = name.lower().replace("-", "_")
    candidates = [key for key in key_types() if key.partition(".")[2] == spelling]
    candidates += difflib.get_close_matches(spelling, [*key_types(), *field_types(Settings)], cutoff=_SIMILAR)
    return f"Did you mean {candidates[0]}?" if candidates else "Write one such as slurm.poll_interval."


def advice_for_unknown(name: str, known: list[str]) -> str:
    """What to write instead of `name`, where only the `known` keys can stand."""
    spelling = name.lower().replace("-", "_")
    if not name.isprintable():
        return "It holds an invisible character: type the line again."
    if spelling in known:
        return f"Did you mean {spelling}?"
    if ":" in name or "=" in name:
        return 'Write "key: value", with a space after the colon.'
    if spelling in field_types(Settings):
        return f"It is a section: start {spelling}: at the left margin."
    # A right key in the wrong place beats a near miss in this one.
    if advice := _where_it_belongs(spelling):
        return advice
    elsewhere = {*key_types(), *(key.partition(".")[2] for key in key_types())}
    for candidates in (known, elsewhere):
        for nearest in difflib.get_close_matches(spelling, candidates, n=1, cutoff=_SIMILAR):
            if "." not in spelling and nearest in known:
                return f"Did you mean {nearest}?"
            if advice := _where_it_belongs(nearest):
                return advice
    return f"The keys here are {', '.join(known)}."


def _where_it_belongs(spelling: str) -> str | None:
    for key in key_types():
        section, _, name = key.partition(".")
        if spelling in (key, name):
            return f"Did you mean {key}? Write {name}: indented under {section}:."
    return None
