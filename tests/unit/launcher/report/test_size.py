"""A record of a million lines. It prints how long each form of the report takes."""

import json
import time

import pytest

from support.records import EPOCH, NODES, picked, torchpass

LINES = 1_000_000


@pytest.mark.long
@pytest.mark.parametrize("faults", [1_000, LINES // 2])
def test_a_million_lines(tmp_path, capsys, faults):
    """One event a second: each fault takes two, and the rest are health signals."""
    phases = {"halt": 0.25, "transfer": 0.25, "prepare": 0.25, "reconnect": 0.25}
    recovery = {"event": "recovery_finished", "rung": "live_swap", "steps_redone": 0, "pause_seconds": 1}
    cycle = [
        {"event": "worker_fault", "node": "n1", "rank": 0, "kind": "killed"},
        recovery | {"phases": phases, "ranks": [0], "to": [], "faults": [{"node": "n1", "kind": "killed"}]},
        *[{"event": "health_signal", "node": "n2", "signal": "ecc_corrected"}] * (LINES // faults - 2),
    ]
    with open(tmp_path / "events.jsonl", "w") as file:
        print(json.dumps({"version": 1, "time": EPOCH, "event": "job_started", "nodes": NODES}), file=file)
        for second in range(1, LINES + 1):
            common = {"version": 1, "time": EPOCH + second, "reason": "some words " * 8, "step": second}
            print(json.dumps(common | cycle[(second - 1) % len(cycle)]), file=file)

    for options in ([], ["--html", tmp_path / "page.html"], ["--json"]):
        began = time.process_time()
        shown = torchpass(capsys, "report", tmp_path, *options)
        with capsys.disabled():
            print(
                f"\n{faults} faults, {options[:1]}: {time.process_time() - began:.1f} s of CPU time", end=""
            )

    assert picked(json.loads(shown)["totals"], "wall", "downtime", "interruptions") == (LINES, faults, faults)
    assert (tmp_path / "page.html").stat().st_size < 1_000_000
