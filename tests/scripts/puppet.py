"""Writes down how it was started and which signals it gets, and does as the test says. Needs no torch.

The test's orders are lines of Python in the file `orders<rank>.<restart count>`.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

OUT = Path(os.environ["TEST_OUT"])
RANK = os.environ["RANK"]


def note(kind, **values):
    line = json.dumps({"kind": kind, "pid": os.getpid(), **values}) + "\n"
    descriptor = os.open(OUT / f"rank{RANK}.jsonl", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.write(descriptor, line.encode())
    os.close(descriptor)


def on_signal(signum, _):
    note("signal", name=signal.Signals(signum).name)


for name in os.environ.get("TEST_HANDLES", "").split():
    signal.signal(signal.Signals[name], on_signal)
note("start", env=dict(os.environ), argv=sys.argv, name=__name__, cwd=os.getcwd())
orders = OUT / f"orders{RANK}.{os.environ['TORCHELASTIC_RESTART_COUNT']}"
while not orders.exists():
    time.sleep(0.02)
exec(orders.read_text())
