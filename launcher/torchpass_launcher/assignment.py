"""What an agent is told, or works out, before it starts."""

import zlib
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from torchpass_hpc.wire.messages import Address
from torchpass_launcher.config.settings import Settings
from torchpass_launcher.protocol.scheduler import SpareJob
from torchpass_launcher.statedir.launch_dir import LaunchDir
from torchpass_launcher.statedir.run_dir import RunDir

VARIABLE = "TORCHPASS_ASSIGNMENT"
"""How the launcher passes it to its agents. Unlike arguments, it is hidden from other users."""

_Names = tuple[tuple[str, ...] | None, tuple[str, ...] | None]
"""The nodes, and the watched ones if those are others."""


class HeldGpus(msgspec.Struct, frozen=True):
    by_hostlist: dict[str, int] = {}
    were_asked_for: bool = True
    """An --exclusive job also holds GPUs that it has not asked for. Its steps get none of those."""


class Assignment(msgspec.Struct, frozen=True, kw_only=True):
    """An agent's configuration: the job, its nodes and settings, and the way to its launcher."""

    job_id: str
    run_id: str
    """torchrun's name for the run, which workers see."""
    state_dir: str
    run_key: str
    settings: Settings
    scheduler: Literal["slurm", "local", "hosts"]
    """Who owns the nodes: Slurm, this machine's launcher, or users who start a launcher on each host."""
    slots: int
    nodes: tuple[str, ...] | None
    watched: tuple[str, ...] = ()
    """The nodes to ask Slurm about. "hosts" has them too, where each launcher is a step of one job."""
    node: str = ""
    """Empty where Slurm names it."""
    node_rank: int | None = None
    spare_gpus: int = 0
    held_gpus: HeldGpus = msgspec.field(default_factory=HeldGpus)
    requeues: int = 0
    planned_requeues: int = 0
    """Those of the requeues that the job has made while it was healthy."""
    chained: int = 0
    """Those of the planned ones that were for --chain."""
    chain: int = 0
    is_long_run: bool = False
    """With --chain or --resume auto."""
    is_finished: bool = False
    """Whether an earlier run has finished this training, so that the script is not to run."""
    resume_dir: str = ""
    """The state directory that --resume leads to."""
    launch: str = ""
    """Names this call of torchpass-run over the job's requeues. Empty until it has been chosen."""
    seed: int = 0
    launcher: tuple[Address, ...] = ()
    """Empty where no launcher stands above the agents."""
    secret: bytes = b""
    endpoint: str | None = None
    """The host at which the first coordinator is, if the user has named one."""
    spare_job: SpareJob | None = None
    """The job in which this agent runs, if that is not the main one."""
    problem: str = ""
    """Bad input that only this node can see. It tells the coordinator, so that all nodes end."""
    packed_names: bytes = b""
    """In the variable, this stands for `nodes` and `watched`."""

    def pack(self) -> str:
        """For the variable, to which Linux allows 128 kB."""
        names: _Names = self.nodes, None if self.watched == self.nodes else self.watched
        packed = zlib.compress(msgspec.json.encode(names))
        return msgspec.json.encode(replace(self, nodes=None, watched=(), packed_names=packed)).decode()

    def unpacked(self) -> "Assignment":
        if not self.packed_names:
            return self
        nodes, watched = msgspec.json.decode(zlib.decompress(self.packed_names), type=_Names)
        return replace(
            self, nodes=nodes, watched=(nodes or ()) if watched is None else watched, packed_names=b""
        )

    @property
    def run_dir(self) -> RunDir:
        return RunDir(Path(self.state_dir), self.run_key)

    @property
    def launch_dir(self) -> LaunchDir:
        return LaunchDir(Path(self.state_dir), self.launch)

    def worker_variables(self) -> dict[str, str]:
        return {"TORCHPASS_SETUP_DIR": str(self.launch_dir.setup), "TORCHPASS_SEED": str(self.seed)}

    @property
    def has_queue(self) -> bool:
        """Whether the job asks Slurm for more spares."""
        spares = self.settings.spares
        return self.scheduler == "slurm" and spares.partition is not None and spares.max != 0
