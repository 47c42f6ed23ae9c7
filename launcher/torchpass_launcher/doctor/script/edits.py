"""Changes to a script's text, and the diff that shows them."""

import difflib
import re

from torchpass_launcher.launch.batch.shell import WORD

BLANK = r"(?:[ \t]|\\\n)+"
# Inside quotes a word ends at the closing one, which has no partner on its line.
VALUE = (
    r"""(?:\\?\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|`[^`]*`|\\"[^"\n]*\\"|"[^"\s]*"|'[^'\s]*'"""
    r"""|"\$\([^\n]*?\)"|\\\S|[^\s"'`\\;&|<>()])+"""
)


class CannotConvert(Exception):
    """Says why, as the end of a sentence."""


class Edits:
    """Replacements that do not overlap, all by their place in the first text."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._edits: dict[tuple[int, int], str] = {}

    def replace(self, start: int, end: int, new: str) -> None:
        self._edits[start, end] = new

    def remove(self, start: int, end: int) -> None:
        """With the blanks that follow, and with its line if nothing else is on it."""
        line_start = self.text.rfind("\n", 0, start) + 1
        rest = re.compile(r"[ \t]*(\\\n)?").match(self.text, end)
        assert rest
        if rest[1] and not self.text[line_start:start].strip():
            self.replace(line_start, rest.end(), "")
        else:
            self.replace(start, rest.start(1) if rest[1] else rest.end(), "")

    def find(self, pattern: str, near: int) -> re.Match[str]:
        """Outside comments: the first match in the command at `near`, or else the last before it."""
        found = [
            match
            for match in re.finditer(pattern, self.text)
            if not re.search(
                r"(^|\s)#", self.text[self.text.rfind("\n", 0, match.start()) + 1 : match.start()]
            )
        ]
        command = re.compile(rf"(?:{WORD}|{BLANK})*", re.DOTALL).match(self.text, near)
        assert command
        own = [match for match in found if near <= match.start() < command.end()]
        if not (fitting := own[:1] or [match for match in found if match.start() < near][-1:]):
            raise CannotConvert("part of its command is not written in this file")
        return fitting[0]

    def result(self) -> str:
        pieces, done = [], 0
        for (start, end), new in sorted(self._edits.items()):
            pieces += [self.text[done:start], new]
            done = max(done, end)
        return "".join([*pieces, self.text[done:]])


def diff(path: str, old: str, new: str) -> str:
    """As `patch` reads it. Only a line feed ends a line."""
    sides = (re.findall(r"[^\n]*\n|[^\n]+", text) for text in (old, new))
    name = path + "\t" * (" " in path)
    lines = difflib.unified_diff(next(sides), next(sides), name, name)
    return "".join(line if line[-1] == "\n" else f"{line}\n\\ No newline at end of file\n" for line in lines)
