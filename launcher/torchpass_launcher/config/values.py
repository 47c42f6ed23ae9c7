"""Reads a YAML node as the type that a setting declares."""

import difflib
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from typing import Any, get_args, get_origin, get_type_hints

from msgspec import Struct, structs

from torchpass_launcher.config.health_policy import objection
from torchpass_launcher.config.settings import (
    ColdRestart,
    Command,
    HealthAction,
    HealthRule,
    Patterns,
    Settings,
)
from torchpass_launcher.config.units import parse_boolean, parse_text
from torchpass_launcher.config.yaml_tree import (
    Entry,
    Mapping,
    Node,
    Problem,
    Scalar,
    Sequence,
    UnknownKey,
    dotted,
    is_null,
)
from torchpass_launcher.wording import quoted

OnUnknown = Callable[[UnknownKey], None]
"""Raises it, or returns to have the key skipped."""

_SIMILAR = 0.7
_BAD_CHOICE = {
    HealthAction: "is not an action. Write ignore, log, move or fail.",
    ColdRestart: "does not say when to restart. Write auto, always or never.",
}
_CURLY_QUOTES = tuple("\u2018\u2019\u201c\u201d\u201e")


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


def unknown_lock(item: Scalar, key: str) -> UnknownKey:
    name = item.text
    spelling = name.lower().replace("-", "_")
    candidates = [key for key in key_types() if key.partition(".")[2] == spelling]
    candidates += difflib.get_close_matches(spelling, [*key_types(), *field_types(Settings)], cutoff=_SIMILAR)
    advice = f"Did you mean {candidates[0]}?" if candidates else "Write one such as slurm.poll_interval."
    return UnknownKey(item.line, f"{quoted(name)} is no key or section. {advice}", key, bool(candidates))


def advice_for_unknown(name: str, known: list[str]) -> str | None:
    """What `name` was meant to be, where only the `known` keys can stand."""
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
    return None


def _where_it_belongs(spelling: str) -> str | None:
    for key in key_types():
        section, _, name = key.partition(".")
        if spelling in (key, name):
            return f"Did you mean {key}? Write {name}: indented under {section}:."
    return None


def read_entries(
    node: Node, struct: type[Struct], key: str, on_unknown: OnUnknown, also: tuple[str, ...] = ()
) -> dict[str, Entry]:
    """The entries of a mapping, all of them fields of `struct` or in `also`. An empty section has none."""
    known = [*field_types(struct), *also]
    if is_null(node):
        return {}
    if not isinstance(node, Mapping):
        advice = f'Write "key: value" lines, with a space after the colon; the keys are {", ".join(known)}.'
        raise Problem(node.line, f"expected keys, found {described(node)}. {advice}", key)
    for name, entry in node.entries.items():
        if name not in known:
            meant = advice_for_unknown(name, known)
            advice = meant or f"The keys here are {', '.join(known)}."
            on_unknown(UnknownKey(entry.line, f"unknown key. {advice}", dotted(key, name), bool(meant)))
    return {name: entry for name, entry in node.entries.items() if name in known}


def read_value(node: Node, kind: Any, key: str, on_unknown: OnUnknown) -> object:
    if type(None) in get_args(kind):
        return None if is_null(node) else read_value(node, get_args(kind)[0], key, on_unknown)
    if kind == Command:
        return _read_command(node, key)
    if kind == Patterns:
        return _read_patterns(node, key, on_unknown)
    if get_origin(kind) is tuple:
        return _read_named_structs(node, get_args(kind)[0], key, on_unknown)
    if is_null(node):
        raise Problem(node.line, "has no value, and cannot be null. Give it one, or remove the key.", key)
    if not isinstance(node, Scalar):
        raise Problem(node.line, f"expected one value, found {described(node)}. Write just the value.", key)
    return _read_scalar(node, _parser_of(kind), key)


def _read_scalar(node: Scalar, parse: Callable[[str], object], key: str) -> object:
    try:
        if "\0" in node.text:
            raise ValueError("holds a zero byte, which is not text. Remove it.")
        if node.bare and node.text.startswith(_CURLY_QUOTES):
            raise ValueError("is in curly quotes. Use straight ones.")
        return parse(node.text)
    except ValueError as error:
        raise Problem(node.line, f"{quoted(node.text)} {error}", key) from None


def _read_named_structs(
    node: Node, struct: type[Struct], key: str, on_unknown: OnUnknown
) -> tuple[Struct, ...]:
    if is_null(node):
        return ()
    if not isinstance(node, Sequence):
        raise Problem(node.line, f'expected a list, found {described(node)}. Start each item with "- ".', key)
    by_name: dict[object, Struct] = {}
    for index, item in enumerate(node.items):
        fields = _read_fields(item, struct, f"{key}[{index}]", on_unknown)
        if fields["name"] in by_name:
            name = quoted(str(fields["name"]))
            raise Problem(item.line, f"the name {name} is used twice. Give each its own.", f"{key}[{index}]")
        value = by_name[fields["name"]] = struct(**fields)
        if isinstance(value, HealthRule) and (problem := objection(value)):
            raise Problem(item.line, f"{quoted(value.name)} {problem}", f"{key}[{index}]")
    return tuple(by_name.values())


def _read_fields(node: Node, struct: type[Struct], key: str, on_unknown: OnUnknown) -> dict[str, object]:
    entries = read_entries(node, struct, key, on_unknown)
    for field in structs.fields(struct):
        if field.required and field.name not in entries:
            raise Problem(node.line, f'has no {field.name}. Add "{field.name}: ...".', key)
    kinds = field_types(struct)
    return {
        name: read_value(entry.value, kinds[name], dotted(key, name), on_unknown)
        for name, entry in entries.items()
    }


def _read_patterns(node: Node, key: str, on_unknown: OnUnknown) -> tuple[str, ...]:
    """A list, or one text with commas as in NCCL_IB_HCA."""
    items = () if is_null(node) else node.items if isinstance(node, Sequence) else [node]
    words = (
        word.strip() for item in items for word in str(read_value(item, str, key, on_unknown)).split(",")
    )
    return tuple(filter(None, words))


def _read_command(node: Node, key: str) -> tuple[object, ...]:
    if not isinstance(node, Sequence) or not node.items:
        advice = 'Write [program, argument, ...], or [sh, -c, "..."] for a shell line.'
        raise Problem(node.line, f"expected a command as a list, found {described(node)}. {advice}", key)
    words: list[Scalar] = []
    for item in node.items:
        if not isinstance(item, Scalar) or (item.bare and not item.text):
            raise Problem(item.line, f"expected a word, found {described(item)}. Put it in quotes.", key)
        words.append(item)
    _refuse_misplaced_commas(words, key)
    return (_read_scalar(words[0], parse_text, key), *(_read_scalar(word, str, key) for word in words[1:]))


def _refuse_misplaced_commas(words: list[Scalar], key: str) -> None:
    """Such a command would fail on every node, and a failed check moves ranks."""
    program = words[0]
    if program.bare and " " in program.text:
        advice = "Put commas between the arguments, or quote a path that has spaces."
        raise Problem(program.line, f"{quoted(program.text)} would be the program's name. {advice}", key)
    for option, word in pairwise(words):
        is_option_with_value = option.bare and option.text.startswith("-") and "=" in option.text
        if is_option_with_value and word.follows_tight_comma and not word.text.startswith("-"):
            advice = "Put it in quotes, or add a space after the comma."
            text = quoted(f"{option.text},{word.text}")
            raise Problem(word.line, f"YAML splits {text} at the comma. {advice}", key)


def described(node: Node) -> str:
    if isinstance(node, Scalar):
        return quoted(node.text) if node.text else "nothing"
    if isinstance(node, Sequence):
        return "a list" if node.items else "an empty list"
    return f"the key {quoted(next(iter(node.entries)))}" if node.entries else "{}"


def _parser_of(kind: Any) -> Callable[[str], object]:
    if kind in _BAD_CHOICE:
        return partial(_parse_choice, kind)
    return {bool: parse_boolean, str: parse_text}.get(kind) or get_args(kind)[1]


def _parse_choice(kind: Any, text: str) -> str:
    if text.strip().lower() not in get_args(kind):
        raise ValueError(_BAD_CHOICE[kind])
    return text.strip().lower()
