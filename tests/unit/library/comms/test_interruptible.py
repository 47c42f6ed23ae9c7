"""A gloo operation whose message is cut in the middle never ends by itself, and is made to."""

import subprocess
import sys

from support.local_job import clean_environment
from torchpass_hpc.wire import guard_library

# Both ranks are threads of one process, which cuts their connection once a message has begun to arrive.
SCRIPT = """
import threading
from datetime import timedelta
import torch, torch.distributed as dist
from torchpass_hpc.comms import gloo, interruptible

def connect():
    def as_rank(rank):
        backends[rank] = gloo.connect(store, "link", [0, 1], rank, timedelta(hours=1))

    store, backends = dist.HashStore(), [None, None]
    peer = threading.Thread(target=as_rank, args=(1,))
    peer.start(), as_rank(0), peer.join()
    return backends

def cut_short(issue):
    backends = connect()
    messages = [torch.full((256 << 20,), rank, dtype=torch.uint8) for rank in (0, 1)]
    works = list(map(issue, backends, messages))
    while not messages[0][0]:
        pass
    gloo.shut_down_sockets()
    assert not messages[0][-1]
    return backends, works

def give_up_once_waiting():
    while not interruptible.is_waiting():
        pass
    interruptible.give_up()

def fails(wait):
    try:
        wait()
    except RuntimeError:
        return True

def send_or_receive(own, data):
    return (own.send if own.rank() else own.recv)([data], 1 - own.rank(), 0)

assert interruptible.install()
backends, works = cut_short(send_or_receive)
threading.Thread(target=give_up_once_waiting).start()
assert fails(works[0].wait), "a wait that is under way"
assert fails(works[1].wait), "one that begins later"
interruptible.resume()

backends, works = cut_short(lambda own, data: own.broadcast(data, 1))
give_up_once_waiting()
for backend, work in zip(backends, works):
    gloo._pass_barriers(backend)
    assert work.is_completed() and fails(work.get_future().wait)
assert not interruptible.is_waiting()
interruptible.resume()

backends, values = connect(), [torch.ones(1 << 20), torch.ones(1 << 20)]
for work in [backend.allreduce([value]) for backend, value in zip(backends, values)]:
    work.wait()
print(values[0].unique().item())
"""


def test_it_fails_and_new_backends_work(tmp_path):
    assert guard_library.build("comms")
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        env=clean_environment(tmp_path),
        capture_output=True,
        text=True,
        timeout=120,
    )
    # torch 2.10 prints a line for each connection.
    assert (done.stdout.splitlines()[-1:], done.returncode) == (["2.0"], 0), done.stderr
