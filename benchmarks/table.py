"""Turns the results into the tables of docs/benchmarks.md, and judges each target."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.figures import Figure, interval, longest_gaps, ratio

Results = dict[str, Any]
Verdict = tuple[str, bool | None]
"""None where the noise is too large to tell."""

_LAYOUTS = {"ddp": ("DDP", 1.02), "hsdp": ("HSDP", 1.02), "fsdp2": ("FSDP2", 1.05)}
_CASES = {
    "torchrun": "torchrun",
    "bare copy": "torchrun and a bare copy",
    "snapshots": "torchpass",
    "no snapshots": "`--snapshot-every 0`",
    "transparent": "`--transparent`",
}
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
    return {
        "targets": _table(["What", "Target", "Measured", "", "`ROWS=`"], _targets(results)),
        "kill": _table(
            ["System", "Step, s", "Time lost, s", "Steps redone", "Half-batch steps"], _kills(results)
        ),
        "steps": _table(
            ["Layout", "Under", "Step, s", "Ratio", "Between steps, ms", "Agents' CPU, ms"],
            _steps(results),
        ),
        "profile": _table(["CPU, ms", *_PARTS.values()], _profiles(results)),
        "phases": _table(["Milliseconds", *map(str.capitalize, _PHASES)], _phases(results)),
        "whole-job": _whole_job_section(results),
        "in-turns": _table(["Seconds", "Steps", "torchrun", "torchpass", "Ratio"], _turns(results)),
        "machine": "\n".join(_machines(results)),
    }


def _whole_job_section(results: Results) -> str:
    if "whole-job" not in results:
        return "This is unmeasured."
    heads = ["System", "Step, s", "Seconds", "Ratio", "Six longest gaps, s", "Losses and weights"]
    chart = "![Steps finished against time, for each system](whole-job.svg)"
    return f"{chart}\n\n{_table(heads, _whole_jobs(results))}"


def _targets(results: Results) -> Iterator[list[str]]:
    def line(
        what: str, target: str, row: str, judge: Callable[..., Verdict], *arguments: object
    ) -> list[str]:
        if row not in results:
            return [what, target, "", "unmeasured", f"`{row}`"]
        measured, is_met = judge(results[row], *arguments)
        return [what, target, measured, _WORDS[is_met], f"`{row}`"]

    yield line("Time lost to a killed worker", "1/5 of the best full-batch peer", "kill", _kill)
    yield line("Time lost to a drain", "1/20 of torchrun's restart", "drain", _drain)
    yield line("", "half a step", "drain", _drain_in_steps)
    for name, fault in (("a dead node", "crash"), ("the coordinator's node", "coordinator's crash")):
        yield line(
            f"Time lost to {name}", "the heartbeat timeout plus a kill's", "dead-node", _dead_node, fault
        )
    for row, (name, most) in _LAYOUTS.items():
        yield line(f"Step time with snapshots, {name}", f"{most} x torchrun", row, _step, "snapshots", most)
    for row, (name, _) in _LAYOUTS.items():
        yield line(f"Step time without, {name}", "1.005 x torchrun", row, _step, "no snapshots", 1.005)
    for link in ("unlimited", "10 Gbit/s"):
        yield line(f"State transfer, {link} link", "70% of iperf3", "transfer", _transfer, link)
    for name, case in (("DDP", "large"), ("FSDP2", "fsdp2")):
        yield line(f"Snapshot memory, {name}", "3 x own state + 3 x a peer's", "memory", _memory, case)
    yield line("Bytes that a rank copies", "fall as its node gets more ranks", "memory", _copied)
    yield line("Ten times the state", "ten times the transfer time", "transfer", _transfer_growth)
    yield line("", "ten times the memory", "memory", _memory_growth)
    yield line("Launch to first step", "1.15 x torchrun", "launch", _launch)
    yield line("Whole job, six faults", "1.05 x fault-free torchrun, and identical", "in-turns", _whole_job)


def _kill(result: dict) -> Verdict:
    ours, *peers = result["cases"]
    best = min((each for each in peers if each["keeps_batch"]), key=lambda each: each["lost"]["median"])
    share = _ratio(ours["lost"], best["lost"])
    return f"{_spread(ours['lost'])} s; {_spread(share, 3)} of {best['system']}", share["median"] <= 1 / 5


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


def _step(result: dict, case: str, most: float) -> Verdict:
    """Noise can flatter the ratio as well as spoil it, so the time that is accounted for decides a miss."""
    ours, plain = result[case], result["torchrun"]
    in_library = ours["boundary"]["median"] - plain["boundary"]["median"]
    in_agents = (ours["agents_cpu"] - plain["agents_cpu"]) / result["machine"]["cores"]
    accounted = 1 + (in_library + in_agents) / plain["step"]["median"]
    is_met = accounted <= most and (ours["ratio"]["median"] <= most or None)
    return f"{_spread(interval(ours['ratio']), 3)}; accounted for: {accounted:.4f}", is_met


def _transfer(result: dict, link: str) -> Verdict:
    share, rate, ceiling = (result[link][key] for key in ("ratio", "rate", "iperf3"))
    measured = f"{_spread(share)}: {rate['median'] / 1e9:.2f} of {ceiling['median'] / 1e9:.2f} GB/s"
    return measured, share["median"] >= 0.7


def _memory(result: dict, case: str) -> Verdict:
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
    return f"{share:.3f}, {'identical' if is_identical else 'different'}", share <= 1.05 and is_identical


def _kills(results: Results) -> Iterator[list[str]]:
    for case in results.get("kill", {}).get("cases", []):
        counts = (f"{case[key]['median']:g}" for key in ("redone", "dropped"))
        yield [case["system"], f"{case['step']['median']:.2f}", _spread(case["lost"]), *counts]


def _steps(results: Results) -> Iterator[list[str]]:
    for row, (name, _) in _LAYOUTS.items():
        for case in (case for case in _CASES if case in results.get(row, ())):
            ours, label = results[row][case], _CASES[case]
            yield [
                name,
                label,
                _spread(ours["step"], 3),
                _spread(ours["ratio"], 3) if case != "torchrun" else "",
                _spread(ours["boundary"], 2, 1000),
                f"{1000 * ours['agents_cpu']:.1f}",
            ]


def _profiles(results: Results) -> Iterator[list[str]]:
    for row, (name, _) in _LAYOUTS.items():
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


def _table(header: list[str], lines: Iterator[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines))
