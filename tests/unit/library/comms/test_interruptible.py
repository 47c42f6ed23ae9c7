"""A gloo operation whose message is cut in the middle never ends, and the script can still walk away."""

import subprocess
import sys

from support.local_job import clean_environment

# Both ranks are threads of one process, which cuts their connection once a message has begun to arrive.
SCRIPT = """
import os, threading
from datetime import timedelta
import torch, torch.distributed as dist
from torchpass_hpc.comms import gloo, intercept
from torchpass_hpc.comms.interruptible import InterruptibleCollectives

def connect(rank):
    backends[rank] = gloo.connect(store, "link", [0, 1], rank, timedelta(hours=1))

def cut_short(issue, wait):
    peer = threading.Thread(target=connect, args=(1,))
    peer.start(), connect(0), peer.join()
    messages = [torch.full((256 << 20,), rank, dtype=torch.uint8) for rank in (0, 1)]
    abandoning = InterruptibleCollectives()
    call = intercept.Call("recv_", {"tensors": messages[:1]}, lambda: issue(backends[0], messages[0]))
    works = [abandoning(call), issue(backends[1], messages[1])]
    while not messages[0][0]:
        pass
    gloo.shut_down_sockets()
    threading.Thread(target=abandoning.give_up).start()
    try:
        wait(works[0])
    except RuntimeError as error:
        print("abandoned" in str(error), bool(messages[0][-1]), flush=True)
    kept.append((works, dict(backends)))

def send_or_receive(own, data):
    return (own.send if own.rank() else own.recv)([data], 1 - own.rank(), 0)

backends, kept = {}, []
store = dist.HashStore()
cut_short(send_or_receive, lambda work: work.wait())
store = dist.HashStore()
cut_short(lambda own, data: own.broadcast(data, 1), lambda work: work.get_future().wait())
os._exit(0)
"""


def test_a_wait_and_a_future_end_with_an_error(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        env=clean_environment(tmp_path),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.stdout == "True False\n" * 2, done.stderr
