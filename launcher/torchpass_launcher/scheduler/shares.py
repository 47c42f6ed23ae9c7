"""What a job has on each of its nodes, from `scontrol --details show job`."""

import re
from typing import NamedTuple

_ROW = re.compile(r"^ +Nodes=(\S+) CPU_IDs=([\d,-]+) Mem=(\d+) GRES=(\S*)", re.MULTILINE)


class Share(NamedTuple):
    """Of each node in `hostlist`."""

    hostlist: str
    cpus: int
    megabytes: int
    gres: str


def shares_in(description: str) -> list[Share]:
    rows = _ROW.findall(description)
    return [Share(hostlist, _count_cpus(cpus), int(memory), gres) for hostlist, cpus, memory, gres in rows]


def _count_cpus(ranges: str) -> int:
    ends = (part.split("-") for part in ranges.split(","))
    return sum(int(pair[-1]) - int(pair[0]) + 1 for pair in ends)
