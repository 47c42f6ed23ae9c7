"""Clears its output folder, and keeps TensorBoard, a text file, a table and a logger open."""

import csv
import logging
import os
import shutil
import uuid

import harness
import numpy as np
import torch
import toy
from torch.utils.tensorboard import SummaryWriter

rank = toy.start()
out = harness.OUT / f"logs{rank}"
if out.exists():
    shutil.rmtree(out)
os.makedirs(out)
logging.basicConfig(filename=out / "python.log", filemode="w", format="%(message)s", level=logging.INFO)
logger = logging.getLogger("train")
writer = SummaryWriter(out / "board")
text = open(out / "steps.txt", "w")  # noqa: SIM115
text.write("header\n")
table = csv.writer(open(out / "table.csv", "w", newline=""))  # noqa: SIM115
table.writerow(["step"])
named_anew = open(out / f"run-{uuid.uuid4().hex}.out", "w")  # noqa: SIM115
losses = np.memmap(out / "losses.bin", np.float32, "w+", shape=18)

model, loader = toy.model(), toy.loader()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
step = 0
for epoch in range(3):
    with open(out / f"epoch{epoch}.txt", "w") as per_epoch:
        text.write(f"epoch {epoch}\n")
        for x, y in loader:
            loss = (model(x) - y).square().mean()
            optimizer.zero_grad()
            loss.backward()
            harness.strike(step, "optimizer")
            optimizer.step()
            writer.add_scalar("loss", loss.item(), step)
            for file in (text, per_epoch, named_anew):
                print(step, file=file)
            table.writerow([step])
            losses[step] = loss.item()
            logger.info("%d", step)
            harness.end_step(step, loss.item())
            step += 1
writer.close()
text.close()
named_anew.close()
harness.note("final", losses=np.fromfile(out / "losses.bin", np.float32).tolist())
harness.finish(model)
