"""What the agent and its fork server say to each other."""

from typing import Literal

import msgspec

from torchpass_hpc.wire.packets import Message


class Torchrun(msgspec.Struct, frozen=True):
    """The settings that the agent needs from torchrun's parser."""

    nproc: int
    max_restarts: int
    shutdown_timeout: float
    stop_signals: list[int]


class Placement(msgspec.Struct, frozen=True):
    """A node's place in the job."""

    group_rank: int
    group_world_size: int
    first_rank: int
    nproc: int
    world_size: int
    master_addr: str
    master_port: int
    restart_count: int


class WorkerExit(msgspec.Struct, frozen=True):
    local_rank: int
    pid: int
    status: int  # negative: killed by that signal


class Call(Message, frozen=True):
    """A request that is answered by one Reply with the same number."""

    number: int


class Configure(Call, frozen=True):
    """The first call. The script's arguments may not fit a packet, and end the server's own command line."""

    options: list[bytes]
    script: bytes
    argument_count: int
    nproc_per_node: str
    run_id: str
    accelerate_args: list[bytes] | None = None
    slurm_tasks: bool = False
    transparent: Literal["", "auto", "always"] = ""


class OpenStore(Call, frozen=True):
    loopback: bool
    preferred_port: int
    port_range: tuple[int, int] | None


class CloseStore(Call, frozen=True):
    port: int


class StartWorkers(Call, frozen=True):
    placement: Placement
    extra_env: dict[int, dict[str, str]]


class StopWorkers(Call, frozen=True):
    signum: int
    grace: float
    local_ranks: list[int] | None


class ReportFailure(Call, frozen=True):
    """Comes with a file to write the report to, since tracebacks may not fit a packet."""

    exits: list[WorkerExit]


class TakeSignal(Call, frozen=True):
    signum: int


class SignalWorkers(Message, frozen=True):
    signum: int
    local_ranks: list[int] | None
    group: bool


class Reply(Message, frozen=True):
    number: int
    error: str | None = None
    torchrun: Torchrun | None = None
    started_cold: str | None = None
    port: int = 0
    had_signal: bool = False
    pids: dict[int, int] = msgspec.field(default_factory=dict)


class Exited(Message, frozen=True):
    exit: WorkerExit


class Notice(Message, frozen=True):
    text: str


ToServer = (
    Configure
    | OpenStore
    | CloseStore
    | StartWorkers
    | StopWorkers
    | ReportFailure
    | TakeSignal
    | SignalWorkers
)
ToAgent = Reply | Exited | Notice


def one_line(text: str) -> str:
    """Text that can be encoded, whatever bytes a file name in it has."""
    return " ".join(text.encode(errors="replace").decode().splitlines())
