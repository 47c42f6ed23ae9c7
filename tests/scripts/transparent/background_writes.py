"""Rank 0 writes a checkpoint in each of the ways in TEST_FEATURES, and trains on while it is in flight."""

import multiprocessing
import os
import queue
import sqlite3
import subprocess
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import harness
import torch
import toy

import torchpass_hpc as tp

PERIOD, BEGIN, END = 16, 2, 8
WAYS = [way for way in os.environ["TEST_FEATURES"].split() if way != "library"]


def save(text, way):
    while not os.path.exists(f"{way}.go"):
        time.sleep(0.01)
    with open(f"{way}.saved", "w") as file:
        file.write(text)


class Saver(threading.Thread):
    def __init__(self, *job):
        super().__init__()
        self.job = job

    def run(self):
        save(*self.job)


def serve(jobs):
    while job := jobs.get():
        save(*job)


def monitor(pending):
    while True:
        if pending:
            save(*pending.pop())
        time.sleep(0.005)


def started(work):
    work.start()
    return work


def begin(way, text):
    """Returns what the script keeps of it."""
    if way == "unkept":
        threading.Thread(target=save, args=(text, way)).start()
    elif way == "thread":
        return started(threading.Thread(target=save, args=(text, way), daemon=True))
    elif way == "subclass":
        return started(Saver(text, way))
    elif way == "future":
        return threads.submit(save, text, way)
    elif way == "queue":
        jobs.put((text, way))
    elif way == "late_queue":
        late_jobs.put((text, way))
    elif way == "monitor":
        pending.append((text, way))
        while pending:
            time.sleep(0.005)
    elif way == "shell":
        wait = f"until [ -e {way}.go ]; do sleep 0.01; done"
        return subprocess.Popen(f"{wait}; echo '{text}' >{way}.saved", shell=True)
    elif way == "process":
        return started(multiprocessing.get_context("fork").Process(target=save, args=(text, way)))
    elif way == "pool":
        return pool.apply_async(save, (text, way))
    elif way == "executor":
        return processes.submit(save, text, way)
    elif way == "sqlite":
        database.execute("insert into saved values (?)", (text,))


def end(way):
    open(f"{way}.go", "w").close()
    database.commit()
    while way != "sqlite" and not (os.path.exists(f"{way}.saved") and os.path.getsize(f"{way}.saved")):
        time.sleep(0.01)


pool = multiprocessing.get_context("fork").Pool(1) if "pool" in WAYS else None
processes = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
threads, jobs, kept = ThreadPoolExecutor(1), queue.Queue(), []
late_jobs, pending, servers = queue.Queue(), [], []
threading.Thread(target=serve, args=(jobs,), daemon=True).start()
rank = toy.start()
database = sqlite3.connect(f"rank{rank}.db")
database.execute("create table if not exists saved (text)")
model = toy.model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def train(step):
    loss = model(torch.randn(4, 8)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    harness.strike(step, "optimizer")
    optimizer.step()
    if step == 0:
        threading.Thread(target=monitor, args=(pending,), daemon=True).start()
        servers.append(started(threading.Thread(target=serve, args=(late_jobs,), daemon=True)))
    if rank == 0 and step % PERIOD == BEGIN:
        kept.append(begin(WAYS[step // PERIOD], loss.item().hex()))
    if rank == 0 and step % PERIOD == END:
        end(WAYS[step // PERIOD])
    harness.end_step(step, loss.item())


if "library" in harness.FEATURES:
    tp.register(model=model, optimizer=optimizer)
    for step in tp.steps(range(PERIOD * len(WAYS))):
        with tp.step():
            train(step)
else:
    for step in range(PERIOD * len(WAYS)):
        train(step)
open(f"last{rank}.go", "w").close()
late_jobs.put(("the end", f"last{rank}"))
late_jobs.put(None)
for each in (*kept, *servers):
    for name in ("join", "wait", "result"):
        getattr(each, name, int)()
processes.shutdown()
if pool:
    pool.terminate()
harness.note("final", rows=database.execute("select * from saved").fetchall())
harness.finish(model)
