"""One job: its clock, its nodes and its state directory."""

import dataclasses
import heapq
import itertools
from dataclasses import dataclass

from msgspec.structs import replace

from simulation.model.agent import Agent
from simulation.model.invariants import Invariants
from simulation.model.network import Network
from simulation.model.queue import Queue
from simulation.model.scheduler import Scheduler
from simulation.model.transcript import Transcript
from torchpass_launcher.config.settings import (
    HealthRule,
    HealthSettings,
    LaunchSettings,
    MoveSettings,
    RecoverySettings,
    Settings,
    SlurmSettings,
    SparesSettings,
    TransferSettings,
)
from torchpass_launcher.coordinator.job import JobSpec
from torchpass_launcher.protocol import messages as p

_SETTINGS = Settings(
    slurm=SlurmSettings(poll_interval=2.0),
    spares=SparesSettings(partition="spare", wait=60.0),
    launch=LaunchSettings(join_timeout=60.0),
    move=MoveSettings(prepare_timeout=120.0, pause_timeout=90.0, retry_interval=4.0),
)
_LONGEST_RUN = 600.0


@dataclass(frozen=True)
class Shape:
    slots: int = 2
    spares: int = 1
    nproc: int = 1
    steps: int = 10
    script: str = "live"
    """Its protection, or "unprotected"."""
    setup: str = ""
    """With "waits", it does not end unless all ranks run it."""
    max_restarts: int = 0
    cold_restart: str = "auto"
    resumes: bool = False
    """Whether its set-up loads a checkpoint of its own, which it has from its first step on."""
    can_requeue: bool = True
    no_kill: bool = True
    on_demand: bool = False
    has_blocks: bool = False
    """Whether each of `switches` is a block."""
    batch_host: str = ""
    stalled: str = ""
    """Why the job's requeues have brought no progress."""
    resume_from: int = 0
    stored: str = ""
    """What is wrong with the snapshot that it resumes from: "damaged", "passed_over" or "missing"."""
    time_limit: int = 0
    chain: int = 0
    chained: int = 0
    disk_delay: float = 0.02
    switches: str = ""
    """A letter for each node."""
    log_only: bool = False
    stragglers: str = "log"
    queue_time: int = 0
    """The longest that a spare job takes to start. With 0 the job asks for none."""
    budget: int = 0
    """The interval, in steps, that the cost of a snapshot allows. With 0 each step waits for its own."""
    crossing: float = 0.0
    """With a budget: the longest that a copy takes to reach the backup peer."""
    replicas: bool = False
    """With a budget: whether all ranks have the same weights, and take small snapshots."""
    shards: bool = False
    """With replicas: whether only the ranks of one node have the same."""
    fabric: int = 0
    """The least size of a piece that goes over it. A rank-local state has 1000 bytes, and a slice 2000."""
    fabric_choice: str = "always"
    write: tuple[int, ...] = ()
    """A rank, and the step in which the script changes the weights on that rank alone."""
    nccl: bool = False
    """Whether an abort gives garbage to the ranks that still train."""


class World:
    def __init__(self, shape, random=None):
        """With no source of randomness, every delay is half of its limit."""
        names = tuple(f"n{number + 1}" for number in range(shape.slots + shape.spares))
        self.shape = shape
        policy = (HealthRule("straggler", shape.stragglers, sustain=3.0),)
        self.settings = replace(_SETTINGS, health=HealthSettings(0.5, (), policy, bool(shape.log_only)))
        self.settings = replace(self.settings, recovery=RecoverySettings(cold_restart=shape.cold_restart))
        spares = replace(self.settings.spares, on_demand=bool(shape.on_demand))
        self.settings = replace(self.settings, spares=spares)
        if shape.fabric:
            transfer = TransferSettings(fabric=shape.fabric_choice, fabric_min_size=shape.fabric)
            self.settings = replace(self.settings, transfer=transfer)
        resume = "requeued" if shape.resume_from else ""
        self.spec = JobSpec(
            "7", shape.slots, names, self.settings, int(bool(resume)), resume, "state", bool(shape.queue_time)
        )
        self.spec = dataclasses.replace(self.spec, has_trained=shape.stored == "missing")
        self.spec = dataclasses.replace(self.spec, chain=shape.chain, chained=shape.chained)
        self.spec = dataclasses.replace(self.spec, stalled=shape.stalled)
        self.now = 0.0
        self.ending = None
        self.claims = [p.Claim(0, names[0], ())]
        self.votes = {}
        self.groups = {}
        self.entered = {}
        self.curses = []
        self.faults = []
        self.tripwires = []
        self.transcript = Transcript(self)
        self.network = Network(self)
        self.scheduler = Scheduler(self)
        self.queue = Queue(self)
        self.invariants = Invariants(self)
        self.agents = {name: Agent(self, name) for name in names}
        self._draw = random.random if random else lambda: 0.5
        self._agenda = []
        self._order = itertools.count()
        for agent in self.agents.values():
            agent.follow(self.claims[0])
            self.after(self.delay(1.0), agent.pulse)

    def delay(self, limit=0.02):
        return limit * self._draw()

    def after(self, seconds, call, *arguments):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), call, arguments))

    def run(self, seconds=None):
        """With no time given, to the end."""
        agenda, until = self._agenda, self.now + seconds if seconds else _LONGEST_RUN
        while agenda and not self.ending and agenda[0][0] <= until:
            self.now, _, call, arguments = heapq.heappop(agenda)
            call(*arguments)
        if seconds:
            self.now = until
        else:
            assert self.ending or not agenda, "the job does not end"
            self.invariants.on_end()

    def claim(self, claim):
        """The exclusive create."""
        if is_first := claim.term == len(self.claims):
            self.transcript.add(claim.node, claim)
            self.claims.append(claim)
        return is_first

    def trip(self, message):
        """Sets off a fault that waits for the delivery of some number of messages, or of one kind."""
        if self.tripwires:
            wire = self.tripwires[0]
            wire.count -= wire.kind in ("", type(message).__name__)
            if not wire.count:
                self.tripwires.pop(0).call()

    def join_group(self, worker):
        worker.has_communicators = self.shape.nccl and self.shape.script == "live"
        self.groups.setdefault(worker.group, []).append(worker)

    def is_cursed(self, worker):
        return any(
            worker.rank == rank and worker.step >= step and node in ("", worker.supervisor.name)
            for rank, step, node in self.curses
        )

    @property
    def role(self):
        """That of the latest claim's node, if it is at work."""
        role = self.agents[self.claims[-1].node].role
        return role if role and not role.is_over else None
