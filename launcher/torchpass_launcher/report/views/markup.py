"""Builds HTML in which every string is text, unless it was made here."""

import html
from collections.abc import Iterable

from torchpass_launcher.wording import printable


class Markup(str):
    __slots__ = ()


Content = str | Iterable[str | Iterable[str]]


def tag(name: str, /, *contents: Content, **attributes: str | float) -> Markup:
    """`class_` is class, and `aria_label` is aria-label."""
    written = "".join(
        f' {key.strip("_").replace("_", "-")}="{_value(each)}"' for key, each in attributes.items()
    )
    return Markup(f"<{name}{written}>{''.join(map(_content, contents))}</{name}>")


def _content(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else html.escape(printable(content))
    return "".join(map(_content, content))


def _value(value: str | float) -> str:
    return html.escape(printable(value)) if isinstance(value, str) else f"{value:.1f}".removesuffix(".0")
