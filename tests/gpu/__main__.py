"""Runs the cases of `make test-gpu`, each in a pytest of its own, and writes their result file and log."""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from gpu import machine
from gpu.cases import CASES, SETS
from gpu.junit import read_report
from gpu.result_file import FAILED, NOT_RUN, PASSED, UNFINISHED, ResultFile
from support.paths import ROOT

_QUICK_MINUTES = 8
_CORES_A_JOB = 5
_MOST_AT_ONCE = 3
_SLOWER_ON_CPU = 3
_TIME_TO_END = 20
"""For a pytest that has reached its limit, to print the job's logs and end it."""
_LEAST_TIME = 15


class Run:
    def __init__(self, device, folder, scratch, deadline):
        self._setting = machine.describe(device)
        folder.mkdir(parents=True, exist_ok=True)
        self.result = ResultFile(folder / "result.json", self._setting, machine.commit())
        self._log = folder / "log.txt"
        if not self.result.cases:
            self._log.write_text("")
        self._device, self._scratch, self._deadline = device, scratch, deadline
        self._lock = threading.Lock()
        self._env = {"TEST_REFERENCES": str(scratch / "references"), **os.environ, "TEST_DEVICE": device}
        # The environment that has torch may have any plugin.
        self._env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        for name in [name for name in CASES if name not in self.result.cases]:
            self.result.enter(name, NOT_RUN)

    def run(self, name):
        """Whether it has passed, or cannot run on this machine."""
        began = time.monotonic()
        limit = CASES[name].seconds * (_SLOWER_ON_CPU if self._device == "cpu" else 1)
        seconds = min(limit, self._deadline - began - _TIME_TO_END)
        if seconds < _LEAST_TIME:
            self._finish(name, NOT_RUN, {"reason": "no time was left"}, "")
            return False
        with self._lock:
            self.result.enter(name, UNFINISHED)
        outcome, details, output = self._pytest(name, seconds)
        taken = time.monotonic() - began
        if outcome == FAILED and seconds < limit and taken >= seconds:
            outcome, details["reason"] = UNFINISHED, "the run's time was up"
        self._finish(name, outcome, {"seconds": round(taken), **details}, output)
        return outcome in (PASSED, NOT_RUN)

    def _pytest(self, name, seconds):
        report, output = self._scratch / f"{name}.xml", self._scratch / f"{name}.txt"
        command = [
            *(sys.executable, "-m", "pytest", f"tests/{CASES[name].test}", "-rP", "--tb=short"),
            *("-p", "timeout", f"--timeout={seconds:.0f}", "-p", "no:cacheprovider"),
            *(f"--basetemp={self._scratch / name}", f"--junitxml={report}", "-o", "junit_family=xunit1"),
        ]
        with open(output, "w") as file:
            process = psutil.Popen(command, cwd=ROOT, env=self._env, stdout=file, stderr=subprocess.STDOUT)
        try:
            process.wait(seconds + _TIME_TO_END)
        except psutil.TimeoutExpired:  # It may be inside the driver, where no alarm reaches it.
            for each in (*process.children(recursive=True), process):
                with suppress(psutil.Error):
                    each.kill()
        return *read_report(report), output.read_text(errors="replace")

    def _finish(self, name, outcome, details, output):
        if "rungs" in details and (gpus := self._setting["hardware"]["gpus"]):
            details["shares_gpus"] = details["ranks"] > len(gpus)
        with self._lock:
            self.result.enter(name, outcome, **details)
            with open(self._log, "a") as log:
                log.write(f"######## {name}: {outcome}\n{output}\n")
            print(f"{name}: {outcome} {json.dumps(details)}", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m gpu", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"from: {' '.join([*SETS, *CASES])}")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--results", type=Path, default=ROOT / "build/gpu", help="a folder")
    parser.add_argument("--minutes", type=float, help=f"{_QUICK_MINUTES} if no case is named, else no limit")
    arguments = parser.parse_args()
    if unknown := [each for each in arguments.cases if each not in SETS | CASES]:
        parser.error(f"there is no case {unknown[0]}. Choose from: {' '.join([*SETS, *CASES])}")
    names = list(
        dict.fromkeys(name for each in arguments.cases or ["quick"] for name in SETS.get(each, [each]))
    )
    minutes = arguments.minutes or (math.inf if arguments.cases else _QUICK_MINUTES)

    with tempfile.TemporaryDirectory(prefix="gpu-", ignore_cleanup_errors=True) as scratch:
        run = Run(arguments.device, arguments.results, Path(scratch), time.monotonic() + 60 * minutes)
        pool = ThreadPoolExecutor(max(1, min(_MOST_AT_ONCE, machine.cores() // _CORES_A_JOB)))
        try:
            are_good = list(pool.map(run.run, [name for name in names if not CASES[name].is_timed]))
        finally:
            pool.shutdown(cancel_futures=True)
        are_good += [run.run(name) for name in names if CASES[name].is_timed]
    print(f"The result is in {arguments.results / 'result.json'}, and all output in log.txt beside it.")
    if bad := [name for name in names if run.result.cases[name]["outcome"] != PASSED]:
        print(f"Not passed: {' '.join(bad)}")
    return 0 if all(are_good) else 1


if __name__ == "__main__":
    sys.exit(main())
