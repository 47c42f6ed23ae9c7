"""Answers in the place of Slurm's commands, for a cluster of any size, and counts them."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from unittest import mock

from torchpass_launcher.protocol.scheduler import SchedulerError
from torchpass_launcher.scheduler import commands, node_states, slurm


class Slurm:
    def __init__(self, job_id: str, nodes: Sequence[str]) -> None:
        self.draining: set[str] = set()
        self.commands: Counter[str] = Counter()
        self._nodes = nodes
        self._job = {
            "JobID": job_id,
            "NodeList": ",".join(nodes),
            "BatchHost": nodes[-1],
            "BatchFlag": "0",
            "State": "RUNNING",
            "RestartCnt": "0",
            "Reason": "None",
            "Comment": "(null)",
        }

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """Nothing reaches a real Slurm meanwhile, even inside a batch job."""
        with (
            mock.patch.object(commands, "run", self._run),
            mock.patch.object(node_states, "pyslurm_version", lambda: None),
            mock.patch.object(slurm.Slurm, "lacks_no_kill", lambda _: False),
            mock.patch.dict(os.environ, ENVIRONMENT=""),
        ):
            yield

    def _run(self, command: list[str], **_: object) -> str:
        self.commands[command[0]] += 1
        match command:
            case ["sinfo", *_]:
                states = (
                    "mixed+drain|fan" if node in self.draining else "mixed|none" for node in self._nodes
                )
                return "".join(
                    f"{node}|{state}\x1e\n" for node, state in zip(self._nodes, states, strict=True)
                )
            case ["squeue", *_, layout]:
                columns = (each.partition(":")[0] for each in layout.removeprefix("--Format=").split(","))
                return "|".join(self._job.get(column, "N/A") for column in columns) + "\x1e\n"
            case ["scontrol", "update", _, change]:
                field, _, value = change.partition("=")
                self._job[{"nodelist": "NodeList", "comment": "Comment"}[field]] = value
                return ""
            case ["scontrol", *_, "reservation"]:
                return "No reservations in the system\n"
        raise SchedulerError(f"the stand-in does not know {command}")
