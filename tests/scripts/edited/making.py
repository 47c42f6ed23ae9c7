"""A set-up that draws without seeds and reads its files, which the tests edit while it trains."""

import inspect
import os
import random
import secrets
import tempfile
import time
import uuid
from datetime import datetime
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
import torch.distributed as dist
import yaml

# The set-up has stand-ins for these, which must not upset the search for state.
KEPT = [open, np.random.seed, random.seed, time.time]


def draws():
    found = [random.random(), np.random.rand(), torch.rand(1, dtype=torch.float64).item()]
    found += [random.Random().random(), np.random.default_rng().random(), np.random.RandomState().rand()]
    random.seed()
    np.random.seed()
    found += [random.random(), np.random.rand(), torch.seed(), torch.Generator().seed()]
    found.append(uuid.uuid4().hex)
    found.append(str(torch.utils.data.random_split(range(100_000), [3, 99_997])[0].indices))
    random.seed(time.time())
    np.random.seed(os.getpid())
    torch.manual_seed(int.from_bytes(os.urandom(4), "little"))
    found += [random.random(), np.random.rand(), torch.initial_seed()]
    return [*found, np.random.default_rng(uuid.uuid4().int).random()]


def set_up():
    dist.init_process_group("gloo")
    drawn = draws()
    width = yaml.safe_load(Path(__file__).with_name("settings.yaml").read_text())["width"]
    torch.manual_seed(dist.get_rank())
    layers = [torch.nn.Linear(8, width), *(torch.nn.Linear(width, width) for _ in range(4))]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers), bucket_cap_mb=0.003)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    import harness  # The first import of the library.

    private = [secrets.token_hex(), os.urandom(16).hex(), tempfile.mktemp()]
    source = inspect.getsource(train)
    harness.note("set-up", draws=drawn, hash=hash("word"), source=source, private=private, at=time.time())
    return model, optimizer


def train(model, optimizer, step):
    import harness

    harness.strike(step, "forward")
    loss = model(torch.randn(4, 8)).square().mean()
    if step % 4 == 1:
        from parts import late

        loss = loss * late.weight(step)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    clocks = [time.time(), perf_counter(), time.monotonic_ns() / 1e9, datetime.now().timestamp()]
    harness.note("clocks", clocks=clocks, true=time.clock_gettime(time.CLOCK_REALTIME))
    harness.end_step(step, loss.item())
