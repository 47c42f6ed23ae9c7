"""The jobs whose snapshots are stored, and how to start one."""

import shutil
from pathlib import Path
from typing import NamedTuple

from support.local_job import Training

STORED = Path(__file__).resolve().parent
WORLD_SIZE = 2
STEP = 9
"""Where the snapshots are taken: in the middle of the second epoch."""


class Case(NamedTuple):
    script: str
    layout: str
    options: tuple[str, ...] = ()


CASES = {
    "library-ddp": Case("library.py", "ddp"),
    "library-fsdp2": Case("library.py", "fsdp2"),
    "library-with-transparent-flag": Case("library.py", "ddp", ("--transparent",)),
    "own-loop-ddp": Case("own_loop.py", "ddp"),
    "own-loop-fsdp2": Case("own_loop.py", "fsdp2"),
    "transparent-bars": Case("bars.py", "ddp", ("--transparent",)),
    "transparent-ddp": Case("plain.py", "ddp", ("--transparent",)),
    "transparent-fsdp2": Case("plain.py", "fsdp2", ("--transparent",)),
    "transparent-handed-over": Case("handed_over.py", "ddp", ("--transparent",)),
}


def start(case, directory, *options, holds=(), env=None):
    shutil.copytree(STORED / "scripts", directory, ignore=shutil.ignore_patterns("__pycache__"))
    # A snapshot's checksum of a source file is compared only if the file's path is the same, as it is when
    # a user resumes. This path is the same in every directory.
    script = f"/proc/self/cwd/{case.script}"
    env = {"TMPDIR": str(directory.parent)} | (env or {})  # A loader's socket must have a short path.
    return Training(directory, script, case.layout, holds, WORLD_SIZE, 1, 0, [*case.options, *options], env)
