"""One job of one system, followed through the journal that its workers write."""

import itertools
import json
import os
import signal
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from benchmarks.bench import Workload
from benchmarks.systems import System
from support.slurm_cluster import Cluster
from support.slurm_training import Launched
from torchpass_launcher.files import replace_file

Note = dict[str, Any]
Losses = set[tuple[int, int, float]]
"""Each after its step and its rank."""

HEARTBEAT_TIMEOUT = 10

_SETTINGS = {
    "slurm": {"poll_interval": 10, "release_drained": False},
    "heartbeat": {"timeout": HEARTBEAT_TIMEOUT},
}
_TOY_SETTINGS = {"snapshots": {"overhead": "10%"}}
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OTEL_SDK_DISABLED": "true"}
START_UP_SNAPSHOTS = 3
"""The second and the third are the first to hold the optimizer's state, each in fresh pages."""
_LOOK_INTERVAL = 0.05
_PATIENCE = 240
_numbers = itertools.count(1)


class Run:
    """While it is timed, nothing here calls Slurm: the machine has no core to spare."""

    def __init__(
        self,
        cluster: Cluster,
        system: System,
        workload: Workload,
        ranks: int = 2,
        settings: dict[str, dict] | None = None,
        **slurm_settings: object,
    ) -> None:
        self.cluster, self.system, self.workload, self.ranks = cluster, system, workload, ranks
        number = next(_numbers)
        self._journal = cluster.write(f"run-{number}/journal.jsonl", "")
        self._directory = self._journal.parent
        self._notes: dict[str, list[Note]] = defaultdict(list)
        self._read = 0
        self._turns = [_fifo(self._directory / f"turn{rank}") for rank in range(ranks)]
        self.stop_at(0)
        arguments = {"ARGS": f"--out {self._directory} {workload.arguments}", "PORT": 20000 + 20 * number}
        arguments["TORCHPASS_UNGUARDED"] = str(self._journal)  # It must show the steps that run twice.
        settings = (_TOY_SETTINGS if workload.is_toy else {}) | (settings or {})
        self.job = Launched(
            cluster,
            f"date +%s.%N >{self._directory}/began\n{system.script}\ntouch {self._directory}/ended",
            f"--nodes={system.nodes}",
            "--cpus-per-task=1",
            settings=_SETTINGS | {"slurm": _SETTINGS["slurm"] | slurm_settings} | settings,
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
        for note in map(json.loads, lines):
            self._notes[note["kind"]].append(note)
        return self._notes[kind]

    def wait_for(self, predicate: Callable[[], Any], what: str) -> Any:
        count, since = self._read, time.monotonic()
        while True:
            has_ended = (self._directory / "ended").exists()
            if value := predicate():
                return value
            if self._read > count:
                count, since = self._read, time.monotonic()
            if has_ended or time.monotonic() > since + _PATIENCE:
                raise RuntimeError(f"{self.system.name} did not get to {what}:\n{self.job.output()[-6000:]}")
            time.sleep(_LOOK_INTERVAL)

    def wait_for_step(self, step: int, rank: int, kind: str = "step") -> Note:
        def find() -> Note | None:
            return next((n for n in self.notes(kind) if n["rank"] == rank and n["step"] >= step), None)

        return self.wait_for(find, f"step {step}")

    def wait_at_turn(self) -> int:
        """Returns the step before which it waits. That is later than it was told if a copy was on its way."""
        notes = [self.wait_for_step(self._next_turn, rank, "waiting") for rank in range(self.ranks)]
        return notes[0]["step"]

    def take_turn(self, steps: int = 1) -> dict[int, float]:
        """Lets the job run at least so many steps. Returns the seconds of each, until its last rank's end."""
        first = self.wait_at_turn()
        ends = {first - 1: self.release(first + steps)}
        self.wait_at_turn()
        ends |= {note["step"]: note["time"] for note in self.notes("step") if note["step"] >= first}
        return {step: ends[step] - ends[step - 1] for step in ends if step >= first}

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
        self.cluster.run(["scancel", "--signal=KILL", self.job.id], check=False)
        self.job.wait()
        for descriptor in self._turns:
            os.close(descriptor)

    def finished_at(self) -> list[float]:
        """When each step was first finished, by any rank."""
        first: dict[int, float] = {}
        for note in self.notes("step"):
            first.setdefault(note["step"], note["time"])
        return [first[step] for step in range(len(first))]

    def snapshots(self) -> list[int]:
        """The steps before which rank 0 has taken a full one, under `--snapshot-every auto`."""
        return sorted({note["snapshot"] for note in self.notes("step") if not note["rank"]} - {None})

    def losses(self) -> Losses:
        """A step that was run twice counts once, unless it came out differently."""
        return {(note["step"], note["rank"], note["loss"]) for note in self.notes("step")}

    def ordinary_step(self) -> float:
        return statistics.median(later - earlier for earlier, later in itertools.pairwise(self.finished_at()))


def _fifo(path: os.PathLike) -> int:
    os.mkfifo(path)
    os.chmod(path, 0o644)
    return os.open(path, os.O_RDWR)
