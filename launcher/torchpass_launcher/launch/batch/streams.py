"""Follows tags through pipes, `$(command)`, files and loops.

What a file holds is kept among the shell's variables, under `file_key`.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from torchpass_launcher.launch.batch.launches import SILENT, SLURMS_OWN, find_launches
from torchpass_launcher.launch.batch.loops import Loop
from torchpass_launcher.launch.batch.programs import imported_text, module_files, read_text, slurm_names_in
from torchpass_launcher.launch.batch.shell import (
    CLOSING,
    OPENING,
    READING,
    Command,
    Shell,
    Statement,
    expanded,
    fields,
    leading_keywords,
    substitutions,
)
from torchpass_launcher.launch.batch.values import (
    UNKNOWN,
    Variables,
    counted,
    mentioned_tags,
    repeated,
    tags,
    untagged,
    without_lists,
)
from torchpass_launcher.scheduler import options

EVALUATED = "the tags of what was run as code, and is not known"
CONFIGURATION = re.compile(r"[^\s=\"']+\.(?:json|ya?ml|toml|ini|cfg|conf|gin|py)$")

_FILE = "file "
_OPENED = "the tags of what exec has opened for reading"
_LOG = re.compile(r"(?i)(?<![a-z])logs?(?:file)?(?![a-z])|\.(?:out|err)$")
_INTERPRETER = re.compile(r"python[\d.]*|perl|ruby|node|uv|envsubst|j2|jinja2|.*\.(?:py|pl|rb)")
_WRITES = re.compile(r"""["'][wax]b?["']|write|dump|save""")
_COUNTING = re.compile(
    r"wc\b|nl\b|grep .*(?:-\w*c\b|--count)|sed .*\$=|awk .*(?:END.*print *\(?\w|print +NF)|.*\blen\("
)
_PICKING = re.compile(
    r"head\b|tail\b|shuf .*-n|grep (?!-v|\.(?: |$))|sed .*(?:-n|\dp\b|\b\d*q\b|[!$\d]d\b)"
    r"|awk .*(?:NR *[=<]|exit)|cut .*-d *\$?\\n|.*(?:\[0]|\[:|input\(\)|readline\()"
)
_CUTTING = re.compile(r"(?!.*slots)(?:cut|awk|(?:sed|perl) .*\.\*)")
_JOINING = ("echo", "printf", "tr", "paste", "xargs")


def file_key(word: str, variables: Variables) -> str:
    """Empty for a log, a device and a name that is not known."""
    path = os.path.normpath(os.path.join(variables.get("PWD", ""), untagged(word)))
    name = os.path.basename(untagged(word).rstrip("/"))
    is_followed = name.strip(UNKNOWN + ".") and (CONFIGURATION.search(name) or not _LOG.search(name))
    return _FILE + path if is_followed and not re.match("/dev/(?!shm/)", path) else ""


def written_files(variables: Variables) -> Variables:
    return {key: text for key, text in variables.items() if key.startswith(_FILE)}


@dataclass
class _Block:
    start: int
    """How much had been printed before it."""
    loop: Loop | None


class StreamingShell(Shell):
    follows_calls = True

    def __init__(self, variables: Variables) -> None:
        super().__init__(variables)
        self._printed: list[str] = []
        self._open: list[_Block] = []
        self._reading: list[tuple[int, str]] = []
        """For each statement that is being read: how much had been printed, and what is piped into it."""
        self._piped, self._is_one_line = "", False
        self._child: StreamingShell | None = None

    def child(self, variables: Variables, in_step: bool) -> "StreamingShell":
        raise NotImplementedError

    def looked_up(self, path: str, text: str, statement: Statement) -> str:
        """The tags of the counts that a program which is no shell script looks up by itself."""
        raise NotImplementedError

    def inner(self, variables: Variables, in_step: bool) -> "StreamingShell":
        self._child = self.child(self.variables | variables, in_step)
        self._child._printed = self._printed
        return self._child

    def generated(self, path: str) -> str | None:
        """The script that this one has written to `path`, if its text is known."""
        text = "" if CONFIGURATION.search(path) else self._held(path)
        if path.endswith("sh"):
            self._evaluate(text)
        return text if untagged(text).strip(UNKNOWN + "\n") else None

    def before(self, statement: Statement) -> None:
        texts = [*statement.words, *(target for _, target in statement.redirections)]
        found = [each for text in texts for each in substitutions(text)]
        found += [
            each
            for text, is_expanded in statement.documents
            if is_expanded
            for each in substitutions(text, True)
        ]
        for each in found:
            self.variables[each] = self._substitute(each)
        piped = self._piped if statement.before == "|" else ""
        self._is_one_line &= bool(piped)
        self._reading.append((len(self._printed), piped))
        keywords, words = leading_keywords(statement)
        for keyword in (each for each in keywords if each in OPENING):
            loop = self._loop(keyword, words, piped) if keyword in ("for", "while", "until") else None
            self._open.append(_Block(len(self._printed), loop))

    def _substitute(self, substitution: str) -> str:
        code = re.sub(r"^\s*<", "cat <", substitution[1:-1].removeprefix("("))
        if code.startswith("mktemp"):  # It needs a name of its own to be followed.
            return f"temporary{len(self.variables)}"
        shell = self.child(self.variables, False)
        shell.functions, shell._calls = dict(self.functions), self._calls
        for _ in shell.read(code):
            pass
        self.variables |= written_files(shell.variables)
        return tags("".join(shell._printed))

    def _loop(self, keyword: str, words: list[str], piped: str) -> Loop:
        header = " ".join(words)
        if header.startswith("(("):
            bounds = re.sub(r"\$\{\w+} *- *\d+|\$\w+", "", header)
            found = mentioned_tags(header, self.variables) + tags(expanded(bounds, self.variables))
            return Loop(counted(found), re.findall(r"(\w+) *=(?!=)", header), is_index=True)
        if keyword == "for":
            items = "".join(fields(words[2:] or ['"$@"'], self.variables))
            is_index = re.search(r"\bseq\b|\.\.\$|\$\{!", header)
            return Loop(tags(items), words[:1], bool(is_index))
        names = [each for each in words[1:] if each.isidentifier()] if "read" in words else []
        return Loop(tags(piped + "".join(fields(words, self.variables))), names)

    def after(self, command: Command, following: Statement | None) -> None:
        statement, (start, piped) = command.statement, self._reading.pop()
        keywords, written = leading_keywords(statement)
        given = piped + self._input(statement)
        if written == ["exec"]:
            self.variables[_OPENED] = self.variables.get(_OPENED, "") + tags(given)
        elif "-u" in written or any(sign == "<&" for sign, _ in statement.redirections):
            given += self.variables.get(_OPENED, "")
        if given and "read" in written and keywords[-1:] == ["while"] and (reader := self._open[-1].loop):
            reader.tags += tags(given)
        if self._child and command.words[:1] == ["eval"]:
            self.variables |= self._child.variables
            self._exported |= self._child._exported
        elif self._child:
            self.variables |= written_files(self._child.variables)
        for loop in (block.loop for block in self._open if block.loop):
            is_header = "for" in keywords and loop is self._open[-1].loop
            loop.note([] if is_header else written, command.words)
        if "for" in keywords and (header := self._open[-1].loop):
            item = UNKNOWN + ("" if header.is_index else without_lists(header.tags))
            self.variables |= dict.fromkeys(header.counters, item)
        elif command.words and not (self._child or command.words[0] in self.functions):
            self._printed += filter(None, [self._output(command, given)])
        if written[:1] in (["eval"], ["export"]):
            self._evaluate("\n".join(fields(written[1:], self.variables)))
        self._child = None
        for _ in (each for each in keywords if each in CLOSING and self._open):
            start = self._close(given)
        self._redirect(statement, start, is_piped=bool(following and following.before == "|"))

    def _close(self, given: str) -> int:
        block = self._open.pop()
        if loop := block.loop:
            loop.tags += tags(given)
            self.variables |= loop.results(self.variables)
            if self._printed[block.start :] and not loop.has_break:
                self._printed.append(repeated(loop.tags))
        return block.start

    def _held(self, word: str) -> str:
        return self.variables.get(file_key(word, self.variables), "")

    def _input(self, statement: Statement) -> str:
        given = [
            expanded(text, self.variables) if is_expanded else text
            for text, is_expanded in statement.documents
        ]
        for sign, target in statement.redirections:
            word = " ".join(fields([target], self.variables))
            given.append(word if sign == "<<<" else self._held(word) if sign == "<" else "")
            self._is_one_line |= sign == "<<<"
        return "".join(given)

    def _redirect(self, statement: Statement, start: int, is_piped: bool) -> None:
        targets = [(sign, target) for sign, target in statement.redirections if ">" in sign]
        if targets or is_piped:
            text = "".join(self._printed[start:])
            del self._printed[start:]
            for sign, target in targets:
                if sign != ">&":
                    self._write(" ".join(fields([target], self.variables)), text, sign.endswith(">>"))
            self._piped = "" if targets else text

    def _write(self, word: str, text: str, is_appended: bool) -> None:
        if key := file_key(word, self.variables):
            old = self.variables.get(key, "")
            # In a block the file may keep what it has.
            kept = old if is_appended else f"#{tags(old)}\n" if self._open and tags(old) else ""
            self.variables[key] = kept + text if len(kept + text) < 1 << 16 else UNKNOWN + tags(kept + text)
            for block in self._open if is_appended else ():
                if block.loop:
                    block.loop.files.append(key)

    def _evaluate(self, code: str) -> None:
        unknown = (line for line in code.split("\n") if not untagged(line).strip(UNKNOWN))
        self.variables[EVALUATED] = tags(self.variables.get(EVALUATED, "") + without_lists("".join(unknown)))

    def _output(self, command: Command, given: str) -> str:
        """What the command prints. It may also set variables and write files."""
        words, in_step = command.words, command.words[0] == "srun"
        if in_step:  # Its counts say only where it runs.
            words = options.parse(words[1:], options.SRUN)[1]
        if not words or words[0] in ("mpirun", "mpiexec") or any(find_launches([command])):
            return ""
        program, operands = os.path.basename(words[0]), [each for each in words[1:] if each[:1] != "-"]
        is_one_line = self._is_one_line
        self._is_one_line |= program in _JOINING
        if program in READING:
            is_array = program != "read" or re.search(r" -\w*[ad]", " ".join(words))
            value = UNKNOWN + tags(given if is_array else without_lists(given))
            for name in filter(str.isidentifier, operands):
                self.variables[name] = value
                if program != "read" or re.search(r" -\w*a", " ".join(words)):
                    self.variables[f"{name}[]"] = ""
            return ""
        if program in ("echo", "printf"):
            return (" ".join(operands) if program == "echo" else UNKNOWN + tags("".join(words))) + "\n"
        if program == "tee":
            for each in operands:
                self._write(each, given, is_appended="-a" in words)
            return given
        held = "".join(self._held(each.rpartition("=")[2]) for each in words[1:])
        if program in ("source", "."):
            self._evaluate(self._held(words[1]) if words[1:] else given)
        if program in ("cp", "mv", "sbcast") and operands[1:]:
            self._write(operands[-1], "".join(map(self._held, operands[:-1])), is_appended=False)
            return ""
        if program in SILENT or program.startswith("(("):
            return ""
        if program == "cat":
            return given + held
        found, targets = tags("".join(words) + given + held), list(_targets(words))
        is_program = not in_step and any(_INTERPRETER.fullmatch(os.path.basename(each)) for each in words[:4])
        if not (is_program or in_step or program in SLURMS_OWN) and "/" in words[0]:
            path = os.path.join(self.variables.get("PWD", ""), words[0])
            if os.path.isfile(path) and read_text(path) is None:  # It is compiled.
                found += self.looked_up(path, slurm_names_in(path), command.statement)
        if is_program and (source := self._source(command, given)):
            text, looked_up = source
            found += looked_up
            if _WRITES.search(text):
                targets += configurations_in(text)
            elif looked_up:  # It only reads the files that it is given.
                targets = []
        line = " ".join([program, *words[1:]])
        if _COUNTING.match(line):
            found = counted(found)
        elif _PICKING.match(line) or (is_one_line and _CUTTING.match(line)):
            found = without_lists(found)
        edits = found if is_program or program in ("sed", "yq", "jq") else without_lists(found)
        for each in targets if edits else ():
            if key := file_key(each, self.variables):
                self.variables[key] = self.variables.get(key, "") + f"#{edits}\n"
        return UNKNOWN + found + "\n"

    def _source(self, command: Command, given: str) -> tuple[str, str] | None:
        """The program that an interpreter runs or the template that it fills in, and what that looks up."""
        words, statement = command.words, command.statement
        names = [each for each in words if re.fullmatch(r"\S+\.(?:py|pl|rb|js|j2|jinja)", each)]
        names += fields([target for sign, target in statement.redirections if sign == "<"], self.variables)
        inline = next((code for flag, code in pairwise(words) if flag in ("-c", "-e")), given)
        directory = self.variables.get("PWD", "")
        modules = [name for flag, name in pairwise(words) if flag == "-m"]
        files = [os.path.join(directory, each) for each in names]
        files = [each for name in modules for each in module_files(name, directory)[-1:]] or files
        path, text = (files[0], read_text(files[0])) if files else (words[0], inline)
        if not text:
            return None
        home = os.path.dirname(path) if files else directory
        imported = imported_text(text, home, directory if modules else home)
        return text, self.looked_up(path, f"{text}\n{imported}", statement)


def configurations_in(source: str) -> list[str]:
    """The files that a program names."""
    return list(filter(CONFIGURATION.fullmatch, re.findall(r"""["']([\w./-]+)["']""", source)))


def _targets(words: list[str]) -> Iterator[str]:
    """The files that a program may write."""
    for before, word in pairwise(words):
        flag, _, name = word.rpartition("=")
        is_output = re.fullmatch(r"-o|--out(?:put)?(?:[-_]\w+)?", flag or before)
        if is_output or (CONFIGURATION.search(name) and not name.endswith(".py")):
            yield name
