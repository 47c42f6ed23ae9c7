"""A snapshot that crosses a slow link with a deep queue leaves that queue short."""

import shutil
import subprocess
import sys
from contextlib import closing

import pytest

from support.hosts import Network
from support.local_job import clean_environment

RATE = 80_000

# It shapes the loopback of a network of its own, and prints the longest queue that it sees there.
SCRIPT = f"""
import asyncio, json, subprocess, sys
from support.loopback import SECRET, server
from torchpass_hpc.wire import shared_memory
from torchpass_launcher.network import transfer
from torchpass_launcher.network.connection import dial

def tc(words):
    return subprocess.run(["tc", *words.split()], check=True, capture_output=True).stdout

async def main(size):
    piece = transfer.SharedBuffer(shared_memory.create(), size)
    piece.touch()
    async with server(lambda connection: transfer.send(connection, piece)) as address:
        receiving, longest = asyncio.create_task(transfer.receive(await dial([address], SECRET))), 0
        while not receiving.done():
            longest = max(longest, json.loads(tc("-s -j qdisc show dev lo"))[0]["backlog"])
            await asyncio.wait([receiving], timeout=0.2)
    assert receiving.result().size == size
    print(longest)

subprocess.run("ip link set lo mtu 1500".split(), check=True)
tc("qdisc add dev lo root tbf rate {8 * RATE}bit burst 32k limit 8m")
asyncio.run(main(int(sys.argv[1])))
"""


@pytest.mark.parametrize(
    "size", [250_000, pytest.param(500_000, marks=pytest.mark.long)], ids=["on the event loop", "on a thread"]
)
def test_less_than_a_seconds_worth_is_queued(tmp_path, pytestconfig, size):
    if not shutil.which("tc"):
        pytest.skip("needs tc")
    with closing(Network(tmp_path)) as network:
        done = subprocess.run(
            [*network.add("n1").enter, sys.executable, "-c", SCRIPT, str(size)],
            env=clean_environment(tmp_path, PYTHONPATH=str(pytestconfig.rootpath / "tests")),
            capture_output=True,
            text=True,
            timeout=120,
        )
    assert done.returncode == 0, done.stderr
    assert 0 < int(done.stdout) < RATE
