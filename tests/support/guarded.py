"""Real processes under the write guard, without torch, that run the code which a test sends them."""

import json
import os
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
            [sys.executable, "-c", _PROGRAM],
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

    def snapshot(self, step):
        """Returns what a rollback to it needs."""
        return step, self(f"guard.end_setup(); result = guard.flush(); guard.mark((0, {step}))")

    def park(self):
        self("guard.park()")

    def restore(self, snapshot):
        step, offsets = snapshot
        self("guard.end_setup()")
        self(f"guard.roll_back((0, {step}), {self.job.attempt}, lambda: None); guard.go_on({offsets})")
        self(f"guard.mark((0, {step}))")

    def kill(self):
        self.process.kill()
        self.process.communicate()

    def end(self):
        self.process.communicate()
        assert self.process.returncode == 0


class Job:
    def __init__(self, root):
        self.folder, self.temporary = root / "job", root / "tmp"
        self.setup = root / "state" / "launch" / "setup"
        for each in (self.folder, self.temporary, self.setup):
            each.mkdir(parents=True)
        self.attempt, self.run = 1, "first"
        self._processes = []

    def start(self, origin="fresh", rank=0, **variables):
        self._processes.append(Process(self, rank, origin, variables))
        return self._processes[-1]

    def tree(self):
        return tree(self.folder)

    def close(self):
        for each in self._processes:
            if each.process.poll() is None:
                each.kill()


def tree(folder: Path):
    def content(path):
        return os.readlink(path) if path.is_symlink() else None if path.is_dir() else path.read_bytes()

    return {str(each.relative_to(folder)): content(each) for each in folder.rglob("*")}
