"""Rewrites the tables of what has run in docs/gpus.md, from the result files in tests/gpu/results."""

import re
from collections import Counter

from gpu import result_file
from gpu.cases import CASES
from support.paths import ROOT

PAGE = ROOT / "docs/gpus.md"
RESULTS = ROOT / "tests/gpu/results"
_GENERATED = re.compile(r"(<!-- Made by `make gpu-table`\. -->\n).*(<!-- End\. -->)", re.DOTALL)


def rewritten(text):
    results = {path.stem: result_file.read(path) for path in sorted(RESULTS.glob("*.json"))}
    text, count = _GENERATED.subn(lambda found: f"{found[1]}\n{tables(results)}\n{found[2]}", text)
    assert count == 1, f"{PAGE} has lost the comments around its tables"
    return text


def tables(results):
    has_gpus = any(result["hardware"]["gpus"] for result in results.values())
    runs = [
        [f"[{name}](../tests/gpu/results/{name}.json)", _hardware(result), _software(result), _source(result)]
        for name, result in results.items()
    ]
    cases = [
        [f"`{name}`", case.title, *(_cell(result, name) for result in results.values())]
        for name, case in CASES.items()
    ]
    parts = [
        *([] if has_gpus else ["**No case has run on a GPU yet.**\n"]),
        _table(["Run", "Hardware", "Software", "torchpass"], runs),
        _table(["Case", "What it does", *results], cases),
    ]
    return "\n".join(parts)


def _table(head, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *rows))


def _hardware(result):
    hardware = result["hardware"]
    gpus = [f"{count} x {model}" for model, count in Counter(hardware["gpus"]).items()]
    return ", ".join([*(gpus or ["no GPU"]), f"{hardware['cores']} {hardware['processor']} cores"])


def _software(result):
    software = result["software"]
    backend = f"NCCL {software['nccl']}, driver {software['driver']}" if "nccl" in software else "gloo"
    return f"torch {software['torch']}, {backend}"


def _source(result):
    return ", ".join(filter(None, (result["torchpass"]["version"], result["commit"], result["date"])))


def _cell(result, name):
    case = result["cases"].get(name, {"outcome": result_file.NOT_RUN})
    if case["outcome"] != result_file.PASSED:
        return "**failed**" if case["outcome"] == result_file.FAILED else case["outcome"]
    parts = [", ".join(dict.fromkeys(case.get("rungs", []))).replace("_", " ") or "passed"]
    if case.get("shares_gpus"):
        parts.append("GPUs shared")
    if result["hardware"]["gpus"]:  # The times of the CPU's tiny model mean nothing.
        if "step_seconds" in case:
            own, plain = 1000 * case["step_seconds"], 1000 * case["step_seconds_under_torchrun"]
            parts.append(f"{own:.1f} ms against {plain:.1f} ms")
        if "restore_seconds" in case:
            parts.append(f"{case['state_bytes'] / 1e9:.1f} GB in {case['restore_seconds']:.1f} s")
    if failures := case.get("earlier_failures"):
        parts.append(f"**failed {'once' if failures == 1 else f'{failures} times'} before**")
    return "; ".join(parts)


if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text()))
