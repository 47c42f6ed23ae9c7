"""Slurm's host lists, such as `gpu[01-03,07],login1`, read without scontrol: containers lack it."""

import itertools
import math
import re
from collections.abc import Iterable

_NAME = r"(?:[^\[\],\s]|\[[^\[\]]*\])+"
_RANGE = re.compile(r"([0-9]+)(?:-([0-9]+))?")
_MOST_HOSTS = 1_000_000


def expand(text: str) -> list[str]:
    """The hosts in the order of `scontrol show hostnames`. Raises ValueError on a malformed list."""
    if re.sub(_NAME, "", text).replace(",", "").strip():
        raise ValueError(f"unbalanced brackets in {text!r}")
    return [host for name in re.findall(_NAME, text) for host in _expand_name(name)]


def _expand_name(name: str) -> list[str]:
    prefix, *rest = re.split(r"[\[\]]", name)
    groups = [
        [number + literal for number in _numbers(ranges)]
        for ranges, literal in zip(rest[::2], rest[1::2], strict=True)
    ]
    if not groups:
        return [name]
    if math.prod(map(len, groups)) > _MOST_HOSTS:
        raise ValueError(f"{name!r} names too many hosts")
    # In Slurm the last bracket varies fastest, then the first, the second, and so on.
    *leading, last = groups
    return [
        prefix + "".join(reversed(choice)) + tail
        for choice in itertools.product(*reversed(leading))
        for tail in last
    ]


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        match = _RANGE.fullmatch(part)
        values = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not match or not values or values[_MOST_HOSTS:]:
            raise ValueError(f"bad range {part!r}")
        numbers += (str(value).zfill(len(match[1])) for value in values)
    return numbers


def compress(hosts: Iterable[str]) -> str:
    """The reverse of `expand`."""
    names = []
    split = (re.split(r"([0-9]*)$", host, maxsplit=1)[:2] for host in hosts)
    for (prefix, has_number), group in itertools.groupby(split, lambda each: (each[0], bool(each[1]))):
        numbers = [number for _, number in group]
        if not has_number or len(numbers) == 1:
            names += [prefix + number for number in numbers]
            continue
        runs = [[numbers[0]]]
        for number in numbers[1:]:
            if number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
                runs[-1][1:] = [number]
            else:
                runs.append([number])
        names.append(f"{prefix}[{','.join(map('-'.join, runs))}]")
    return ",".join(names)


def expand_counts(text: str) -> list[int]:
    """Slurm's counts for each node: `4(x2),1` is [4, 4, 1]. Raises ValueError if malformed."""
    counts: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"([0-9]+)(?:\(x([1-9][0-9]{0,5})\))?", part)
        if not match:
            raise ValueError(f"bad count {part!r}")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts
