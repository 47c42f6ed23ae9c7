"""Writes under `out/` in all the ways that training scripts do. Trackers and HDF5 are used if installed."""

import csv
import logging.handlers
import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils.tensorboard import SummaryWriter

OUT = Path("out")
h5py = find_spec("h5py") and import_module("h5py")
mlflow, wandb = (
    os.environ["RANK"] == "0" and find_spec(name) and import_module(name) for name in ("mlflow", "wandb")
)


class Tee:
    def __init__(self, file):
        self.file = file

    def write(self, text):
        sys.__stdout__.write(text)
        return self.file.write(text)

    def flush(self):
        sys.__stdout__.flush()


def append(path, line):
    with open(path, "a") as file:
        file.write(f"{line}\n")


class Outputs:
    def __init__(self, net):
        self.net, self.rank = net, dist.get_rank()
        if self.rank == 0:
            if OUT.exists():
                sys.exit(f"{OUT} exists already")
            OUT.mkdir()
        dist.barrier()
        self.own = own = OUT / f"rank{self.rank}"
        shutil.rmtree(own, ignore_errors=True)
        own.mkdir()
        (own / "status.txt").write_text("starting\n")
        append(own / "appended.txt", "starting")
        subprocess.run(f"echo starting >{own}/child.txt; rm -f {own}/best.pt", shell=True, check=True)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(append, (own / "pool.txt", "starting"))
        sys.stdout = Tee(open(own / "stdout.txt", "w"))  # noqa: SIM115
        self.table_file = open(own / "table.csv", "w", newline="")  # noqa: SIM115
        self.table = csv.writer(self.table_file)
        self.logger = logging.Logger("soak")
        self.logger.addHandler(logging.handlers.RotatingFileHandler(own / "log", maxBytes=200, backupCount=3))
        self.losses = np.memmap(own / "losses.bin", np.float32, "w+", shape=64)
        self.database = sqlite3.connect(own / "steps.db")
        self.database.execute("create table steps (number integer primary key, loss)")
        if h5py:
            with h5py.File(own / "losses.h5", "w") as file:
                file.create_dataset("losses", (0,), "f4", maxshape=(None,))
        self.group, self.threads = dist.new_group(backend="gloo"), ThreadPoolExecutor(1)
        self.best, self.saving, self.task, self.child = float("inf"), None, None, None
        self.board = SummaryWriter(own / "board")
        if wandb:
            wandb.init(dir=OUT)
        if mlflow:
            mlflow.set_tracking_uri(f"file:{OUT}/mlruns")
            mlflow.start_run()

    def step(self, step, loss):
        self._log(step, loss)
        weights = {name: each.clone() for name, each in self.net.state_dict().items()}
        if loss < self.best:
            self.best = loss
            torch.save(weights, self.own / "best.pt")
        if step % 5 == 0:
            self._checkpoint(step, weights)
        self._write_in_background(step, weights)

    def close(self):
        self._wait()
        self.threads.shutdown()
        self.database.commit()
        for each in (self.database, self.board, self.table_file, sys.stdout.file):
            each.close()
        sys.stdout = sys.__stdout__
        self.losses.flush()
        if wandb:
            wandb.finish()
        if mlflow:
            mlflow.end_run()

    def _log(self, step, loss):
        print(step, loss)
        append(self.own / "appended.txt", step)
        append(OUT / "shared.lines", f"{step} {self.rank}")
        (self.own / "status.txt").write_text(f"step {step}\n")
        self.table.writerow([step, loss])
        self.logger.info("%d %r", step, loss)
        self.losses[step % len(self.losses)] = loss
        self.database.execute("insert into steps values (?, ?)", (step, loss))
        if step % 19 > 2:  # Now and then a transaction lasts for three steps.
            self.database.commit()
        if h5py and step % 3 == 0:
            with h5py.File(self.own / "losses.h5", "a") as file:
                file["losses"].resize((len(file["losses"]) + 1,))
                file["losses"][-1] = loss
        self.board.add_scalar("loss", loss, step)
        if wandb:
            wandb.log({"loss": loss})
        if mlflow:
            mlflow.log_metric("loss", loss, step)

    def _checkpoint(self, step, weights):
        torch.save(weights, self.own / "partial.pt")
        os.rename(self.own / "partial.pt", self.own / f"step{step}.pt")
        if step:
            os.remove(self.own / "latest.pt")
            os.remove(self.own / f"step{step - 5}.pt")
        os.symlink(f"step{step}.pt", self.own / "latest.pt")

    def _write_in_background(self, step, weights):
        turn, way = divmod(step, 43)
        if way == 7 and self.rank == 0:
            threading.Thread(target=torch.save, args=(weights, self.own / f"thread{turn}.pt")).start()
        elif way == 17 and self.rank == 1:
            self.task = self.threads.submit(torch.save, weights, self.own / f"task{turn}.pt")
        elif way == 27:
            self.child = subprocess.Popen(f"echo {step} >>{self.own}/child.txt", shell=True)
        elif way == 37:
            self._wait()
            if self.rank == 0 and turn > 1:
                shutil.rmtree(OUT / f"async{turn - 2}")
            own = {f"{self.rank}.{name}": each for name, each in weights.items()}
            self.saving = dcp.async_save(own, checkpoint_id=OUT / f"async{turn}", process_group=self.group)

    def _wait(self):
        for future in filter(None, (self.saving, self.task)):
            future.result()
        if self.child:
            self.child.wait()
