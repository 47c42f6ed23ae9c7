"""What a measurement is given: a cluster, and how much to run."""

import dataclasses
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from benchmarks.systems import PEERS
from support.slurm_cluster import Cluster

Case = TypeVar("Case")

ENDLESS = 1_000_000
"""Steps, of a job that is ended from outside."""

# Jobs that take turns are all up at once, and may be more than a node has CPUs.
_SLURM_CONF = """\
SelectTypeParameters=CR_CPU
SlurmdTimeout=300
PartitionName=shared Nodes=ALL Default=YES MaxTime=INFINITE OverSubscribe=FORCE"""


@dataclass(frozen=True)
class Workload:
    steps: int
    layout: str = "ddp"
    width: int = 256
    layers: int = 4
    tokens: int = 8 * 128
    save_every: int = 0
    takes_turns: int = 0
    history: int = 0
    is_toy: bool = False

    @property
    def arguments(self) -> str:
        given = {name: value for name, value in vars(self).items() if name != "is_toy"}
        return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in given.items())


@dataclass
class Bench:
    cluster: Cluster
    repeats: int
    is_toy: bool
    under: Sequence[str] = ()
    """The contestants of the rows on step time, in place of each row's own."""

    def workload(self, steps: int, **settings: object) -> Workload:
        workload = Workload(steps, **settings)
        return dataclasses.replace(workload, is_toy=True, **_toy(workload)) if self.is_toy else workload


def _toy(workload: Workload) -> dict[str, int]:
    return {"width": min(64, workload.width // 4), "layers": min(8, workload.layers)}


@contextmanager
def new_cluster() -> Iterator[Cluster]:
    """Its hosts have a network of their own, with no way out."""
    with tempfile.TemporaryDirectory() as directory:
        exposed = [PEERS] if PEERS.exists() else []
        with Cluster(directory, 3, _SLURM_CONF, exposed) as cluster:
            yield cluster


def interleaved(cases: Sequence[Case], rounds: int) -> Iterator[tuple[int, Case]]:
    """Every case once in each round, in an order that rotates."""
    for number in range(rounds):
        first = number % len(cases)
        yield from ((number, case) for case in (*cases[first:], *cases[:first]))
