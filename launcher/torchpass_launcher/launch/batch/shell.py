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
    counted,
    deciding_tags,
    list_tags,
    mentioned_tags,
    tags,
    untagged,
    without_lists,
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
_ELEMENT = re.compile(r"([A-Za-z_]\w*)\[(.*?)]\+?=(.*)", re.DOTALL)
_WHOLE_LIST = re.compile(r"\$\{!?(\w+)(?:\[[@*]](?!:\d+:)|/|[%#][^*]*}$)")
_PARAMETER = re.compile(r"\$\{?(\w+|[@*])(?:\[[@*]])?(?::?(-)(.*?)|:?\?.*)?}?", re.DOTALL)
_CALCULATION = re.compile(r"\$\(\((.*)\)\)|\$\[(.*)]|(?:\$\(|`) *expr (.*)[)`]", re.DOTALL)
_LONGEST = 1 << 14
_DEEPEST_CALL = 12

OPENING = ("if", "for", "while", "until", "case", "{")
CLOSING = ("fi", "done", "esac", "}")
_KEYWORDS = (*OPENING, *CLOSING, "then", "else", "elif", "do", "!")
_DECLARING = ("export", "local", "declare", "readonly", "typeset")
READING = ("read", "mapfile", "readarray")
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
    redirections: list[tuple[str, str]] = field(default_factory=list)
    """Of its standard input and output, each with its target."""
    documents: list[tuple[str, bool]] = field(default_factory=list)
    """Its here-documents, each with whether the shell expands it."""


@dataclass(frozen=True)
class Command:
    line: int
    words: list[str]
    variables: Variables
    exported: frozenset[str]
    statement: Statement
    """For a command of an inner shell, that which starts the shell."""
    deciding_tags: str
    """The tags that decide whether it runs."""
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
        self._calls: tuple[str, ...] = ()
        """The functions and files that are being read."""
        self.functions: dict[str, list[Statement]] = {}

    def maybe(self, old: str, new: str, deciding: str) -> str:
        """A variable's value after an assignment that may not be run."""
        return UNKNOWN

    def open(self, path: str, in_step: bool) -> str | None:
        """Another script's text, if it is to be read too."""
        return None

    def inner(self, variables: Variables, in_step: bool) -> "Shell":
        return Shell(variables)

    def before(self, statement: Statement) -> None:
        """Called before each statement is read."""

    def after(self, command: Command, following: Statement | None) -> None:
        """Called once a statement has been read, with all that it calls. Its command may have no words."""

    def give_up(self, reason: str) -> None:
        """Called where a part of the script is not read."""

    def _may_call(self, name: str, most: int) -> bool:
        """What calls itself is read at most that often."""
        if self._calls.count(name) >= most:
            return False
        if len(self._calls) >= _DEEPEST_CALL:
            self.give_up(f"its functions and files call each other more than {_DEEPEST_CALL} deep")
            return False
        return True

    def read(self, text: str) -> Iterator[Command]:
        found = statements(text)
        self.functions |= _functions(found) if self.follows_calls else ()
        return self._read(found)

    def _read(self, found: list[Statement]) -> Iterator[Command]:
        last_test = ""
        for statement, following in zip_longest(found, found[1:]):
            self.before(statement)
            keywords, words = leading_keywords(statement)
            is_test = False
            for keyword in keywords:
                self._blocks += [""] * (keyword in OPENING)
                if keyword in CLOSING and self._blocks:
                    self._blocks.pop()
                is_test |= keyword in ("if", "elif", "case")
                if keyword == "for" and not "".join(words).startswith("(("):
                    words = ["read", *words[:1]]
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
            self.after(command, following)

    def _call(self, name: str, arguments: list[str]) -> Iterator[Command]:
        if name == "shift" and self.follows_calls:
            outer = self._take_positionals()
            given = [outer[key] for key in sorted(filter(str.isdecimal, outer), key=int)]
            self.variables |= _positional(given[as_number("".join(arguments)) or 1 :])
        elif (body := self.functions.get(name)) and self._may_call(name, most=1):
            outer = self._take_positionals()
            self.variables |= _positional(arguments)
            self._calls += (name,)
            yield from self._read(body)
            self._calls = self._calls[:-1]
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
        while words and (element := _ELEMENT.fullmatch(words[0])):
            name, key, value = element[1], element[2], " ".join(fields([element[3]], self.variables))
            self.variables[name] = UNKNOWN + tags(self.variables.get(name, "") + value)
            self.variables[f"${{{name}[{key}]}}"] = tags(value)
            words.pop(0)
        while words and ((match := _ASSIGNMENT.fullmatch(words[0])) or is_declaration):
            if match:
                assigned[match[1]] = _assigned(match, self.variables | assigned)
                if match[3].startswith("("):
                    self.variables[f"{match[1]}[]"] = ""  # It is an array.
            word = words.pop(0)
            if is_export:
                self._exported.add(match[1] if match else word)
        return assigned

    def _command(self, statement: Statement, words: list[str], assigned: Variables) -> Command:
        return Command(
            statement.line,
            fields(words, self.variables),
            self.variables | assigned,
            frozenset({*self._exported, *assigned}),
            statement,
            "".join(self._blocks),
        )

    def _with_inner(self, command: Command) -> Iterator[Command]:
        words = command.words
        if words[0] == "eval":
            yield from self._run(command, [], " ".join(words[1:]), {})
            return
        yield command
        if words[0] in ("source", ".") and words[1:]:
            if (text := self.open(path := _path(command, 1), False)) and self._may_call(path, most=1):
                self._calls += (path,)
                yield from self.read(text)
                self._calls = self._calls[:-1]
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
        for index, word in enumerate(words):
            path = _path(command, index)
            if word[:1] != "-" and (text := self.open(path, "srun" in words[:index])):
                if self._may_call(path, most=2):  # A script may start itself under srun.
                    yield from self._run(command, words[:index], text, _positional(words[index + 1 :]), path)
                return

    def _run(
        self, command: Command, outer: list[str], text: str, arguments: Variables, *paths: str
    ) -> Iterator[Command]:
        shell = self.inner(command.variables | arguments, "srun" in outer)
        shell._exported, shell._calls = set(command.exported), self._calls + paths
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
    numbered = {str(number): without_lists(word) for number, word in enumerate(arguments, 1)}
    return numbered | dict.fromkeys("@*", " ".join(arguments)) if arguments else {}


def leading_keywords(statement: Statement) -> tuple[list[str], list[str]]:
    """Its keywords, and the words after them."""
    words = statement.words[2:] if statement.words[0] == "function" else statement.words
    keywords = list(takewhile(_KEYWORDS.__contains__, words))
    return keywords, words[len(keywords) :]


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
    if words and words[0] in READING:
        return dict.fromkeys(re.findall(r"(?<![\w${-])[A-Za-z_]\w*", text), UNKNOWN)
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
    return {}


def statements(text: str) -> list[Statement]:
    position, line, passed = 0, 1, 0
    found: list[Statement] = []
    current = Statement(line)
    documents: list[tuple[str, Statement]] = []
    while token := _TOKEN.match(text, position):
        position = token.end()
        if token["word"]:
            if not current.words:
                line, passed = line + text.count("\n", passed, token.start()), token.start()
                current = replace(current, line=line)
                found.append(current)
            current.words.append(token["word"])
            current.starts.append(token.start())
        elif token["redirection"] in ("<<", "<<-") and token["target"]:
            documents.append((token["target"], current))
        elif token["redirection"] == "<" and (process := re.compile(_BRACKETS).match(text, position)):
            current.redirections.append(("<<<", f"${process[0]}"))
        elif token["target"] and not re.match("[2-9]>", token[0]):
            owner = found[-1] if found and not current.words and current.before == ")" else current
            owner.redirections.append((token["redirection"], token["target"]))
        elif separator := token["separator"]:
            if current.words or (separator != "\n" and current.before + separator != "|("):
                current = Statement(line, before=separator)
            while documents and separator == "\n":
                written, reader = documents.pop(0)
                last = written.strip("'\"\\")
                end = re.compile(rf"(?m)^\t*{re.escape(last)}$").search(text, position)
                reader.documents.append((text[position : end.start() if end else len(text)], written == last))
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


def expanded(document: str, variables: Variables) -> str:
    """A here-document, as its command gets it."""
    return re.sub(
        rf"(?s)\\([$`\\\n])|{_EXPANSION}",
        lambda match: match[1].strip("\n") if match[1] else _value(match[0], variables),
        document,
    )


def substitutions(text: str, is_document: bool = False) -> Iterator[str]:
    """Each `$(command)` that the shell runs to expand `text`, but for those inside another."""
    for match in re.finditer(rf"\\.|{_EXPANSION}" if is_document else _SPECIAL, text, re.DOTALL):
        if match[0].startswith(('"', "$((", "${", "$[")):
            yield from substitutions(match[0][1:].removeprefix("("), is_document=True)
        elif match[0].startswith(("$(", "`")):
            yield match[0]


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
        return UNKNOWN + _carried(expansion, variables)
    name, has_default, default = match.groups()
    # Slurm is yet to set its own, and the others may come from whoever submits.
    found = variables.get(name, "" if has_default and not name.startswith("SLURM") else UNKNOWN)
    if f"{name}[]" in variables and "[" not in expansion:  # Its first element.
        found = without_lists(found)
    if has_default and not untagged(found):
        return " ".join(fields([default], variables))
    return found if len(found) < _LONGEST else UNKNOWN + tags(found)


def _carried(expansion: str, variables: Variables) -> str:
    """The tags of an expansion whose text is not known. `variables` may have some under that expansion."""
    if expansion.startswith("${") and expansion in variables and "$" not in expansion[1:]:
        return variables[expansion]
    if length := re.match(r"\$#|\$\{#(\w+)(?:\[[@*]])?}", expansion):
        return counted(list_tags(variables.get(length[1] or "@", "")))
    whole = _WHOLE_LIST.match(expansion)
    is_step = expansion.lstrip("$(` ").startswith("srun ")  # Its counts say only where it runs.
    return variables.get(expansion, "") + tags(
        (list_tags(variables.get(whole[1], "")) if whole else "")
        + ("" if is_step else mentioned_tags(expansion, variables))
    )
