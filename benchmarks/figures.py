"""A figure is a median with its spread. Results are kept as JSON, one file for each row."""

import itertools
import json
import math
import os
import platform
import statistics
import time
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

RESULTS = Path(__file__).resolve().with_name("results")
VERSION = 2
"""Results of version 1 are from a design that took a snapshot at each step."""

Figure = dict[str, Any]


def figure(samples: Iterable[float]) -> Figure:
    """The spread is the range of a few samples, and the quartiles of many."""
    values = [float(f"{each:.5g}") for each in samples]
    low, *_, high = statistics.quantiles(values) if len(values) >= 8 else (min(values), max(values))
    return {"median": statistics.median(values), "low": low, "high": high, "samples": values}


def ratio(over: Iterable[float], under: Iterable[float]) -> Figure:
    """Of samples from the same round."""
    return figure(a / b for a, b in zip(over, under, strict=True))


def ratio_of_sums(over: Sequence[float], under: Sequence[float]) -> tuple[float, float]:
    """Of samples from the same rounds, with two standard errors."""
    share = sum(over) / sum(under)
    residuals = [a - share * b for a, b in zip(over, under, strict=True)]
    return share, 2 * statistics.stdev(residuals) * math.sqrt(len(residuals)) / sum(under)


def longest_gaps(run: dict[str, Any], count: int) -> dict[int, float]:
    """In a whole job, each less an ordinary step, by the step that ends it."""
    pairs = enumerate(itertools.pairwise(run["finished_at"]), 1)
    gaps = {step: later - earlier - run["step"] for step, (earlier, later) in pairs}
    return {step: gaps[step] for step in sorted(gaps, key=gaps.__getitem__)[-count:]}


def save(directory: Path, row: str, result: dict[str, Any]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    record = {"version": VERSION, "date": time.strftime("%Y-%m-%d"), "machine": _machine(), **result}
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
    (directory / f"{row}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def load(directory: Path) -> dict[str, Any]:
    records = {path.stem: json.loads(path.read_text()) for path in directory.glob("*.json")}
    return {row: record for row, record in records.items() if record.get("version") in (1, VERSION)}


def is_current(result: dict[str, Any]) -> bool:
    return result["version"] == VERSION


def _machine() -> dict[str, Any]:
    facts = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return {
        "cpu": next((value.strip() for key, _, value in facts if "model name" in key), platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "python": platform.python_version(),
        "torch": metadata.version("torch"),
    }
