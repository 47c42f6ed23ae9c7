"""What a spare job needs to start an agent like the others. It is kept out of Slurm's record."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

import msgspec

from torchpass_launcher.assignment import Assignment
from torchpass_launcher.statedir.run_dir import RunDir

_SLURMS = ("SLURM_", "SLURMD_")
_OF_THE_NODE = (
    *("SLURMD_", "SLURM_CONF", "SLURM_CPU_BIND", "SLURM_MEM_BIND", "SLURM_TASK_PID", "SLURM_TOPOLOGY_"),
    *("SLURM_JOB_GPUS", "SLURM_STEP_GPUS"),
)


class Recipe(msgspec.Struct, frozen=True):
    """Words are bytes, since neither arguments nor variables need be UTF-8."""

    assignment: Assignment
    _python: bytes
    _directory: bytes
    _step: tuple[bytes, ...]
    _variables: tuple[bytes, ...]

    @classmethod
    def store(cls, run: RunDir, assignment: Assignment, step: Sequence[str]) -> None:
        """As this process runs. `step` is the end of srun's command line. The first to store one wins."""
        here = os.fsencode(sys.executable), os.getcwdb()
        recipe = cls(assignment, *here, tuple(map(os.fsencode, step)), _pack(os.environ))
        with suppress(OSError):  # The first submission will say so.
            run.keep("recipe", recipe)

    @classmethod
    def read(cls, run: RunDir) -> "Recipe | None":
        return run.kept("recipe", cls)

    @property
    def python(self) -> str:
        return os.fsdecode(self._python)

    @property
    def directory(self) -> str:
        return os.fsdecode(self._directory)

    @property
    def step(self) -> list[str]:
        return list(map(os.fsdecode, self._step))

    @property
    def environment(self) -> dict[str, str]:
        return _unpack(self._variables)

    def environment_in(self, spare_job: Mapping[str, str]) -> dict[str, str]:
        """For srun, which has to see the spare job as its own."""
        env = {name: value for name, value in self.environment.items() if not name.startswith(_SLURMS)}
        return env | {name: value for name, value in spare_job.items() if name.startswith(_SLURMS)}


def store_identity(run: RunDir) -> None:
    """In an agent of the main job: what Slurm has told it of the job and the step."""
    with suppress(OSError):
        run.keep("identity", _pack({name: text for name, text in os.environ.items() if _is_identity(name)}))


def assume_identity(run: RunDir) -> bool:
    """In a spare job's agent. A script may size its work by these, or name its files."""
    if not (identity := run.kept("identity", tuple[bytes, ...])):
        return False
    for name in list(filter(_is_identity, os.environ)):
        del os.environ[name]
    os.environ.update(_unpack(identity))
    return True


def _is_identity(name: str) -> bool:
    return name == "ENVIRONMENT" or (name.startswith(_SLURMS) and not name.startswith(_OF_THE_NODE))


def _pack(env: Mapping[str, str]) -> tuple[bytes, ...]:
    return tuple(os.fsencode(f"{name}={value}") for name, value in env.items())


def _unpack(variables: Sequence[bytes]) -> dict[str, str]:
    return dict(os.fsdecode(each).partition("=")[::2] for each in variables)
