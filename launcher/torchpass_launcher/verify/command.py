"""`torchpass verify` from its arguments to its exit status."""

import json
import os
import sys
from contextlib import closing
from pathlib import Path

import msgspec

from torchpass_hpc.wire.rehearsal import Folder
from torchpass_launcher.errors import UsageError
from torchpass_launcher.verify import display, nodes
from torchpass_launcher.verify.job import Job, prepare, take_flags
from torchpass_launcher.verify.verdict import DEFAULT_STEPS, FAULTS, LEAST_STEPS, verify
from torchpass_launcher.verify.workspace import in_own_session, open_workspace, restore_after_kill

_FLAGS = {"steps": True, "json": False, "restore": True, "help": False}
_HELP = f"""\
usage: torchpass verify [--steps N] [--json] [torchpass-run's flags] SCRIPT [ARGS]

Runs the script without a fault, twice, and with a move, a killed worker, a lost node and a stop and resume.
Exits with 0 only if all came out the same. Your files are put back after each run.

options:
  --steps N      the optimizer's steps in each run (default {DEFAULT_STEPS})
  --json         print the result as JSON
  --restore DIR  only put the files back, after a verify that was killed before it could"""


def run(argv: list[str]) -> int:
    if argv[:1] == [nodes.ON_NODE]:
        nodes.restore_on_node(Folder(argv[1]))
        return 0
    flags, rest = take_flags(argv, _FLAGS)
    if "help" in flags or rest[:1] == ["-h"]:
        print(_HELP)
        return 0
    if "restore" in flags:
        return in_own_session(lambda: _restore(Path(flags["restore"])))
    if not rest:
        raise UsageError("no script to run. Use: torchpass verify [options] SCRIPT [arguments].")
    steps = flags.get("steps", str(DEFAULT_STEPS))
    if not steps.isdecimal() or int(steps) < LEAST_STEPS:
        raise UsageError(f"--steps is {steps!r}. Give a whole number, {LEAST_STEPS} or more.")
    job = prepare(rest, os.environ)
    return in_own_session(lambda: _verify(job, int(steps), "json" in flags))


def _restore(path: Path) -> int:
    restore_after_kill(path)
    print("Your files are back as they were.")
    return 0


def _verify(job: Job, steps: int, is_json: bool) -> int:
    with open_workspace(job.parent, job.place) as workspace:
        with closing(display.Progress(sys.stderr, len(FAULTS))) as progress:
            verdict, results = verify(workspace, job, steps, progress)
        for result in results.values():
            if verdict.failure and result.failure and result.latest("worker_failed"):
                display.show_log(result)
    print(json.dumps(msgspec.to_builtins(verdict), indent=2) if is_json else display.describe(verdict))
    return 0 if verdict.passed else 1
