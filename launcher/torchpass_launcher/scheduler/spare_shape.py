"""sbatch's options for one node that is like those which a job has."""

import math
import re

from torchpass_launcher.protocol.scheduler import SchedulerError
from torchpass_launcher.scheduler.jobs import read_hostlist

_COPIED = {"Account": "--account", "QOS": "--qos"}
_SHARE = re.compile(r"^ +Nodes=\S+ CPU_IDs=([\d,-]+) Mem=(\d+) GRES=(\S*)", re.MULTILINE)
_RESOURCE = re.compile(r"(?:^|,)(\w+(?::[\w.-]+)?:\d+)\(")
# `stable*1` and `[a*2&b*4]` ask for a feature on some of the nodes only.
_COUNTED_FEATURE = re.compile(r"\[[^]]*\*[^]]*]|(?:\([^)]*\)|[^&|,()]+)\*\d+")
_DEADLINE_SLACK = 120
"""Slurm rounds a limit down to whole minutes to meet a deadline. The spare must not end before its job."""


def shape_options(description: str) -> list[str]:
    """From `scontrol --details show job`. Where the nodes' shares differ, the largest."""
    shares = [
        (_count_cpus(cpus), int(memory), _RESOURCE.findall(resources))
        for cpus, memory, resources in _SHARE.findall(description)
    ]
    if not shares:
        raise SchedulerError("scontrol does not show what the job has on each node")
    options = ["--nodes=1", "--ntasks=1", f"--cpus-per-task={max(share[0] for share in shares)}"]
    # Nodes differ a little in their memory, so "all of it" must not become a number.
    memory = 0 if _field(description, "MinMemoryNode") == "0" else max(share[1] for share in shares)
    options.append(f"--mem={memory}")
    if resources := max((share[2] for share in shares), key=_count_resources):
        options.append(f"--gres={','.join(resources)}")
    features = _COUNTED_FEATURE.sub("", _field(description, "Features"))
    if constraint := "&".join(filter(None, features.split("&"))).strip("|,"):
        options.append(f"--constraint={constraint}")
    if _field(description, "OverSubscribe") == "NO":
        options.append("--exclusive")
    return options + [
        f"{flag}={text}" for name, flag in _COPIED.items() if (text := _field(description, name))
    ]


def excluded_nodes(description: str) -> list[str]:
    return read_hostlist(_field(description, "ExcNodeList") or "(null)")


def time_options(seconds_left: float | None) -> list[str]:
    """However long it waits, Slurm cuts its limit to the job's end. A shorter spare is better than none."""
    if seconds_left is None:
        return []
    minutes = math.ceil(seconds_left / 60) + 1
    deadline = math.ceil(seconds_left) + _DEADLINE_SLACK
    return [f"--time={minutes}", f"--time-min={max(1, minutes // 2)}", f"--deadline=now+{deadline}"]


def _field(description: str, name: str) -> str:
    """The first line, which has the job's name, is free text."""
    found = re.search(rf"(?<!\S){name}=(\S*)", description.partition("\n")[2])
    return found[1] if found and found[1] != "(null)" else ""


def _count_cpus(ranges: str) -> int:
    ends = (part.split("-") for part in ranges.split(","))
    return sum(int(pair[-1]) - int(pair[0]) + 1 for pair in ends)


def _count_resources(resources: list[str]) -> int:
    return sum(int(each.rpartition(":")[2]) for each in resources)
