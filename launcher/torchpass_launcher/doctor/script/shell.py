"""The simple commands of a batch script, with plain variables filled in. Every branch is read.

This is no shell. What it does not follow becomes UNKNOWN, and the checks that need it say so.
"""

import operator
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace

UNKNOWN = "\ufffc"
"""Stands for text that only the running script will know."""

Variables = dict[str, str]

# The alternatives in each repetition exclude each other, or a missing bracket could take for ever to match.
_NO_BRACKET = (
    r"""'[^'\n]*'|'(?![^'\n]*')|"[^"\n]*"|"(?![^"\n]*")|(?<=\s)#[^\n]*(?![^\n])|(?<!\s)#|\\.|[^()'"#\\]"""
)
_BRACKETS = rf"\((?:{_NO_BRACKET}|\((?:{_NO_BRACKET}|\((?:{_NO_BRACKET})*\))*\))*\)"
_EXPANSION = rf"\$(?:{_BRACKETS}|\{{(?:[^{{}}]|\{{[^{{}}]*}})*}}|[A-Za-z_]\w*|[\d@*#?!$]|(?=\())|`[^`]*`"
_SPECIAL = rf"""\\.|'[^']*'|"(?:\\.|{_EXPANSION}|[^"])*"?|{_EXPANSION}"""
_WORD = rf"(?:{_SPECIAL}|={_BRACKETS}|[^\s;&|<>()])+"
_TOKEN = re.compile(
    rf"[ \t]+|\\\n|#[^\n]*|\d*(?P<redirection><<<|<<-?|&>>?|[<>]&|>[>|]?|<)[ \t]*(?P<target>{_WORD})?"
    rf"|(?P<word>\({_BRACKETS}\)|{_WORD})|(?P<separator>&&|\|\||.)",
    re.DOTALL,
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_PARAMETER = re.compile(r"\$\{?(\w+)(?:\[[@*]])?(?::?(-)(.*?)|:?\?.*)?}?", re.DOTALL)
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
_LONGEST = 1 << 14

_OPENING = ("if", "for", "while", "until", "case", "{")
_CLOSING = ("fi", "done", "esac", "}")
_KEYWORDS = (*_OPENING, *_CLOSING, "then", "else", "elif", "do", "!")
_DECLARING = ("export", "local", "declare", "readonly", "typeset")
_COMPUTING = ("let", "read", "mapfile")
_SHELLS = ("sh", "bash", "zsh", "dash")


@dataclass(frozen=True)
class Command:
    line: int
    words: list[str]
    variables: Variables
    outer: tuple[str, ...] = ()
    """The words that start its shell, as in `srun bash -c "..."`."""


def read_commands(text: str, variables: Variables) -> Iterator[Command]:
    """A variable that is set in a block, or after `&&` or `||`, is unknown from there on."""
    variables, depth = dict(variables), 0
    for line, words, before in _statements(text):
        words = words[2:] if words[0] == "function" else words
        while words and words[0] in _KEYWORDS:
            keyword = words.pop(0)
            depth = max(0, depth + (keyword in _OPENING) - (keyword in _CLOSING))
            words = ["read", *words[:1]] if keyword == "for" else words
        variables |= dict.fromkeys(_computed(words), UNKNOWN)
        is_declaration = bool(words) and words[0] in _DECLARING
        assigned: Variables = {}
        while words and ((match := _ASSIGNMENT.fullmatch(words[0])) or is_declaration):
            if match:
                assigned[match[1]] = _assigned(match, variables | assigned)
            words.pop(0)
        command = Command(line, _fields(words, variables), variables | assigned)
        changes = _changes(command) if words else assigned
        variables |= dict.fromkeys(changes, UNKNOWN) if depth or before in ("&&", "||") else changes
        if command.words:
            yield from _with_inner(command)


def _computed(words: list[str]) -> list[str]:
    """The variables that the command may set in a way that is not followed."""
    if words and (words[0] in _COMPUTING or words[0].startswith("((")):
        return re.findall(r"(?<![\w${])[A-Za-z_]\w*", " ".join(words))
    return re.findall(r"\$\{(\w+):?=", " ".join(words))


def _assigned(assignment: re.Match[str], variables: Variables) -> str:
    """An array is kept as one text, so an element that is empty or has blanks is not known."""
    name, is_appended, word = assignment.groups()
    earlier = variables.get(name, "") if is_appended else ""
    if not word.startswith("("):
        return earlier + " ".join(_fields([word], variables))
    elements = (each for _, words, _ in _statements(word[1:-1]) for each in _fields(words, variables))
    return " ".join([earlier, *(each if each.split() == [each] else UNKNOWN for each in elements)]).strip()


def _changes(command: Command) -> Variables:
    match command.words:
        case ["cd", directory]:
            return {"PWD": os.path.join(command.variables.get("PWD", UNKNOWN), os.path.expanduser(directory))}
        case ["unset", *names]:
            return dict.fromkeys(names, "")
    return {}


def _with_inner(command: Command) -> Iterator[Command]:
    words = command.words
    if words[0] == "eval":
        yield from _inner(command, [], " ".join(words[1:]))
        return
    yield command
    shell = next((index for index, word in enumerate(words) if os.path.basename(word) in _SHELLS), len(words))
    for index, word in enumerate(words[shell + 1 : -1], shell + 1):
        if re.fullmatch("-[a-z]*c", word):
            yield from _inner(command, words[:index], words[index + 1])
            return


def _inner(command: Command, outer: list[str], text: str) -> Iterator[Command]:
    for inner in read_commands(text, command.variables):
        yield replace(inner, line=command.line, outer=(*outer, *inner.outer))


def _statements(text: str) -> Iterator[tuple[int, list[str], str]]:
    """Each one's line, its words as they are written, and the separator before it."""
    position, line, counted, before = 0, 1, 0, ""
    words: list[str] = []
    document_ends: list[str] = []
    while token := _TOKEN.match(text, position):
        position = token.end()
        if token["word"]:
            if not words:
                line, counted = line + text.count("\n", counted, token.start()), token.start()
            words.append(token["word"])
        elif token["redirection"] in ("<<", "<<-") and token["target"]:
            document_ends.append(token["target"].strip("'\"\\"))
        elif separator := token["separator"]:
            if words:
                yield line, words, before
            if words or separator != "\n":
                words, before = [], separator
            while document_ends and separator == "\n":
                end = re.compile(rf"(?m)^\t*{re.escape(document_ends.pop(0))}$").search(text, position)
                position = end.end() if end else len(text)
    if words:
        yield line, words, before


def _fields(words: list[str], variables: Variables) -> list[str]:
    """Puts in the values of variables, quoted, and leaves the splitting to shlex."""

    def in_quotes(match: re.Match[str]) -> str:
        return match[1].strip("\n") if match[1] else _value(match[0], variables)

    def fill(match: re.Match[str]) -> str:
        text = match[0]
        if text[0] in "\\'":
            return "" if text == "\\\n" else text
        if text[0] == '"' and not text.endswith('[@]}"'):
            return shlex.quote(re.sub(rf'(?s)\\([$`"\\\n])|{_EXPANSION}', in_quotes, text[1:-1]))
        return re.sub(r"\S+", lambda field: shlex.quote(field[0]), _value(text.strip('"'), variables))

    try:
        return shlex.split(" ".join(re.sub(_SPECIAL, fill, word, flags=re.DOTALL) for word in words))
    except ValueError:
        return [UNKNOWN]


def _value(expansion: str, variables: Variables) -> str:
    """Of `$NAME`, `${NAME}`, `${NAME:-default}` or `$((one operation))`."""
    if match := re.fullmatch(r"\$\(\( *([\w${}]+) *([-+*/]) *([\w${}]+) *\)\)", expansion):
        left, right = (
            each if each.isdecimal() else _value(f"${each.lstrip('$')}", variables)
            for each in match.group(1, 3)
        )
        try:
            return str(_OPERATORS[match[2]](int(left), int(right)))
        except (ValueError, ZeroDivisionError):
            return UNKNOWN
    if not (match := _PARAMETER.fullmatch(expansion)):
        return UNKNOWN
    name, has_default, default = match.groups()
    # Slurm is yet to set its own, and the others may come from whoever submits.
    found = variables.get(name, "" if has_default and not name.startswith("SLURM") else UNKNOWN)
    if has_default and not found:
        return " ".join(_fields([default], variables))
    return found if len(found) < _LONGEST else UNKNOWN
