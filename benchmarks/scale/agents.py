"""Real agents on this machine, with one light worker each: what they cost, and two recoveries."""

import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import psutil

from torchpass_launcher.assignment import VARIABLE
from torchpass_launcher.statedir.event_log import read_events

_SPARES = 2
_STEADY_SECONDS = 20.0
_PATIENCE = 900.0
_BYTES_A_NODE = 230e6


def report(count: int) -> str:
    if (free := psutil.virtual_memory().available) < count * _BYTES_A_NODE:
        raise SystemExit(
            f"{count} agents and their workers need {count * _BYTES_A_NODE / 1e9:.0f} GB, "
            f"and {free / 1e9:.0f} GB are free. Ask for fewer with --agents."
        )
    with tempfile.TemporaryDirectory() as directory:
        job = _Job(count, Path(directory))
        try:
            rows = [*job.steady_state(), job.kill_worker(), job.silence_node()]
            job.finish()
        finally:
            job.launcher.kill()  # Its agents die with it.
    rows = [(f"{count} real agents", ""), ("---", "---"), *rows]
    return "\n".join(f"| {name} | {figure} |" for name, figure in rows)


class _Job:
    def __init__(self, count: int, directory: Path) -> None:
        self._slots = count - _SPARES
        self._directory = directory
        self._state_dir = directory / "state"
        options = {"nnodes": self._slots, "spares": _SPARES, "state-dir": self._state_dir}
        self.launcher = subprocess.Popen(
            [
                Path(sys.executable).with_name("torchpass-run"),
                "--standalone",
                *(f"--{name}={value}" for name, value in options.items()),
                Path(__file__).with_name("worker.py"),
            ],
            cwd=directory,
            env=os.environ
            | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "XDG_STATE_HOME": str(directory)},
        )

    def steady_state(self) -> Iterable[tuple[str, str]]:
        self._wait_for(lambda: self._events("protected"))
        agents, (started,) = self._agents(), self._events("job_started")
        first, *others = started["nodes"]
        time.sleep(_STEADY_SECONDS / 4)
        before = {name: _cpu(agent) for name, agent in agents.items()}
        time.sleep(_STEADY_SECONDS)
        load = {name: 100 * (_cpu(agent) - before[name]) / _STEADY_SECONDS for name, agent in agents.items()}
        for kind, names in (
            ("idle agent", started["spares"]),
            ("training agent", others),
            ("coordinating agent", [first]),
        ):
            loads = [load[name] for name in names]
            memory = max(agents[name].memory_info().rss for name in names) / 1e6
            yield (
                kind,
                f"{statistics.median(loads):.2f}% of a core (at most {max(loads):.2f}), {memory:.0f} MB",
            )

    def kill_worker(self) -> tuple[str, str]:
        log = (self._state_dir / "n2.log").read_text()
        worker = psutil.Process(int(re.findall(r"started rank 1 .*: pid (\d+)", log)[-1]))
        return "killed worker", self._recover(worker.kill)

    def silence_node(self) -> tuple[str, str]:
        agent = self._agents()["n3"]
        processes = [*agent.children(recursive=True), agent]

        def send(signum: int) -> None:
            for process in processes:
                process.send_signal(signum)

        try:
            return "silent node", self._recover(lambda: send(signal.SIGSTOP))
        finally:
            send(signal.SIGCONT)

    def finish(self) -> None:
        (self._directory / "stop").touch()
        status, lost = self.launcher.wait(_PATIENCE), [each["node"] for each in self._events("node_lost")]
        if status or lost != ["n3"]:
            raise RuntimeError(f"the job ended with status {status}, and lost {lost}")

    def _recover(self, inflict: Callable[[], None]) -> str:
        coordinator, earlier = self._agents()["n1"], len(self._events("recovery_finished"))
        time.sleep(_STEADY_SECONDS / 4)
        before, began = _cpu(coordinator), time.time()
        inflict()
        (recovery,) = self._wait_for(lambda: self._events("recovery_finished")[earlier:])
        return (
            f"{recovery['rung'].replace('_', ' ')} of rank {', '.join(map(str, recovery['ranks']))}; "
            f"{_cpu(coordinator) - before:.2f} s of CPU in the coordinating agent; "
            f"over after {recovery['time'] - began:.1f} s"
        )

    def _agents(self) -> dict[str, psutil.Process]:
        children = psutil.Process(self.launcher.pid).children()
        return {json.loads(child.environ()[VARIABLE])["node"]: child for child in children}

    def _events(self, name: str) -> list[dict[str, Any]]:
        return [each for each in read_events(self._state_dir) if each["event"] == name]

    def _wait_for(self, look: Callable[[], list[dict[str, Any]]]) -> list[dict[str, Any]]:
        deadline = time.monotonic() + _PATIENCE
        while not (found := look()):
            if self.launcher.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(
                    f"the job has not come that far: {list(read_events(self._state_dir))[-3:]}"
                )
            time.sleep(0.1)
        return found


def _cpu(process: psutil.Process) -> float:
    """Of all its threads. The scheduler's account is finer than the clock ticks that psutil reads."""
    tasks = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9
