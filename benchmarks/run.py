"""One job of one system, followed through the journal that its workers write."""

import itertools
import json
import os
import signal
import statistics
import time
from collections.abc import Callable
from typing import Any

from benchmarks.bench import Workload
from benchmarks.systems import System
from support.slurm_cluster import Cluster
from support.slurm_training import Launched
from torchpass_launcher.files import replace_file

Note = dict[str, Any]

HEARTBEAT_TIMEOUT = 10

_SETTINGS = {
    "slurm": {"poll_interval": 10, "release_drained": False},
    "heartbeat": {"timeout": HEARTBEAT_TIMEOUT},
}
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OTEL_SDK_DISABLED": "true"}
_LOOK_INTERVAL = 0.05
_PATIENCE = 240
_numbers = itertools.count(1)


class Run:
    """While it is timed, nothing here calls Slurm: the machine has no core to spare."""

    def __init__(
        self, cluster: Cluster, system: System, workload: Workload, ranks: int = 2, **slurm_settings: object
    ) -> None:
        self.cluster, self.system, self.workload, self.ranks = cluster, system, workload, ranks
        number = next(_numbers)
        self._journal = cluster.write(f"run-{number}/journal.jsonl", "")
        self._directory = self._journal.parent
        self._notes: list[Note] = []
        self._read = 0
        self._turns = [_fifo(self._directory / f"turn{rank}") for rank in range(ranks)]
        self.stop_at(0)
        arguments = {"ARGS": f"--out {self._directory} {workload.arguments}", "PORT": 20000 + 20 * number}
        arguments["TORCHPASS_UNGUARDED"] = str(self._journal)  # It must show the steps that run twice.
        self.job = Launched(
            cluster,
            f"date +%s.%N >{self._directory}/began\n{system.script}\ntouch {self._directory}/ended",
            f"--nodes={system.nodes}",
            "--cpus-per-task=1",
            settings=_SETTINGS | {"slurm": _SETTINGS["slurm"] | slurm_settings},
            env=_ENVIRONMENT | arguments,
        )

    @property
    def began(self) -> float:
        return float((self._directory / "began").read_text())

    def notes(self, kind: str) -> list[Note]:
        with open(self._journal, "rb") as journal:
            journal.seek(self._read)
            lines = [line for line in journal if line.endswith(b"\n")]
        self._read += sum(map(len, lines))
        self._notes += map(json.loads, lines)
        return [note for note in self._notes if note["kind"] == kind]

    def wait_for(self, predicate: Callable[[], Any], what: str) -> Any:
        count, since = len(self._notes), time.monotonic()
        while True:
            has_ended = (self._directory / "ended").exists()
            if value := predicate():
                return value
            if len(self._notes) > count:
                count, since = len(self._notes), time.monotonic()
            if has_ended or time.monotonic() > since + _PATIENCE:
                raise RuntimeError(f"{self.system.name} did not get to {what}:\n{self.job.output()[-6000:]}")
            time.sleep(_LOOK_INTERVAL)

    def wait_for_step(self, step: int, rank: int, kind: str = "step") -> Note:
        def find() -> Note | None:
            return next((n for n in self.notes(kind) if n["rank"] == rank and n["step"] >= step), None)

        return self.wait_for(find, f"step {step}")

    def wait_at_turn(self) -> None:
        for rank in range(self.ranks):
            self.wait_for_step(self._next_turn, rank, "waiting")

    def take_turn(self) -> range:
        """Lets the job run to its next turn, or to its end. Returns those steps."""
        steps = range(self._next_turn, self._next_turn + self.workload.turn)
        self.release(steps.stop)
        if steps.stop < self.workload.steps:
            self.wait_at_turn()
        return steps

    def release(self, until: int) -> float:
        """Returns when the turn began."""
        self.wait_at_turn()
        self.stop_at(until)
        began = time.time()
        for descriptor in self._turns:
            os.write(descriptor, b"1")
        return began

    def stop_at(self, step: int) -> None:
        """The first step of a turn, which no rank has come to yet."""
        self._next_turn = step
        replace_file(self._directory / "until", str(step).encode(), 0o644)

    def killer(self, note: Note) -> Callable[[], None]:
        """Looks up the process that wrote the note ahead of time."""
        process = self.cluster.process(note["node"], note["pid"])
        return lambda: process.kill(signal.SIGKILL)

    def wait_for_weights(self) -> list[str]:
        """Each rank's checksum of them, at the end."""
        self.wait_for(lambda: len(self.notes("final")) == self.ranks, "its end")
        return [note["weights"] for note in sorted(self.notes("final"), key=lambda note: note["rank"])]

    def finish(self) -> list[str]:
        weights = self.wait_for_weights()
        self.close()
        return weights

    def close(self) -> None:
        """Nobody times how a job ends."""
        self.cluster.run(["scancel", self.job.id], check=False)
        self.job.wait()
        for descriptor in self._turns:
            os.close(descriptor)

    def finished_at(self) -> list[float]:
        """When each step was first finished, by any rank."""
        first: dict[int, float] = {}
        for note in self.notes("step"):
            first.setdefault(note["step"], note["time"])
        return [first[step] for step in range(len(first))]

    def ordinary_step(self) -> float:
        return statistics.median(later - earlier for earlier, later in itertools.pairwise(self.finished_at()))


def _fifo(path: os.PathLike) -> int:
    os.mkfifo(path)
    os.chmod(path, 0o644)
    return os.open(path, os.O_RDWR)
