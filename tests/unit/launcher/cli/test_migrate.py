"""`torchpass migrate` waits for as long as a move takes, but not for a node that has gone."""

import subprocess
import sys

import pytest

ISOLATED = ["unshare", "--map-root-user", "--net"]
PROGRAM = """
import asyncio, pathlib, subprocess, sys
from torchpass_hpc.wire.messages import Address
from torchpass_launcher.cli import migrate
from torchpass_launcher.network import addresses, connection
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.statedir.run_dir import RunDir

async def vanish(peer):
    await peer.receive(p.Migrate)
    subprocess.run(["ip", "link", "set", "lo", "down"], check=True)
    await asyncio.Event().wait()

async def main():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    run, listener = RunDir(pathlib.Path(sys.argv[1]), "key"), addresses.listen(loopback_only=True)
    run.create()
    run.claim(p.Claim(0, "n1", (Address(*listener.getsockname()),)))
    serving = asyncio.create_task(connection.serve(listener, run.secret(), vanish))
    migrate._LONGEST_SILENCE, migrate._HAND_OVER_TIME = 1.0, 0.0
    print(await migrate.request_move(run, p.Migrate("n1", None)))

asyncio.run(main())
"""


def test_a_request_ends_when_the_coordinators_node_vanishes(tmp_path):
    if subprocess.run(["env", *ISOLATED, "ip", "link"], capture_output=True).returncode:
        pytest.skip("needs ip, and a network namespace")
    command = [*ISOLATED, sys.executable, "-c", PROGRAM, tmp_path]
    assert "status=1, reason='the job does not answer" in subprocess.check_output(
        command, text=True, timeout=30
    )
