"""What counts as work in a process that is near its end."""

import os
import socket
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

from support.waiting import wait_until
from torchpass_launcher.agent.workers.activity import measure

CHILD = """
import socket, sys, time
connection = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
for line in sys.stdin:
    exec(line)
"""


@pytest.mark.parametrize(
    ("code", "is_store", "is_work"),
    [
        ("connection.send(b'part')", False, True),
        ("connection.send(b'poll')", True, False),
        ("open('/dev/null', 'wb', 0).write(b'.'); connection.send(b'done')", True, True),
        ("while time.process_time() < 1: pass\0connection.send(b'done')", True, True),
    ],
    ids=["an upload", "torch's store", "a write", "computing"],
)
def test_the_work_of_a_descendant_is_seen(code, is_store, is_work):
    with closing(socket.create_server(("127.0.0.1", 0))) as server:
        port = server.getsockname()[1]
        command = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-Sc", CHILD, str(port)]
        with subprocess.Popen(command, stdin=subprocess.PIPE) as shell, server.accept()[0] as peer:
            (child,) = psutil.Process(shell.pid).children()
            wait_until(lambda: child.status() == psutil.STATUS_SLEEPING, "the child to wait")
            before = measure(shell.pid, port if is_store else 0)
            time.sleep(0.05)  # The kernel's times of a connection are coarse.
            os.write(shell.stdin.fileno(), code.replace("\0", "\n").encode() + b"\n")
            peer.recv(4)
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            after = measure(shell.pid, port if is_store else 0)

    assert after.shows_work_since(before, seconds=10) == is_work
    assert after.awaits_reply == (not is_store)
