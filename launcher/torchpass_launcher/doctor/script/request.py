"""What a batch script asks sbatch for, and what makes sbatch refuse it or read less than was meant."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from torchpass_launcher.doctor.findings import Finding, error, warning
from torchpass_launcher.errors import UsageError
from torchpass_launcher.launch.batch.values import UNKNOWN, Variables
from torchpass_launcher.scheduler import hostlist, options
from torchpass_launcher.scheduler.options import DIRECTIVE, read_directives

_VARIABLES = {
    f"SBATCH_{name.upper().replace('-', '_')}": name
    for name in ("gpus", "gpus-per-node", "gpus-per-task", "gres", "open-mode", "partition", "requeue")
} | {"SBATCH_NO_REQUEUE": "no-requeue"}
_LARGEST = 4 << 20  # Slurm's default max_script_size
_COUNTS = ("nodes", "ntasks", "ntasks-per-node", "gpus", "gpus-per-node", "gpus-per-task", "torchpass-spares")


class Request:
    """sbatch's command line wins over the environment, and that over the script."""

    def __init__(self, script: str, env: Mapping[str, str], sbatch_args: Sequence[str]) -> None:
        self.options: dict[str, str] = {}
        self.lines: dict[str, int | None] = {}
        for line, words in read_directives(script).items():
            self._take(options.parse(words, options.SBATCH)[0], line)
        self._take({name: env[variable] for variable, name in _VARIABLES.items() if variable in env}, None)
        self._take(options.parse(sbatch_args, options.SBATCH)[0], None)
        self.uses_plugin = bool({"torchpass", "torchpass-spares"} & self.options.keys())
        self.has_no_kill = self.uses_plugin or options.asks_for_no_kill(script, env, " ".join(sbatch_args))

    def count(self, name: str) -> int | None:
        return number(self.options.get(name, ""))

    def appends(self, config: Mapping[str, str]) -> bool:
        """Whether the output of a requeued job goes after that of its earlier runs."""
        default = "append" if self.uses_plugin or config.get("JobFileAppend") == "1" else "truncate"
        return self.options.get("open-mode", default).lower().startswith("a")

    @property
    def nodes(self) -> int | None:
        """The least of a range, and without those that the site's plugin adds. None if Slurm chooses."""
        tasks, per_node = self.count("ntasks"), self.count("ntasks-per-node")
        if "nodes" in self.options:
            return number(self.options["nodes"].partition("-")[0]) or None
        if tasks and per_node:
            return math.ceil(tasks / per_node)
        with suppress(KeyError, ValueError):
            return len(hostlist.expand(self.options["nodelist"])) or None
        return None

    @property
    def gpus_per_node(self) -> int | None:
        """On the node that has the fewest."""
        if counts := re.findall(r"(?:^|,)(?:gres[:/])?gpu(?=[:,]|$)([^,]*)", self.options.get("gres", "")):
            return sum(_gpus(each) or 1 for each in counts)
        if "gpus-per-node" in self.options:
            return _gpus(self.options["gpus-per-node"])
        if not self.nodes:
            return None
        if total := _gpus(self.options.get("gpus", "")):
            return total // self.nodes
        tasks = self.count("ntasks-per-node") or (self.count("ntasks") or self.nodes) // self.nodes
        return (_gpus(self.options.get("gpus-per-task", "")) or 0) * tasks or None

    @property
    def total_gpus(self) -> int | None:
        return _gpus(self.options.get("gpus", ""))

    def variables(self, added: int) -> Variables:
        """What Slurm tells a step on all nodes, once the plugin has added that many."""
        nodes = self.nodes and self.nodes + added
        tasks, per_node = self.count("ntasks"), self.count("ntasks-per-node")
        counts = {
            "SLURM_NNODES": nodes,
            "SLURM_JOB_NUM_NODES": nodes,
            "SLURM_NTASKS": nodes and self.nodes and (tasks * nodes // self.nodes if tasks else None),
            "SLURM_GPUS": nodes and self.nodes and (self.count("gpus") or 0) * nodes // self.nodes,
            "SLURM_NTASKS_PER_NODE": per_node,
            "SLURM_GPUS_ON_NODE": self.gpus_per_node,
            "SLURM_GPUS_PER_NODE": self.count("gpus-per-node"),
        }
        if nodes and per_node and not tasks:
            counts["SLURM_NTASKS"] = nodes * per_node
        counts["SLURM_NPROCS"] = counts["SLURM_NTASKS"]
        asked = str(self.nodes or UNKNOWN) if self.uses_plugin else ""
        return {name: str(each) for name, each in counts.items() if each} | {"SLURM_TORCHPASS_NODES": asked}

    def _take(self, given: Mapping[str, str], line: int | None) -> None:
        for name, text in given.items():
            if name in ("requeue", "no-requeue"):
                name, text = "requeue", "yes" if name == "requeue" else "no"
            self.options[name], self.lines[name] = text, line


def number(text: str) -> int | None:
    return int(text) if re.fullmatch("[0-9]{1,6}", text) else None


def _gpus(text: str) -> int | None:
    """Of `8`, `h100:8` or `h100:4,a100:4`."""
    return sum(number(each.rpartition(":")[2]) or 0 for each in text.split(",")) or None


def read_script(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST + 1)
    except OSError as failure:
        raise UsageError(
            f"cannot read {path} ({failure.strerror}). Name the file that you give sbatch."
        ) from None
    if b"\0" in data or len(data) > _LARGEST:
        raise UsageError(
            f"{path} is not a batch script in UTF-8 or ASCII. Name the file that you give sbatch."
        )
    return data.decode(errors="surrogateescape")  # So that a diff has the file's own bytes.


def tidied(script: str) -> str:
    """As it will be once the findings of `check_form` on its encoding are fixed."""
    return script.removeprefix("\ufeff").replace("\r\n", "\n")


def check_form(script: str) -> Iterator[Finding]:
    if "\r\n" in script:
        yield error("script", "sbatch refuses a script with DOS line breaks", "Run dos2unix on it.")
    if script.startswith("\ufeff"):
        yield error("script", "sbatch refuses a byte order mark", "Save it as UTF-8 without a BOM.", 1)
    script = tidied(script)
    if not script.startswith("#!"):
        yield error("script", "sbatch refuses a script that does not start with #!", "Add #!/bin/bash.", 1)
    directives = read_directives(script)
    for line, words in directives.items():
        yield from _check_directive(line, words)
    yield from _check_unread(script, set(directives))


def _check_directive(line: int, words: list[str]) -> Iterator[Finding]:
    if words[-1:] == ["\\"]:
        words = words[:-1]
        text = f"a backslash does not continue an {DIRECTIVE} line"
        yield warning("script", text, f"Remove it, and start the next line with {DIRECTIVE}.", line)
    given, rest = options.parse(words, options.SBATCH)
    if rest[:1] in (["hetjob"], ["packjob"]):
        fix = "Ask for all nodes, spares included, in one component."
        yield error("script", "torchpass-run refuses a heterogeneous job", fix, line)
    elif any("$" in word for word in words):
        level = error if any("$" in given.get(name, "") for name in _COUNTS) else warning
        fix = "Write the value out, or give the option on sbatch's command line."
        yield level("script", f"sbatch does not expand variables in an {DIRECTIVE} line", fix, line)
    elif rest:
        fix = "Write --option=value with no spaces, and put # before a comment."
        yield error("script", f"sbatch refuses {rest[0]!r}, which is no option", fix, line)


def _check_unread(script: str, read: set[int]) -> Iterator[Finding]:
    lines = script.split("\n")
    for number, line in enumerate(lines, 1):
        # A here-document may hold another job's script.
        if re.search(r"^[^#]*<<", line):
            return
        if number not in read and line.lstrip().startswith(DIRECTIVE):
            if line.startswith(DIRECTIVE):
                why, fix = "it comes after the first command", "Move it above that command."
            else:
                why, fix = "it is indented", "Put it at the start of a line, above the first command."
            yield warning("script", f"sbatch ignores `{line.strip()}`, since {why}", fix, number)
