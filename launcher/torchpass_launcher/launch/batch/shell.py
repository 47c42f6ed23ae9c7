"""The simple commands of a batch script, with plain variables filled in. Every branch is read.

This is no shell. What it does not follow becomes UNKNOWN, and the checks that need it say so.
"""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise, takewhile, zip_longest

from torchpass_launcher.launch.batch.values import (
    SHARE,
    UNKNOWN,
    Variables,
    as_number,
    calculate,
    deciding_tags,
    mentioned_tags,
    tags,
    untagged,
)

# The alternatives in each repetition exclude each other, or a missing bracket could take for ever to match.
_NO_BRACKET = (
    r"""'[^'\n]*'|'(?![^'\n]*')|"[^"\n]*"|"(?![^"\n]*")|(?<=\s)#[^\n]*(?![^\n])|(?<!\s)#|\\.|[^()'"#\\]"""
)
_BRACKETS = rf"\((?:{_NO_BRACKET}|\((?:{_NO_BRACKET}|\((?:{_NO_BRACKET})*\))*\))*\)"
_EXPANSION = (
    rf"\$(?:{_BRACKETS}|\{{(?:[^{{}}]|\{{[^{{}}]*}})*}}|\[[^][]*]|[A-Za-z_]\w*|[\d@*#?!$]|(?=\())|`[^`]*`"
)
_SPECIAL = rf"""\\.|'[^']*'|"(?:\\.|{_EXPANSION}|[^"])*"?|{_EXPANSION}"""
WORD = rf"(?:{_SPECIAL}|={_BRACKETS}|[^\s;&|<>()])+"
_TOKEN = re.compile(
    rf"[ \t]+|\\\n|#[^\n]*|\d*(?P<redirection><<<|<<-?|&>>?|[<>]&|>[>|]?|<)[ \t]*(?P<target>{WORD})?"
    rf"|(?P<word>\({_BRACKETS}\)|{WORD})|(?P<separator>&&|\|\||.)",
    re.DOTALL,
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_PARAMETER = re.compile(r"\$\{?(\w+|[@*])(?:\[[@*]])?(?::?(-)(.*?)|:?\?.*)?}?", re.DOTALL)
_CALCULATION = re.compile(r"\$\(\((.*)\)\)|\$\[(.*)]|(?:\$\(|`) *expr (.*)[)`]", re.DOTALL)
_LONGEST = 1 << 14
_DEEPEST_FILE = 4

_OPENING = ("if", "for", "while", "until", "case", "{")
_CLOSING = ("fi", "done", "esac", "}")
_KEYWORDS = (*_OPENING, *_CLOSING, "then", "else", "elif", "do", "!")
_DECLARING = ("export", "local", "declare", "readonly", "typeset")
_READING = ("read", "mapfile")
_SHELLS = ("sh", "bash", "zsh", "dash")


@dataclass(frozen=True)
class Statement:
    """A simple command as it is written."""

    line: int
    words: list[str] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    """Where each word is in the text."""
    before: str = ""
    """The separator."""
    outputs: list[str] = field(default_factory=list)
    documents: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Command:
    line: int
    words: list[str]
    variables: Variables
    exported: frozenset[str]
    statement: Statement
    """For a command of an inner shell, that which starts the shell."""
    outputs: list[str]
    input_tags: str
    """Those of its here-documents."""
    deciding_tags: str
    """Those that decide whether it runs."""
    outer: tuple[str, ...] = ()
    """The words that start its shell, as in `srun bash -c "..."`."""


def read_commands(text: str, variables: Variables) -> Iterator[Command]:
    return Shell(variables).read(text)


class Shell:
    """One shell's variables. One that is set in a block, or after `&&` or `||`, is unknown from there on."""

    follows_calls = False
    """Whether a function's commands come again at each call, with the values that they have there."""

    def __init__(self, variables: Variables) -> None:
        self.variables = dict(variables)
        self._exported = set(variables)
        self._exports_all = False
        self._blocks: list[str] = []
        """For each open block, the tags that decide whether it runs."""
        self._files = 0
        self._functions: dict[str, list[Statement]] = {}

    def maybe(self, old: str, new: str, deciding: str) -> str:
        """A variable's value after an assignment that may not be run."""
        return UNKNOWN

    def open(self, path: str, in_step: bool) -> str | None:
        """Another script's text, if it is to be read too."""
        return None

    def inner(self, variables: Variables, in_step: bool) -> "Shell":
        return Shell(variables)

    def read(self, text: str) -> Iterator[Command]:
        found = statements(text)
        for name, body in _functions(found) if self.follows_calls else ():
            self._functions[name] = body
            printed = (" ".join(each.words) for each in body if {"echo", "printf"} & {*each.words[:2]})
            self.variables[f"{name}()"] = mentioned_tags(" ".join(printed), self.variables)
        return self._read(found)

    def _read(self, found: list[Statement]) -> Iterator[Command]:
        last_test = ""
        for statement, following in zip_longest(found, found[1:]):
            words = statement.words[2:] if statement.words[0] == "function" else list(statement.words)
            is_test = False
            while words and words[0] in _KEYWORDS:
                keyword = words.pop(0)
                self._blocks += [""] * (keyword in _OPENING)
                if keyword in _CLOSING and self._blocks:
                    self._blocks.pop()
                is_test |= keyword in ("if", "elif", "case")
                words = ["read", *words[:1]] if keyword == "for" else words
            is_chained = statement.before in ("&&", "||")
            last_test = (last_test if is_chained else "") + self._deciding(words, is_test)
            if is_test and self._blocks:
                self._blocks[-1] += last_test
            self.variables |= _computed(words, self.variables)
            assigned = self._take_assignments(words)
            command = self._command(statement, words, assigned)
            for name, value in (_changes(command) if words else assigned).items():
                if self._blocks or is_chained:
                    value = self.maybe(self.variables.get(name, ""), value, "".join(self._blocks) + last_test)
                self.variables[name] = value
            if command.words[:1] == ["set"]:
                self._exports_all |= bool(re.search(r" -\w*a|-o allexport", " ".join(command.words)))
                self._exports_all &= not re.search(r" \+\w*a|\+o allexport", " ".join(command.words))
            if command.words:
                yield from self._with_inner(command)
            if command.words and not (following and _defined(statement, following)):
                yield from self._call(command.words[0], command.words[1:])

    def _call(self, name: str, arguments: list[str]) -> Iterator[Command]:
        if name == "shift" and self.follows_calls:
            outer = self._take_positionals()
            given = [outer[key] for key in sorted(filter(str.isdecimal, outer), key=int)]
            self.variables |= _positional(given[as_number("".join(arguments)) or 1 :])
        elif self._files < _DEEPEST_FILE and (body := self._functions.pop(name, None)):  # It may call itself.
            outer = self._take_positionals()
            self.variables |= _positional(arguments)
            self._files += 1
            yield from self._read(body)
            self._files -= 1
            self._functions[name] = body
            self._take_positionals()
            self.variables |= outer

    def _take_positionals(self) -> Variables:
        names = [name for name in self.variables if name.isdecimal() or name in ("@", "*")]
        return {name: self.variables.pop(name) for name in names}

    def _deciding(self, words: list[str], is_test: bool) -> str:
        if SHARE not in self.variables or not words:
            return ""
        if words[0].startswith("(("):
            parts = re.split("([<>]=?|[=!]=)", words[0][2:-2])
            test = [
                each if index % 2 else _calculated(each, self.variables) for index, each in enumerate(parts)
            ]
            return deciding_tags(test, self.variables)
        if is_test or words[0] in ("[", "[[", "test"):
            return deciding_tags(fields(words, self.variables), self.variables)
        return ""

    def _take_assignments(self, words: list[str]) -> Variables:
        """Removes them from `words`."""
        is_declaration = bool(words) and words[0] in _DECLARING
        is_export = self._exports_all or (is_declaration and (words[0] == "export" or "-x" in words))
        assigned: Variables = {}
        while words and ((match := _ASSIGNMENT.fullmatch(words[0])) or is_declaration):
            if match:
                assigned[match[1]] = _assigned(match, self.variables | assigned)
            word = words.pop(0)
            if is_export:
                self._exported.add(match[1] if match else word)
        return assigned

    def _command(self, statement: Statement, words: list[str], assigned: Variables) -> Command:
        expansions = (each[0] for text in statement.documents for each in re.finditer(_EXPANSION, text))
        return Command(
            statement.line,
            fields(words, self.variables),
            self.variables | assigned,
            frozenset({*self._exported, *assigned}),
            statement,
            fields(statement.outputs, self.variables),
            tags("".join(_value(each, self.variables) for each in expansions)),
            "".join(self._blocks),
        )

    def _with_inner(self, command: Command) -> Iterator[Command]:
        words = command.words
        if words[0] == "eval":
            yield from self._run(command, [], " ".join(words[1:]), {})
            return
        yield command
        if words[0] in ("source", ".") and words[1:]:
            if self._files < _DEEPEST_FILE and (text := self.open(_path(command, 1), False)):
                self._files += 1
                yield from self.read(text)
                self._files -= 1
            return
        shell = next((at for at, word in enumerate(words) if os.path.basename(word) in _SHELLS), len(words))
        for index, word in enumerate(words[shell + 1 : -1], shell + 1):
            if re.fullmatch("-[a-z]*c", word):
                yield from self._run(
                    command, words[:index], words[index + 1], _positional(words[index + 3 :])
                )
                return
        if shell == len(words) and words[0] not in ("srun", "exec", "time") and "/" not in words[0]:
            return
        for index, word in enumerate(words if self._files < _DEEPEST_FILE else ()):
            if word[:1] != "-" and (text := self.open(_path(command, index), "srun" in words[:index])):
                yield from self._run(command, words[:index], text, _positional(words[index + 1 :]), files=1)
                return

    def _run(
        self, command: Command, outer: list[str], text: str, arguments: Variables, files: int = 0
    ) -> Iterator[Command]:
        shell = self.inner(command.variables | arguments, "srun" in outer)
        shell._exported, shell._files = set(command.exported), self._files + files
        for inner in shell.read(text):
            yield replace(inner, line=command.line, statement=command.statement, outer=(*outer, *inner.outer))


def substitution_around(text: str, position: int) -> re.Match[str] | None:
    """The innermost `$(command)` that holds that place."""
    starts = [each.start() for each in re.finditer(r"\$\((?!\()", text[:position])]
    found = (re.compile(_EXPANSION, re.DOTALL).match(text, start) for start in reversed(starts))
    return next((each for each in found if each and each.end() > position), None)


def _path(command: Command, index: int) -> str:
    return os.path.join(command.variables.get("PWD", ""), os.path.expanduser(command.words[index]))


def _positional(arguments: list[str]) -> Variables:
    numbered = {str(number): word for number, word in enumerate(arguments, 1)}
    return numbered | dict.fromkeys("@*", " ".join(arguments)) if arguments else {}


def _defined(statement: Statement, following: Statement) -> str:
    """The name of the function whose definition begins there, if one does."""
    if statement.words[0] == "function":
        return "".join(statement.words[1:2])
    has_body = following.before == ")" and following.words[0] == "{"
    return statement.words[0] if has_body and len(statement.words) == 1 else ""


def _functions(found: list[Statement]) -> Iterator[tuple[str, list[Statement]]]:
    for index, pair in enumerate(pairwise(found)):
        if name := _defined(*pair):
            first, body, depth = replace(pair[0], words=pair[0].words[2:]), [], 0
            for each in [first] * bool(first.words) + found[index + 1 :]:
                keywords = list(takewhile(_KEYWORDS.__contains__, each.words))
                body.append(each)
                if (depth := depth + keywords.count("{") - keywords.count("}")) <= 0:
                    break
            yield name, body


def _computed(words: list[str], variables: Variables) -> Variables:
    """The variables that the command may set in a way that is not followed."""
    text = " ".join(words)
    if words and (words[0] == "let" or words[0].startswith("((")):
        changes = re.findall(r"(\w+) *(?:([-+*/])?=(?!=)([^,;\"']*)|\+\+|--)", re.sub(r"\)\)$", "", text))
        changes += [(name, "", "") for name in re.findall(r"(?:\+\+|--)(\w+)", text)]
        return {
            name: UNKNOWN + tags(_calculated(f"{name} {sign} ({value})" if sign else value, variables))
            for name, sign, value in changes
        }
    if words and words[0] in _READING:
        return dict.fromkeys(re.findall(r"(?<![\w${])[A-Za-z_]\w*", text), UNKNOWN)
    defaults = (re.match(r"\$\{(\w+):?=(.*)}", each[0]) for each in re.finditer(_EXPANSION, text))
    return {
        each[1]: UNKNOWN + tags(variables.get(each[1]) or "".join(fields([each[2]], variables)))
        for each in defaults
        if each
    }


def _assigned(assignment: re.Match[str], variables: Variables) -> str:
    """An array is kept as one text, so an element that is empty or has blanks is not known."""
    name, is_appended, word = assignment.groups()
    earlier = variables.get(name, "") if is_appended else ""
    if not word.startswith("("):
        return earlier + " ".join(fields([word], variables))
    elements = (each for line in statements(word[1:-1]) for each in fields(line.words, variables))
    return " ".join(
        [earlier, *(each if each.split() == [each] else UNKNOWN + tags(each) for each in elements)]
    ).strip()


def _changes(command: Command) -> Variables:
    match command.words:
        case ["cd", directory]:
            return {"PWD": os.path.join(command.variables.get("PWD", UNKNOWN), os.path.expanduser(directory))}
        case ["unset", *names]:
            return dict.fromkeys(names, "")
        case ["set", "--", *arguments]:
            return _positional(arguments)
        case ["printf", "-v", name, *rest]:
            return {name: UNKNOWN + tags("".join(rest))}
        case ["read", *words]:
            return dict.fromkeys(filter(str.isidentifier, words), UNKNOWN + command.input_tags)
    return {}


def statements(text: str) -> list[Statement]:
    position, line, counted = 0, 1, 0
    found: list[Statement] = []
    current = Statement(line)
    documents: list[tuple[str, Statement]] = []
    while token := _TOKEN.match(text, position):
        position = token.end()
        if token["word"]:
            if not current.words:
                line, counted = line + text.count("\n", counted, token.start()), token.start()
                current = replace(current, line=line)
                found.append(current)
            current.words.append(token["word"])
            current.starts.append(token.start())
        elif token["redirection"] in ("<<", "<<-") and token["target"]:
            documents.append((token["target"], current))
        elif token["redirection"] == "<<<" and token["target"]:
            current.documents.append(token["target"])
        elif token["redirection"] in (">", ">>", ">|") and token["target"]:
            current.outputs.append(token["target"])
        elif separator := token["separator"]:
            if current.words or separator != "\n":
                current = Statement(line, before=separator)
            while documents and separator == "\n":
                written, reader = documents.pop(0)
                last = written.strip("'\"\\")
                end = re.compile(rf"(?m)^\t*{re.escape(last)}$").search(text, position)
                if written == last:  # Otherwise nothing in it is expanded.
                    reader.documents.append(text[position : end.start() if end else len(text)])
                position = end.end() if end else len(text)
    return found


def fields(words: list[str], variables: Variables) -> list[str]:
    """Puts in the values of variables, quoted, and leaves the splitting to shlex."""

    def in_quotes(match: re.Match[str]) -> str:
        return match[1].strip("\n") if match[1] else _value(match[0], variables)

    def fill(match: re.Match[str]) -> str:
        text = match[0]
        if text[0] in "\\'":
            return "" if text == "\\\n" else text
        if text[0] == '"' and not (text.endswith('[@]}"') or text in ('"$@"', '"${@}"')):
            return shlex.quote(re.sub(rf'(?s)\\([$`"\\\n])|{_EXPANSION}', in_quotes, text[1:-1]))
        return re.sub(r"\S+", lambda field: shlex.quote(field[0]), _value(text.strip('"'), variables))

    try:
        return shlex.split(" ".join(re.sub(_SPECIAL, fill, word, flags=re.DOTALL) for word in words))
    except ValueError:
        return [UNKNOWN + mentioned_tags(" ".join(words), variables)]


def _calculated(expression: str, variables: Variables) -> str:
    inner: Variables = {}

    def name(match: re.Match[str]) -> str:
        inner[key := f"_{len(inner)}_"] = _value(match[0], variables)
        return key

    plain = re.sub(r'[\\"\n]', " ", re.sub(_EXPANSION, name, expression))
    return calculate(plain, variables | inner)


def _value(expansion: str, variables: Variables) -> str:
    """Of `$NAME`, `${NAME}`, `${NAME:-default}`, `$((arithmetic))` or `$(expr arithmetic)`."""
    if match := _CALCULATION.fullmatch(expansion):
        return _calculated("".join(match.groups("")), variables)
    if not (match := _PARAMETER.fullmatch(expansion)):
        is_step = expansion.lstrip("$(` ").startswith("srun ")  # Its counts say only where it runs.
        called = re.split(r"[\s)`]", expansion.lstrip("$(` "))[0]
        printed = variables.get(f"{called}()", "")
        return UNKNOWN + ("" if is_step else tags(mentioned_tags(expansion, variables) + printed))
    name, has_default, default = match.groups()
    # Slurm is yet to set its own, and the others may come from whoever submits.
    found = variables.get(name, "" if has_default and not name.startswith("SLURM") else UNKNOWN)
    if has_default and not untagged(found):
        return " ".join(fields([default], variables))
    return found if len(found) < _LONGEST else UNKNOWN + tags(found)
