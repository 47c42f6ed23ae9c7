"""The places where a shell script reads a count that includes the spares, each with its correction."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from torchpass_launcher.launch.batch.shell import statements, substitution_around
from torchpass_launcher.launch.batch.values import as_number

NODE_COUNTS = ("SLURM_NNODES", "SLURM_JOB_NUM_NODES")
TASK_COUNTS = ("SLURM_NTASKS", "SLURM_NPROCS")
_STEP_COUNTS = {"SLURM_STEP_NUM_NODES": "SLURM_NNODES", "SLURM_STEP_NUM_TASKS": "SLURM_NTASKS"}
_GPUS = "SLURM_GPUS"

_LISTING = r"show hostname|nodeset -[ec]|srun\b[^|;]*\bhostname\b|squeue\b[^|;]*%D|sinfo\b[^|;]*NODELIST"
_ARGUMENT = r"\\?\$(?:\w+|\{(?:[^{}\n]|\{\w+})*}|\([^()\n]*\))"
_LISTER = r"\b(?:scontrol +show +hostnames?|nodeset +-e|hostlist +-e)\b"
_HOSTS = rf'{_LISTER}(?:[ =]+(?:{_ARGUMENT}|\\?"{_ARGUMENT}\\?"))?'
_ALL_OF_THEM = r"""(?: *\| *head +-n? *("?)\$\{?SLURM_(?:NNODES|JOB_NUM_NODES)}?\1)?"""
_ON_EACH_NODE = r"\bsrun(?: +(?!-w|--nodelist|(?:-[Nn]|--nodes=|--ntasks=)1\b)-[^\s|;)`]+)*"
_OWN_NAME = r"hostname(?: +-[\w-]+)*|(?:ba)?sh +-c +'echo [^';&\n]*(?:hostname|HOSTNAME|NODENAME)[^';&\n]*'"
_STEP_HOSTS = rf"{_ON_EACH_NODE} +(?:{_OWN_NAME})"
_LOOKUP = re.compile(r"""(?:environ\[|environ\.get\(|getenv\(|ENV[{[])\\?["']?$""")
_CUT = r" *\| *head +-n *-(\d{1,9})"
_COMMAND_END = r"""(?=["']| *(?:[|>)`;&#\n]|2>|$))"""
PICKING = re.compile(r"\b(?:head|tail|grep|sed|awk|cut)\b|-w\b.*hostname")
_COUNTER = r"\b(?:wc +-[lw]|nodeset +-c|squeue)\b"
_WORD_COUNT = rf"\$\((?:[^()\n]|\([^()\n]*\))*{_COUNTER}[^()\n]*\)|`[^`\n]*{_COUNTER}[^`\n]*`"

Kind = Literal["variable", "length", "hosts", "numbers"]


@dataclass(frozen=True)
class Size:
    """The job that the script runs in."""

    nodes: int
    spares: int
    counts: Mapping[str, int]
    """Slurm's variables that include the spares, with the values that they have in a step."""
    is_hidden: bool = False
    """Whether the site's plugin takes the spares out of them, except in a step."""
    is_new: bool = False
    """Whether the script was written for a job without spares, so that no subtraction allows for them."""

    def excess(self, total: int) -> int:
        """The spares' part of a count."""
        return int(total * Fraction(self.spares, self.nodes))


def counts_with_spares(
    env: Mapping[str, str], nodes: int, spares: int, workers: int | None
) -> dict[str, int]:
    """A total that the nodes cannot share evenly, or that is the number of workers, is without them."""
    totals = {name: as_number(env.get(name, "")) for name in (*TASK_COUNTS, _GPUS)}
    world = workers and workers * (nodes - spares)
    counts = {
        name: total for name, total in totals.items() if total and total % nodes == 0 and total != world
    }
    return counts | dict.fromkeys(NODE_COUNTS, nodes)


@dataclass(frozen=True)
class Place:
    """Where a script reads a count."""

    path: str
    """Empty for the batch script."""
    start: int
    end: int
    written: str
    corrected: str
    kind: Kind = "variable"
    advice: str = ""
    """The way out, where no corrected line can be given."""


def find_places(path: str, text: str, size: Size) -> Iterator[tuple[re.Match[str], int, Kind, Place]]:
    """In the order of the text, each with what has matched, the count there and its kind."""
    found, done = sorted(_matches(text, size), key=lambda each: each[0].start()), 0
    is_measured = not size.is_new and any(kind == "length" for *_, kind in found)
    for match, total, kind in found:
        if match.start() >= done:
            yield match, total, kind, _place(path, match, total, kind, size, is_measured)
            done = match.end()


def _matches(text: str, size: Size) -> Iterator[tuple[re.Match[str], int, Kind]]:
    """Each place, and the count there."""
    counts = dict(size.counts)
    counts |= {name: counts.get(same, size.nodes) for name, same in _STEP_COUNTS.items()}
    for copy, name in re.findall(r"\b(\w+)=\"?\$\{?(\w+)}?\"?(?=[\s;]|$)", text):
        # A copy may have to keep the spares, for srun or to subtract them. Then its uses are corrected.
        is_needed = sizes_srun(copy, text) or re.search(rf"\b{copy}}}? *- *[\w$]+ *\)", text)
        is_set_once = len(re.findall(rf"\b{copy}=", text)) == 1
        if name in counts and is_needed and is_set_once and not size.is_new:
            counts[copy] = counts[name]
    for name, total in counts.items():
        own = assignment(name, text) if name in size.counts else None
        # Here the subtraction is for counting from 0, not for the spares.
        less_one = rf"\$?\{{?{name}}}? *- *1"
        from_zero = re.compile(
            rf"\bseq +0 +\$\(\( *{less_one} *\)\){_COMMAND_END}|(?<=0;) *\w+ *<= *{less_one}(?= *;)"
        )
        for match in () if own or size.is_hidden or size.is_new else from_zero.finditer(text):
            yield match, total, "numbers"
        for match in re.compile(rf"\b{name}\b(?!=[^=])").finditer(text, 0, own.end() if own else len(text)):
            reader = _reader_by_name(match)
            is_lookup = _LOOKUP.search(text[max(match.start() - 16, 0) : match.start()])
            if not (reader[0].startswith(f"$({name}=") if reader else is_lookup):
                yield match, total, "variable"
    lists = _node_lists(text)
    for match in re.finditer(rf"{_WORD_COUNT}|\$\{{#\w+\[[@*]]}}", text):
        if re.search(lists, match[0]) and not PICKING.search(match[0]):
            yield match, size.nodes, "length"
    hosts = _HOSTS + ("" if size.is_hidden or size.is_new else _ALL_OF_THEM)
    for match in re.finditer(rf"(?:{hosts}|{_STEP_HOSTS})(?:{_CUT})?{_COMMAND_END}", text):
        if not (cut := re.search(_CUT, match[0])) or int(cut[1]) < size.spares:
            yield match, size.nodes, "hosts"


def _place(path: str, match: re.Match[str], total: int, kind: Kind, size: Size, is_measured: bool) -> Place:
    text, (start, end), is_variable = match.string, match.span(), kind == "variable"
    if kind in ("hosts", "numbers"):
        shorter = f"{re.sub(_CUT, '', match[0])} | head -n -{size.excess(total)}"
        if "<=" in match[0]:
            shorter = f"{match[0][:-1]}{1 + size.excess(total)}"
        advice = f"Compute that from $((SLURM_NNODES - {size.spares})) instead"
        # Its length may have the spares subtracted already, and not all print a host a line.
        is_safe = not (is_measured or match[0].startswith(("srun", "nodeset")))
        return Place(path, start, end, f"`{match[0].strip()}`", shorter, kind, "" if is_safe else advice)
    if is_variable and (reader := _reader_by_name(match)):
        name, start = match[0], reader.start() + len("$(")
        return Place(path, start, start, name, f"{name}=$(({name} - {size.excess(total)})); ")
    if is_variable and (dollar := re.search(r"\$(\{)?$", text[max(start - 2, 0) : start])):
        start -= len(dollar[0])
        rest = re.compile(r"(?:[^{}]|\{[^{}]*})*}").match(text, end) if dollar[1] else None
        end = rest.end() if rest else end
    escape = "\\" if text[start - 1 : start] == "\\" else ""
    written, start = text[start:end], start - len(escape)
    line = text[text.rfind("\n", 0, start) + 1 : start]
    opened = line[line.rfind("((") :] if "((" in line else ""
    is_arithmetic = opened.count("(") > opened.count(")")
    operand = escape + written if is_arithmetic else written.removeprefix("$")
    if not is_arithmetic and not operand.isidentifier():
        operand = escape + written
    difference = f"{operand} - {size.excess(total)}"
    wrong = re.compile(r" *- *\d+(?= *\))").match(text, end) if opened.rstrip().endswith("(") else None
    if wrong and not size.is_new:  # It allows for another number of spares.
        return Place(path, start, wrong.end(), written, difference)
    return Place(
        path, start, end, written, f"({difference})" if is_arithmetic else f"{escape}$(({difference}))"
    )


def _reader_by_name(count: re.Match[str]) -> re.Match[str] | None:
    """The `$(command)` around it, if that looks the count up in its environment, as Python does."""
    lookup = rf"""(?:["']|printenv +){count[0]}\b"""
    around = re.search(lookup, count.string) and substitution_around(count.string, count.start())
    return around if around and re.search(lookup, around[0]) else None


def assignment(name: str, text: str) -> re.Match[str] | None:
    """The first line that sets the variable for the rest of the script, and not for one command."""
    for line in re.finditer(rf"(?m)^[ \t]*(?:export +)?{name}=.*", text):
        words = statements(line[0])[0].words
        if words[0] == "export" or len(words) == 1:
            return line
    return None


def sizes_srun(name: str, text: str) -> bool:
    return bool(re.search(rf"(?<![\w-])(?:--nodes|--ntasks|-[Nn])[= ]*\"?\$\{{?{re.escape(name)}\b", text))


def _node_lists(text: str) -> str:
    """A pattern for the commands, variables and files that list the job's nodes."""
    pattern = _LISTING
    for line in text.split("\n"):
        holder = re.search(
            r"^\s*(?:export +)?(\w+)=|(?:mapfile|readarray) +(?:-t +)?(\w+)|> *\"?\$?\{?(\w+)", line
        )
        is_part = PICKING.search(line) or re.search(r"\[\d|\bwc\b|\{#|]:", line)
        if holder and not is_part and re.search(pattern, line[holder.end() :] if holder[1] else line):
            pattern += rf"|\b{''.join(holder.groups(''))}\b"
    return pattern
