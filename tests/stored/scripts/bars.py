"""A script that does not know of torchpass, with a progress bar inside a `while` loop."""

import common
import torch
from tqdm import tqdm

model, optimizer, scheduler = common.build(torch.device("cpu"))
loader, _ = common.make_loaders()
epoch = step = 0
while epoch < common.EPOCHS:
    common.set_epoch(loader, epoch)
    for _, x in tqdm(loader, disable=True):
        common.end_step(step, common.train_step(model, optimizer, scheduler, x, torch.rand(common.WIDTH)))
        step += 1
    epoch += 1
common.finish(model)
