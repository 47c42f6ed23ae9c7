"""What an agent is told, or works out, before it starts."""

from typing import Literal

import msgspec

from torchpass_hpc.wire.messages import Address
from torchpass_launcher.config.settings import Settings
from torchpass_launcher.rendezvous.job import Plan
from torchpass_launcher.scheduler.interface import SpareJob

VARIABLE = "TORCHPASS_ASSIGNMENT"
"""How the launcher passes it to its agents. Unlike arguments, it is hidden from other users."""


class Assignment(msgspec.Struct, frozen=True, kw_only=True):
    job_id: str
    run_id: str
    """torchrun's name for the run, which workers see."""
    state_dir: str
    run_key: str
    settings: Settings
    scheduler: Literal["slurm", "local", "hosts"]
    """Who owns the nodes: Slurm, this machine's launcher, or users who start a launcher on each host."""
    seats: int
    nodes: tuple[str, ...] | None
    watched: tuple[str, ...] = ()
    """The nodes to ask Slurm about. "hosts" has them too, where each launcher is a step of one job."""
    node: str = ""
    """Empty where Slurm names it."""
    node_rank: int | None = None
    requeues: int = 0
    resumes: bool = False
    """Whether the user has asked for --resume."""
    launcher: tuple[Address, ...] = ()
    """Empty where no launcher stands above the agents."""
    secret: bytes = b""
    endpoint: str | None = None
    """The host at which the first coordinator is, if the user has named one."""
    spare_job: SpareJob | None = None
    """The job in which this agent runs, if that is not the main one."""

    @property
    def has_queue(self) -> bool:
        """Whether the job asks Slurm for more spares."""
        spares = self.settings.spares
        return self.scheduler == "slurm" and spares.partition is not None and spares.max != 0

    def plan(self) -> Plan:
        resume: Literal["", "asked", "requeued"] = (
            "requeued" if self.requeues else "asked" if self.resumes else ""
        )
        return Plan(
            self.job_id,
            self.seats,
            self.nodes,
            self.settings,
            self.requeues,
            resume,
            self.state_dir,
            self.has_queue,
        )
