"""What a loop leaves in its variables, if the spares make it run more often."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from torchpass_launcher.launch.batch.values import UNKNOWN, Variables, counted, repeated, tags, without_lists

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[.*?])?(\+?)=(.*)", re.DOTALL)
_STEP = re.compile(r"(\w+) *(?:[-+*/]=|\+\+|--)|(?:\+\+|--)(\w+)|(\w+) *=(?!=)([^,;]*)")
_ARITHMETIC = re.compile(r"""["']?(?:\$\(\(|\$\[|(?:\$\(|`).*\b(?:expr|bc|awk|python[\d.]*)\b)""")
_OWN_NODE = re.compile("hostname|HOSTNAME|NODENAME|NODEID|PROCID")


@dataclass
class Loop:
    """Inside a loop its counter is only an index. It becomes a count when the loop ends."""

    tags: str
    """Those that decide how often it runs."""
    counters: list[str]
    """The variables that its first line sets."""
    is_index: bool = False
    """Whether those run through numbers."""
    files: list[str] = field(default_factory=list)
    """Those that it appends to."""
    _changes: list[tuple[str, str, bool]] = field(default_factory=list)
    _tested: str = ""
    _is_search: bool = False
    has_break: bool = False

    def note(self, written: list[str], words: list[str]) -> None:
        """Takes one statement of its body, before and after expansion."""
        self._changes += _changes(written)
        self.has_break |= words[:1] == ["break"]
        if written and (written[0] in ("[", "[[", "test") or re.match(r"\(\(.*[<>=]=?", written[0])):
            self._tested += tags(without_lists("".join(words)))
            self._is_search |= bool(_OWN_NODE.search(" ".join(written)))

    def results(self, variables: Variables) -> Variables:
        deciding = self._tested if self.has_break else self.tags
        numbers = set(self.counters if self.is_index or without_lists(deciding) else ())
        lists, fresh = set(self.files), set(self.counters)
        for name, value, is_number in self._changes:
            if name not in fresh and _mentions(value, name):
                (numbers if is_number else lists).add(name)
            elif name not in numbers | lists:
                fresh.add(name)
        # A loop that looks for its own node keeps that node's index, which the spares do not change.
        for name, value, _ in [] if self._is_search else self._changes * 2:
            if name not in lists and any(_mentions(value, each) for each in numbers):
                numbers.add(name)
        if not deciding:
            return {}
        return {name: variables.get(name, "") + repeated(deciding) for name in lists} | {
            name: UNKNOWN + counted(variables.get(name, "") + deciding) for name in numbers
        }


def _mentions(value: str, name: str) -> bool:
    """`${name:-other}` keeps the first value, so it does not count."""
    dollar = "" if _ARITHMETIC.match(value) else r"\$\{?"
    return bool(re.search(rf"{dollar}\b{name}\b(?!:[-=][^0\d])", value))


def _changes(words: list[str]) -> Iterator[tuple[str, str, bool]]:
    """Each variable that the statement sets, the text that it is set to, and whether that is a number."""
    if words and (words[0] in ("let", ":") or words[0].startswith("((")):
        for stepped, prefixed, name, value in _STEP.findall(" ".join(words).removeprefix("let")):
            yield stepped or prefixed or name, f"$(({stepped or prefixed or value}))", True
        return
    for word in words[words[:1] in (["export"], ["local"], ["declare"]) :]:
        if not (match := _ASSIGNMENT.fullmatch(word)):
            break
        name, key, is_appended, value = match.groups("")
        is_list = "$" in key or key[1:-1].isidentifier() or (is_appended and not value.isdecimal())
        is_number = not is_list and bool(is_appended or _ARITHMETIC.match(value))
        yield name, f"${name} {value}" if is_list or is_appended else value, is_number
