"""Turns the results into the tables of docs/benchmarks.md, and judges each target."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from benchmarks.figures import Figure, is_current, longest_gaps, ratio

Results = dict[str, Any]
Verdict = tuple[str, bool | None]
"""None where the noise is too large to tell."""

_LAYOUTS = {"ddp": "DDP", "hsdp": "HSDP", "fsdp2": "FSDP2"}
_CONDITIONS = {"1gb": "1 GB of state", "link-3": "3 steps to cross", "link-30": "30 steps to cross"}
_VARIANTS = {
    f"{row}-{key}": f"{name}, {words}" for key, words in _CONDITIONS.items() for row, name in _LAYOUTS.items()
}
_GROWING = {"tensors": "DDP, 2,000 tensors", "history": "DDP, a list of 100,000 entries"}
_CASES = {
    "library": "the library",
    "transparent": "`--transparent`",
    "every-step": "`--snapshot-every 1`",
    "no-snapshots": "`--snapshot-every 0`",
}
_STEP_COLUMNS = (
    *("Job", "Under", "torchrun's step, s", "Ratio", "Interval, steps", "Snapshots measured"),
    *("Between steps, %", "Agents for snapshots, %", "Agents' own, %"),
)
_COSTS = ("between_steps", "agents_for_snapshots", "agents_own")
_NOT_MEASURED = "not measured"
_EARLIER = "These figures are from an earlier design, which took a snapshot at each step.\n\n"
_PHASES = ("halt", "prepare", "save", "transfer", "restore", "reconnect", "lost at the move")
_PARTS = {
    "copy": "Copy and hash",
    "state_dict": "`state_dict`",
    "listing": "Finding replicas",
    "layout": "Laying out",
    "rest": "The rest",
}
_WORDS = {True: "met", False: "**missed**", None: "within noise"}
_HEADS = 1.005
"""A snapshot is a little more than its tensors: generators, and the shape of the state."""


def tables(results: Results) -> dict[str, str]:
    """By the name of the place that each has in the page."""

    def dated(*rows: str) -> str:
        return _EARLIER if any(not is_current(results[row]) for row in rows if row in results) else ""

    kills = ["System", "Step, s", "Time lost, s", "Steps redone"]
    return {
        "targets": _table(["What", "Target", "Measured", "", "`ROWS=`"], _targets(results)),
        "kill": dated("kill") + _table([*kills, "Half-batch steps"], _kills(results, "kill", "dropped")),
        "kill-fsdp2": _table([*kills, "Interval, steps"], _kills(results, "kill-fsdp2", "interval")),
        "steps": _table(_STEP_COLUMNS, _steps(results)),
        "profile": dated("profile") + _table(["CPU, ms", *_PARTS.values()], _profiles(results)),
        "phases": dated("kill", "dead-node", "drain")
        + _table(["Milliseconds", *map(str.capitalize, _PHASES)], _phases(results)),
        "whole-job": dated("whole-job") + _whole_job_section(results),
        "in-turns": dated("in-turns")
        + _table(["Seconds", "Steps", "torchrun", "torchpass", "Ratio"], _turns(results)),
        "machine": "\n".join(_machines(results)),
    }


def _whole_job_section(results: Results) -> str:
    if "whole-job" not in results:
        return "This is not measured."
    heads = ["System", "Step, s", "Seconds", "Ratio", "Six longest gaps, s", "Losses and weights"]
    chart = "![Steps finished against time, for each system](whole-job.svg)"
    return f"{chart}\n\n{_table(heads, _whole_jobs(results))}"


def _targets(results: Results) -> Iterator[list[str]]:
    def line(
        what: str, target: str, row: str, judge: Callable[..., Verdict | None], *arguments: object
    ) -> list[str]:
        result = results.get(row)
        if not (verdict := judge(result, *arguments) if result else None):
            return [what, target, "", _NOT_MEASURED, f"`{row}`"]
        measured, is_met = verdict
        if not is_current(result):
            return [what, target, f"{measured}, on an earlier design", _NOT_MEASURED, f"`{row}`"]
        return [what, target, measured, _WORDS[is_met], f"`{row}`"]

    for row, name in _LAYOUTS.items():
        yield line(f"Step time with snapshots, {name}", "1.015 x torchrun", row, _step, 1.015, "library")
        yield line("The same with `--transparent`", "1.015 x", row, _step, 1.015, "transparent")
    for row, name in _VARIANTS.items():
        yield line(f"Step time, {name}", "1.02 x", row, _step, 1.02)
    for row, name in _GROWING.items():
        yield line(f"Step time, {name}", "1.02 x, in both halves of the run", row, _flat, 1.02)
    for layout in ("ddp", "hsdp"):
        yield line(f"Failures that redo no step, {_LAYOUTS[layout]}", "85%", f"failures-{layout}", _failures)
    yield line("Time lost to a killed worker", "1/6 of the best full-batch peer", "kill", _kill, 1 / 6)
    yield line("The same under FSDP2", "the best peer's at the same cost", "kill-fsdp2", _kill, 1)
    yield line("Time lost to a drain", "1/20 of torchrun's restart", "drain", _drain)
    yield line("", "half a step", "drain", _drain_in_steps)
    for name, fault in (("a dead node", "crash"), ("the coordinator's node", "coordinator's crash")):
        yield line(
            f"Time lost to {name}", "the heartbeat timeout plus a kill's", "dead-node", _dead_node, fault
        )
    for link in ("unlimited", "10 Gbit/s"):
        yield line(f"State transfer, {link} link", "70% of iperf3", "transfer", _transfer, link)
    for name, case in (("DDP", "large"), ("FSDP2", "fsdp2")):
        yield line(f"Snapshot memory, {name}", "2 x own state + 2 x a peer's", "memory", _memory, case)
    yield line("Bytes that a rank copies", "fall as its node gets more ranks", "memory", _copied)
    yield line("Ten times the state", "ten times the transfer time", "transfer", _transfer_growth)
    yield line("", "ten times the memory", "memory", _memory_growth)
    yield line("Launch to first step", "1.15 x torchrun", "launch", _launch)
    yield line("Whole job, six faults", "1.03 x fault-free torchrun, and identical", "in-turns", _whole_job)


def _kill(result: dict, most: float) -> Verdict:
    ours, *peers = result["cases"]
    best = min((each for each in peers if each["keeps_batch"]), key=lambda each: each["lost"]["median"])
    share = _ratio(ours["lost"], best["lost"])
    return f"{_spread(ours['lost'])} s; {_spread(share, 3)} of {best['system']}", share["median"] <= most


def _drain(result: dict) -> Verdict:
    ours, restart = result["cases"]
    share = _ratio(ours["lost"], restart["lost"])
    return f"{_spread(ours['lost'])} s; {_spread(share, 3)} of a restart", share["median"] <= 1 / 20


def _drain_in_steps(result: dict) -> Verdict:
    share = _ratio(result["cases"][0]["lost"], result["cases"][0]["step"])
    return f"{_spread(share)} of a step", share["median"] < 1 / 2


def _dead_node(result: dict, fault: str) -> Verdict:
    lost = {case["fault"]: case["lost"] for case in result["cases"]}
    dead, killed, timeout = lost[fault], lost["kill"], result["heartbeat_timeout"]
    measured = f"{_spread(dead)} s, against {timeout} + {killed['median']:.2f}"
    return measured, dead["median"] <= timeout + killed["median"]


def _step(result: dict, most: float, case: str | None = None) -> Verdict | None:
    """Noise can flatter the ratio as well as spoil it, so the time that is accounted for must agree."""
    if not is_current(result):
        return (f"{result['snapshots']['ratio']['median']:.3f}", None) if case == "library" else None
    if not (ours := result["under"].get(case) if case else _dearest(result)):
        return None
    accounted = _accounted(result, ours)
    is_missed = accounted > most or ours["ratio"] - ours["error"] > most
    measured = f"{_mean_ratio(ours)}; accounted for: {accounted:.4f}"
    return measured, not is_missed and (ours["ratio"] <= most or None)


def _flat(result: dict, most: float) -> Verdict | None:
    if not (verdict := _step(result, most)):
        return None
    first, second = (_accounted(result, half) for half in _dearest(result)["halves"])
    return f"{verdict[0]} ({first:.4f}, then {second:.4f})", max(first, second) <= most and verdict[1]


def _dearest(result: dict) -> dict | None:
    """Of the contestants with default settings."""
    defaults = (ours for case, ours in result["under"].items() if case in ("library", "transparent"))
    return max(defaults, key=lambda ours: _accounted(result, ours), default=None)


def _shares(result: dict, ours: dict) -> list[float]:
    """Of torchrun's step. The agents' time is shared among the cores."""
    in_library, *in_agents = (ours[key] / ours["plain_step"] for key in _COSTS)
    return [in_library, *(each / result["machine"]["cores"] for each in in_agents)]


def _accounted(result: dict, ours: dict) -> float:
    return 1 + sum(_shares(result, ours))


def _mean_ratio(ours: dict) -> str:
    return f"{ours['ratio']:.3f} ± {ours['error']:.3f}"


def _failures(result: dict) -> Verdict:
    redone = result["redone"]
    others = f"; the others redid up to {max(redone)}, exactly" if any(redone) else ""
    return f"{redone.count(0)} of {len(redone)}{others}", redone.count(0) >= 0.85 * len(redone)


def _transfer(result: dict, link: str) -> Verdict:
    share, rate, ceiling = (result[link][key] for key in ("ratio", "rate", "iperf3"))
    measured = f"{_spread(share)}: {rate['median'] / 1e9:.2f} of {ceiling['median'] / 1e9:.2f} GB/s"
    return measured, share["median"] >= 0.7


def _memory(result: dict, case: str) -> Verdict | None:
    if not is_current(result):  # It was allowed three buffers.
        return None
    used, allowed = result[case]["snapshots"], result[case]["allowed"]
    return f"{used / allowed:.3f} of that: {used / 1e6:,.0f} MB", used <= _HEADS * allowed


def _copied(result: dict) -> Verdict:
    sizes = list(result["copied"].values())
    measured = (
        f"{', '.join(f'{size / 1e6:.1f}' for size in sizes)} MB with {', '.join(result['copied'])} ranks"
    )
    return measured, sizes == sorted(set(sizes), reverse=True)


def _transfer_growth(result: dict) -> Verdict:
    small, large = result["small"], result["large"]
    growth, times = _ratio(large["seconds"], small["seconds"]), large["bytes"] / small["bytes"]
    return f"{_spread(growth, 1)} x for {times:.1f} x the state", growth["median"] <= times


def _memory_growth(result: dict) -> Verdict:
    growth, times = (result["large"][key] / result["small"][key] for key in ("snapshots", "state"))
    return f"{growth:.2f} x for {times:.2f} x the state", growth <= times


def _launch(result: dict) -> Verdict:
    seconds = f"{result['torchpass']['median']:.1f} s against {result['torchrun']['median']:.1f}"
    return f"{_spread(result['ratio'])}: {seconds}", result["ratio"]["median"] <= 1.15


def _whole_job(result: dict) -> Verdict:
    reference, ours = result["runs"]
    share, is_identical = sum(ours["turns"]) / sum(reference["turns"]), _is_identical(ours, reference)
    return f"{share:.3f}, {'identical' if is_identical else 'different'}", share <= 1.03 and is_identical


def _kills(results: Results, row: str, last: str) -> Iterator[list[str]]:
    for case in results.get(row, {}).get("cases", []):
        counts = (f"{case[key]['median']:g}" for key in ("redone", last))
        yield [case["system"], f"{case['step']['median']:.2f}", _spread(case["lost"]), *counts]


def _steps(results: Results) -> Iterator[list[str]]:
    for row, name in (_LAYOUTS | _VARIANTS | _GROWING).items():
        for case, ours in results.get(row, {}).get("under", {}).items():
            yield [
                name,
                _CASES[case],
                f"{ours['plain_step']:.3f}",
                _mean_ratio(ours),
                f"{ours['steps'] / ours['snapshots']:.1f}" if ours["snapshots"] else "",
                f"{ours['snapshots']} in {ours['steps']} steps",
                *(f"{100 * share:.2f}" for share in _shares(results[row], ours)),
            ]


def _profiles(results: Results) -> Iterator[list[str]]:
    for row, name in _LAYOUTS.items():
        if parts := results.get("profile", {}).get(row):
            yield [name, *(_spread(parts[part], 1, 1000) for part in _PARTS)]


def _phases(results: Results) -> Iterator[list[str]]:
    for row, name in (("kill", "A killed worker"), ("dead-node", "A dead node"), ("drain", "A drain")):
        if row in results:
            phases = results[row]["cases"][0]["phases"]
            yield [name, *(f"{1000 * phases[key]['median']:.0f}" if key in phases else "" for key in _PHASES)]


def _whole_jobs(results: Results) -> Iterator[list[str]]:
    runs = results.get("whole-job", {}).get("runs", [])
    for run in runs:
        times, is_reference = run["finished_at"], run is runs[0]
        yield [
            run["system"],
            f"{run['step']:.3f}",
            f"{times[-1]:.1f}",
            "" if is_reference else f"{times[-1] / runs[0]['finished_at'][-1]:.3f}",
            f"{sum(longest_gaps(run, 6).values()):.1f}",
            "" if is_reference else "identical" if _is_identical(run, runs[0]) else "different",
        ]


def _turns(results: Results) -> Iterator[list[str]]:
    if not (result := results.get("in-turns")):
        return
    stops, faulty = result["stops"], result["faulty_turns"]
    calm = [turn for turn in range(1, len(stops)) if turn not in faulty]
    parts = {"Launch": [0], "Turns with a fault": faulty, "Other turns": calm, "All": range(len(stops))}
    for name, turns in parts.items():
        plain, ours = ([run["turns"][turn] for turn in turns] for run in result["runs"])
        steps = sum(stops[turn] - stops[turn - 1] for turn in turns if turn)
        spread = f"; each {_spread(ratio(ours, plain), 3)}" if turns is calm else ""
        share = f"{sum(ours) / sum(plain):.3f}{spread}"
        yield [name, str(steps or ""), f"{sum(plain):.1f}", f"{sum(ours):.1f}", share]


def _is_identical(run: dict, reference: dict) -> bool:
    return all(run[key] == reference[key] for key in ("losses", "weights"))


def _machines(results: Results) -> Iterator[str]:
    rows = defaultdict(list)
    for row, result in sorted(results.items()):
        facts = "{cpu}, {cores} cores, {memory_gib} GiB; Python {python}, torch {torch}"
        rows[facts.format(**result["machine"])].append(f"`{row}`")
    for machine, names in rows.items():
        yield f"- {machine}: {', '.join(names)}." if len(rows) > 1 else f"{machine}."


def _ratio(over: Figure, under: Figure) -> Figure:
    return ratio(over["samples"], under["samples"])


def _spread(figure: Figure, digits: int = 2, scale: float = 1) -> str:
    median, low, high = (f"{scale * figure[key]:.{digits}f}" for key in ("median", "low", "high"))
    return f"{median} ({low} to {high})" if len(figure["samples"]) > 1 else median


def _table(header: Sequence[str], lines: Iterator[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines))
