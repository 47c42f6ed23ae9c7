"""A real fork server behind blocking calls, and the torchrun to compare it with."""

import asyncio
import os
import shutil
import subprocess
import sys
from textwrap import dedent

import pytest

from support.waiting import wait_until
from torchpass_launcher.config.command_line import CommandLine, parse
from torchpass_launcher.forkserver.client import ForkServer
from torchpass_launcher.forkserver.messages import Placement

BASE_ENV = {"PATH": os.environ["PATH"], "LANG": "C.UTF-8", "GLOO_SOCKET_IFNAME": "lo"}
if "PYTHONPATH" in os.environ:
    BASE_ENV["PYTHONPATH"] = os.environ["PYTHONPATH"]


class Node:
    """A fork server behind blocking calls, with the working directory and the logs in `directory`."""

    def __init__(self, directory, command, env=()):
        self.directory = directory
        self.env = {**BASE_ENV, "TMPDIR": str(directory), **dict(env)}
        self.exits, self.notices, self.losses = [], [], []
        self.attempt = -1
        self.loop = asyncio.new_event_loop()
        if not isinstance(command, CommandLine):
            command = parse(command.split(), self.env)
        callbacks = (self.exits.append, lambda: self.losses.append(True), self.notices.append)
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(directory)
            try:
                self.server = self.call(ForkServer.start(command, "job", self.env, *callbacks))
            except BaseException:
                self.loop.close()
                raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.call(self.server.close())
        self.loop.close()

    def call(self, coroutine):
        return self.loop.run_until_complete(coroutine)

    def wait(self, predicate, what):
        return wait_until(lambda: self.call(asyncio.sleep(0.01)) or predicate(), what, interval=0)

    def start(self, ranks=(0,), port=1, again=False, first_rank=0, **env):
        self.attempt += not again
        nproc = self.server.torchrun.nproc
        placement = Placement(0, 1, first_rank, nproc, nproc, "127.0.0.1", port, self.attempt)
        return self.call(self.server.start_workers(placement, dict.fromkeys(ranks, env)))

    def stop(self, signum=0, grace=120, ranks=None):
        """The statuses of the workers that have ended since the last stop, by local rank."""
        self.call(self.server.stop_workers(signum, grace, ranks))
        self.last_exits = self.exits[:]
        self.exits.clear()
        return {exit.local_rank: exit.status for exit in self.last_exits}

    def run(self, ranks=(0,), **options):
        self.start(ranks, **options)
        return self.stop()

    def log(self, name="stdout.log", rank=0):
        (path,) = self.directory.glob(f"**/job_*/attempt_{self.attempt}/{rank}/{name}")
        return path.read_text()

    def write(self, source, name="train.py"):
        write(self.directory, source, name)


def write(directory, source, name="train.py"):
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(dedent(source))
    return path


def torchrun(directory, line, env):
    command = [sys.executable, "-c", "from torch.distributed.run import main; main()", *line.split()]
    # torchrun's own store listens on every interface.
    return in_own_network(command, cwd=directory, env=env)


def in_own_network(command, **options):
    isolate = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("ip") or subprocess.run([*isolate, "true"], capture_output=True).returncode:
        pytest.skip("needs iproute2 and unprivileged network namespaces")
    shell = ["sh", "-ec", 'ip link set lo up; exec "$@"', "sh"]
    return subprocess.run([*isolate, *shell, *command], capture_output=True, text=True, **options)
