"""Writes a job's record from a script of events, and runs `torchpass` on it in this process."""

import json
import sys
import time
from unittest import mock

import pytest

from support.formed_job import job_with
from torchpass_launcher.cli.main import main
from torchpass_launcher.coordinator import survivability
from torchpass_launcher.coordinator.events import JobQueried
from torchpass_launcher.protocol.scheduler import JobFacts, SchedulerError
from torchpass_launcher.scheduler import commands
from torchpass_launcher.statedir.status_file import Status, write_status

EPOCH = 1_700_000_000.0
NODES = {"n1": [0, 1, 2, 3], "n2": [4, 5, 6, 7]}
REQUEUEABLE = JobQueried(JobFacts(None, False, True, "n1"))
NO_SLURM = SchedulerError("cannot run squeue: No such file or directory")


class Written:
    """Times count from EPOCH. Unless told otherwise, eight ranks on two nodes make one step a second."""

    def __init__(self, directory, is_absolute=True):
        self.path = directory
        self._is_absolute = is_absolute
        directory.mkdir(parents=True, exist_ok=True)

    def event(self, time, event, reason="for a reason", **fields):
        fields |= {name: EPOCH + value for name, value in fields.items() if name.startswith("struck_")}
        self._append("events.jsonl", time=EPOCH + time, event=event, reason=reason, **fields)

    def start(self, time, nodes=NODES, spares=(), **fields):
        self.event(time, "job_started", job=self.path.name, nodes=nodes, spares=spares, **fields)

    def steps(self, time, first, last):
        """Only the ends of a stretch, as a long job's record has them."""
        for step in dict.fromkeys((first, last)):
            began = EPOCH + time + step - first
            self._append("progress.jsonl", time=began, step=step, is_absolute=self._is_absolute)

    def kill(self, time, node="n1"):
        self.event(time, "worker_fault", f"rank 0 on {node} has failed", node=node, rank=0, kind="killed")

    def recover(self, time, pause, step, redone, rung="live_swap", **fields):
        details = {"pause_seconds": pause, "step": step, "steps_redone": redone, "rung": rung}
        self.event(time, "recovery_finished", **details, **fields)

    def move(self, time, pause, step, node="n2", to="n3", trigger="drain", generation=2, **fields):
        where = {"node": node, "to": to, "trigger": trigger, "ranks": NODES[node], "generation": generation}
        cost = {"rung": "live_swap", "step": step, "steps_redone": 0, "pause_seconds": pause}
        self.event(time, "move_finished", **where, **(cost | fields))

    def end(self, time, status=0, reason="all ranks finished"):
        self.event(time, "job_ended", reason, status=status)

    def _append(self, name, **entry):
        with open(self.path / name, "a") as file:
            file.write(json.dumps({"version": 1} | entry) + "\n")


def eventful(directory, drain_reason="fan swap"):
    """A drain, a killed worker and a silent node, in 400 s."""
    job = Written(directory)
    job.start(0, spares=["n3", "n4"], is_continuation=False)
    job.steps(10, 0, 110)
    why = f'n2 is draining ("{drain_reason}")'
    job.event(100, "node_flagged", why, node="n2", flag="drain")
    job.event(100, "move_started", f"{why}: preparing n3 to take ranks 4-7", node="n2", to="n3")
    phases = {"prepare": 19, "agree": 1, "save": 0.5, "transfer": 1, "restore": 0.25, "reconnect": 0.25}
    job.move(122, 2, 110, phases=phases)
    job.event(130, "node_released", "n2 is handed back to Slurm", node="n2")
    job.steps(123, 111, 188)
    job.kill(200.7)
    phases = {"halt": 0.5, "transfer": 0.25, "prepare": 2.5, "restore": 0.25, "reconnect": 0.5}
    job.recover(204.5, 4, 187, 1, phases=phases)
    job.steps(205.5, 188, 282)
    job.event(310, "node_lost", "n3 is lost: it is silent", node="n3", ranks=NODES["n2"], struck_at=300)
    job.recover(315, 5, 282, 0, to=["n4"], phases={"halt": 1, "transfer": 1, "prepare": 2, "reconnect": 1})
    job.steps(316, 283, 366)
    job.end(400)
    return job


def torchpass(capsys, *arguments, status=0, squeue=NO_SLURM):
    """Returns what it has printed: its errors, if it is to fail. `squeue` is its answers, or its error."""
    with (
        mock.patch.object(commands, "table", side_effect=squeue),
        mock.patch.object(sys, "argv", ["torchpass", *map(str, arguments)]),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    printed = capsys.readouterr()
    assert ended.value.code == status, printed.err
    return printed.err if status else printed.out


def picked(entry, *names):
    """Fields by their names, less any `_seconds`."""
    return tuple(entry[name] if name in entry else entry[f"{name}_seconds"] for name in names)


def publish_status(state_dir, job=None, id=None, **changes):
    """As the coordinator of `job` would have just now. Its id defaults to the directory's name."""
    job, now = job or job_with(), time.time()
    known = {"job": id or state_dir.name, "coordinator": "n1", "phase": "training", "stale_after": 600.0}
    pace = {"step": 4120, "step_began": now, "steps_per_second": 0.25}
    view = {
        "nodes": survivability.nodes_of(job),
        "survives": survivability.survivability_of(job, REQUEUEABLE),
    }
    status = Status(**({"coordinating_since": EPOCH, "time": now} | known | pace | view | changes))
    write_status(state_dir, status)
    return status
