"""Each step adds a line to a log. TEST_FEATURES asks for mappings, checkpoints, rows or names."""

import mmap
import os
import secrets
import shutil
import sqlite3
from pathlib import Path

import harness
import numpy as np
import torch
import toy

rank = toy.start()
out = harness.OUT / "out" / str(rank)
out.mkdir(parents=True)  # A second set-up would fail here.
(out / "log").write_text("header\n")
if "mappings" in harness.FEATURES:
    (out / "counts").write_bytes(bytes(12))
    table = np.memmap(out / "table", "i4", "w+", shape=1 << 18)
    np.memmap(out / "data", "u1", "w+", shape=20 << 20)
    data = torch.from_numpy(np.memmap(out / "data", "u1", "r+"))  # Large, and never written.
if "checkpoints" in harness.FEATURES:
    (out / "count").write_text("0")
if "rows" in harness.FEATURES:
    database = sqlite3.connect(out / "db", isolation_level=None)
    database.execute("create table steps (number)")
if "names" in harness.FEATURES:
    own_log = open(out / f"log_{os.getpid()}.txt", "w")  # noqa: SIM115
    own_folder, run = out / f"worker{os.getpid()}", out / f"run-{secrets.token_hex(8)}"
    scratch = out / f"scratch{os.getpid()}"
    for folder in (own_folder, run, scratch):
        folder.mkdir()
        (folder / "steps").write_text("header\n")


def count():
    with open(out / "counts", "r+b") as file, mmap.mmap(file.fileno(), 0) as counts:
        counts[0] += 1
    torch.from_file(str(out / "counts"), shared=True, size=3, dtype=torch.int32)[1] += 1
    torch.from_numpy(table).add_(1 + data[-1])


def save(step):
    (out / "count").write_text(str(1 + int((out / "count").read_text())))
    (out / "partial").write_bytes(bytes([step]) * (2 << 20))
    (out / "partial").rename(out / f"checkpoint{step:02}")
    for old in sorted(out.glob("checkpoint*"))[:-2]:
        old.unlink()


def append(path: Path, step):
    with open(path, "a") as file:
        print("step", step, file=file)


model, loader = toy.model(), toy.loader()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
step = 0
for _ in range(2):
    for x, y in loader:
        loss = (model(x) - y).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        append(out / "log", step)
        if "mappings" in harness.FEATURES:
            count()
        if "checkpoints" in harness.FEATURES:
            save(step)
        if "rows" in harness.FEATURES:
            database.execute("insert into steps values (?)", (step,))
        if "names" in harness.FEATURES:
            print("step", step, file=own_log)
            append(own_folder / "steps", step)
            append(run / "steps", step)
        harness.end_step(step, loss.item())
        harness.strike(step, "end")
        step += 1
if "names" in harness.FEATURES:
    own_log.close()
    shutil.rmtree(scratch)
harness.finish(model)
