"""What a batch script asks sbatch for."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from torchpass_launcher.doctor.script.shell import UNKNOWN, Variables
from torchpass_launcher.scheduler import hostlist, no_kill, options
from torchpass_launcher.scheduler.directives import read_directives

_VARIABLES = {
    f"SBATCH_{name.upper().replace('-', '_')}": name
    for name in ("gpus", "gpus-per-node", "gpus-per-task", "gres", "open-mode", "partition", "requeue")
} | {"SBATCH_NO_REQUEUE": "no-requeue"}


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
        self.has_no_kill = self.uses_plugin or no_kill.is_asked_for(script, env, " ".join(sbatch_args))

    def count(self, name: str) -> int | None:
        return number(self.options.get(name, ""))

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
        """What Slurm will tell the script, once the plugin has added that many nodes."""
        nodes = self.nodes and self.nodes + added
        tasks, per_node = self.count("ntasks"), self.count("ntasks-per-node")
        counts = {
            "SLURM_NNODES": nodes,
            "SLURM_JOB_NUM_NODES": nodes,
            "SLURM_NTASKS": nodes and self.nodes and (tasks * nodes // self.nodes if tasks else None),
            "SLURM_NTASKS_PER_NODE": per_node,
            "SLURM_GPUS_ON_NODE": self.gpus_per_node,
            "SLURM_GPUS_PER_NODE": self.count("gpus-per-node"),
        }
        if nodes and per_node and not tasks:
            counts["SLURM_NTASKS"] = nodes * per_node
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
