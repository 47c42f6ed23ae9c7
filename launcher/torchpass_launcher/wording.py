"""Puts numbers, names and outside text into a line for the user."""

import os
import signal
from collections.abc import Iterable

_NAMED = 5

_LONGEST_QUOTE = 60


def signal_name(signum: int) -> str:
    return signal.Signals(signum).name if signum in set(signal.Signals) else f"signal {signum}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")


def names(nodes: Iterable[str]) -> str:
    listed = list(nodes)
    return ", ".join(listed[:_NAMED]) + (f" and {len(listed) - _NAMED} more" if len(listed) > _NAMED else "")


def size(number: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if number < 999.5:
            return f"{number:.3g} {unit}"
        number /= 1000
    return f"{number:.3g} TB"


def printable(text: str) -> str:
    """Spells out whatever a terminal would obey or hide."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def encodable(text: str) -> str:
    """For text that was decoded as a file name is: bytes that are not UTF-8 become U+FFFD."""
    return os.fsencode(text).decode(errors="replace")


def shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."


def quoted(text: str) -> str:
    return f'"{shortened(text)}"'
