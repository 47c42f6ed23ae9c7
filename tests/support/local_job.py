"""Runs torchpass-run and torchrun on this machine."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from support.training import SNAPSHOT_EVERY, Results, events
from support.waiting import wait_until

BIN = Path(sys.executable).parent


def clean_environment(home, **variables):
    """Without what would make a launcher think itself in a Slurm job, or leave links in the real home."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SLURM", "PET_", "TORCHPASS_", "TORCHELASTIC_", "OMP_"))
    }
    own = {"XDG_STATE_HOME": str(home / "xdg"), "TMPDIR": str(home), "GLOO_SOCKET_IFNAME": "lo"}
    return inherited | own | SNAPSHOT_EVERY | {"PATH": f"{BIN}:{os.environ['PATH']}"} | variables


def site_settings(directory, **sections):
    (directory / "site.yaml").write_text(json.dumps(sections))
    return {"TORCHPASS_CONFIG": str(directory / "site.yaml")}


def _command(program):
    """An environment that borrows its torch from another has no torchrun of its own."""
    is_borrowed = program == "torchrun" and not (BIN / program).exists()
    return [sys.executable, "-m", "torch.distributed.run"] if is_borrowed else [BIN / program]


class Launch:
    """One launcher in the background, with its output in files."""

    def __init__(self, directory, program, *arguments, env=None, name="launcher", cgroup=None):
        self.directory = Path(directory)
        self.directory.mkdir(exist_ok=True)
        self.env = clean_environment(self.directory, **(env or {}))
        self._stdout, self._stderr = self.directory / f"{name}.out", self.directory / f"{name}.err"
        with open(self._stdout, "w") as stdout, open(self._stderr, "w") as stderr:
            self.process = subprocess.Popen(
                [*_command(program), *map(str, arguments)],
                cwd=self.directory,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                preexec_fn=cgroup and cgroup.enter,
            )

    @property
    def stdout(self):
        return self._stdout.read_text(errors="replace")

    @property
    def stderr(self):
        return self._stderr.read_text(errors="replace")

    @property
    def state_dir(self):
        (found,) = (self.directory / ".torchpass").iterdir()
        return found

    def events(self, name=None):
        return [event for found in self.directory.glob(".torchpass/*") for event in events(found, name)]

    def wait(self, timeout=180):
        return self.process.wait(timeout)

    def wait_for(self, predicate, what, timeout=120):
        __tracebackhide__ = True

        def check():
            has_ended = self.process.poll() is not None
            value = predicate()
            assert value or not has_ended, f"the launcher ended while waiting for {what}\n{self.stderr}"
            return value

        return wait_until(check, what, timeout)

    def torchpass(self, *arguments):
        command = [BIN / "torchpass", *arguments]
        return subprocess.run(
            command, cwd=self.directory, env=self.env, capture_output=True, text=True, timeout=180
        )

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def kill(self):
        if self.process.poll() is None:
            for process in [psutil.Process(self.process.pid), *self.descendants()]:
                with suppress(psutil.Error):
                    process.kill()
            self.process.wait()


class Training(Launch):
    """One of tests/scripts under `torchpass-run --standalone`."""

    def __init__(
        self, directory, script, features, holds, nodes, nproc, spares, options=(), env=None, cgroup=None
    ):
        self.results = Results(directory)
        self.world_size = nodes * nproc
        self._hold = 0
        layout = ["--standalone", "--nnodes", nodes, "--spares", spares, "--nproc-per-node", nproc]
        variables = self.results.environment(features, holds) | {"OMP_NUM_THREADS": "1"} | (env or {})
        super().__init__(directory, "torchpass-run", *layout, *options, script, env=variables, cgroup=cgroup)

    def wait_until_held(self):
        self.wait_for(lambda: self.results.is_held(self._hold, self.world_size), "the ranks to be held")

    def let_go(self):
        self.results.let_go(self._hold)
        self._hold += 1

    def migrate(self, *arguments):
        """At the next step in `holds`. Returns what the command did."""
        self.wait_until_held()
        done = self.torchpass("migrate", *arguments)
        self.let_go()
        return done
