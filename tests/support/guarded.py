"""Real processes under the write guard, without torch, that run the code which a test sends them."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

from torchpass_hpc.wire import guard_library

_PROGRAM = """
import json, os, shutil, subprocess, sys, traceback
from pathlib import Path
from torchpass_hpc import guard
from torchpass_hpc.setup import process

process.begin(is_early=False)
guard.begin(process.journal())
guard.keep_notes_in(int(sys.argv[1]))
answers = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)
for line in sys.stdin:
    scope = globals() | {"result": None} if "scope" not in globals() else scope
    try:
        exec(compile(json.loads(line), "/script.py", "exec"), scope)
        print(json.dumps([None, scope.pop("result", None)]), file=answers)
    except BaseException:
        print(json.dumps([traceback.format_exc(), None]), file=answers)
"""


class Process:
    def __init__(self, job, rank, origin, variables):
        self.job = job
        self.process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, str(notes := job.memory(rank))],
            pass_fds=[notes],
            cwd=job.folder,
            env=os.environ
            | {"LD_PRELOAD": str(guard_library.build()), "RANK": str(rank), "TMPDIR": str(job.temporary)}
            | {"TORCHPASS_SETUP_DIR": str(job.setup), "TORCHPASS_START": f"{origin} {job.run}"}
            | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __call__(self, code):
        """Returns what the code has assigned to `result`."""
        print(json.dumps(textwrap.dedent(code)), file=self.process.stdin, flush=True)
        error, result = json.loads(self.process.stdout.readline())
        assert not error, error
        return result

    def snapshot(self, step, retained=None):
        """Returns what a rollback to it needs."""
        code = "guard.end_setup(); result = repr((guard.flush(), guard.capture(False)))"
        return step, self(f"{code}; guard.mark((0, {step}), {retained and (0, retained[0])}, {step})")

    def park(self):
        self("guard.park()")

    def roll_back(self, snapshot):
        """Returns the obstacle."""
        step, saved = snapshot
        self("guard.end_setup()")
        return self(f"result = guard.roll_back((0, {step}), {self.job.attempt}, lambda: None, {saved}[1])")

    def restore(self, snapshot):
        obstacle = self.roll_back(snapshot)
        assert not obstacle, obstacle
        self(f"guard.go_on({snapshot[1]}[0]); guard.mark((0, {snapshot[0]}), None, {snapshot[0]})")

    def kill(self):
        self.process.kill()
        self.process.communicate()

    def end(self):
        self.process.communicate()
        assert self.process.returncode == 0


class Job:
    def __init__(self, root, state=None):
        self.folder, self.temporary = root / "job", root / "tmp"
        self.setup = (state or root / "state") / "launch" / "setup"
        for each in (self.folder, self.temporary, self.setup):
            each.mkdir(parents=True)
        self.attempt, self.run = 1, "first"
        self._processes, self._memory = [], {}

    def memory(self, rank):
        """What an agent keeps for the rank."""
        if rank not in self._memory:
            self._memory[rank] = os.memfd_create("notes")
        return self._memory[rank]

    def lose_node(self):
        self.close()

    def requeue(self):
        self.close()
        self.run += "+"

    def resume(self):
        self.requeue()
        self.setup = shutil.copytree(self.setup, self.setup.parent.with_name(self.run) / "setup")

    def start(self, origin="fresh", rank=0, **variables):
        if origin == "fresh" and rank in self._memory:
            os.close(self._memory.pop(rank))
        self._processes.append(Process(self, rank, origin, variables))
        return self._processes[-1]

    def tree(self):
        return tree(self.folder)

    def close(self):
        for each in self._processes:
            if each.process.poll() is None:
                each.kill()
        while self._memory:
            os.close(self._memory.popitem()[1])


def output_of(run):
    """What a script has left in `out`, with the numbers and secrets in its names left out."""
    found = tree(run.directory / "out").items()
    return sorted((re.sub("[0-9a-f]{16}|[0-9]{2,}", "*", name), content or b"") for name, content in found)


def tree(folder: Path):
    def content(path):
        return os.readlink(path) if path.is_symlink() else None if path.is_dir() else path.read_bytes()

    return {str(each.relative_to(folder)): content(each) for each in folder.rglob("*")}
