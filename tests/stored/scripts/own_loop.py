"""A loop of the script's own, with `tp.step()` and functions that save and load."""

import time

import common
import torch

import torchpass_hpc as tp

device = torch.device("cpu")
started = time.perf_counter()
model, optimizer, scheduler = common.build(device)
parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
noise, meter, position = torch.Generator().manual_seed(3), common.Meter(), {"next": 0}


def save():
    states = {name: part.state_dict() for name, part in parts.items()}
    return states | {"noise": noise.get_state(), "meter": meter, "next": position["next"]}


def load(tree):
    for name, part in parts.items():
        part.load_state_dict(tree[name])
    noise.set_state(tree["noise"])
    vars(meter).update(vars(tree["meter"]))
    position["next"] = tree["next"]


tp.register(save=save, load=load)
for step in range(position["next"], common.EPOCHS * common.STEPS_PER_EPOCH):
    with tp.step():
        x, target = torch.rand(2, common.WIDTH, device=device), torch.rand(common.WIDTH, generator=noise)
        loss = common.train_step(model, optimizer, scheduler, x, target)
        meter.add(loss)
        position["next"] = step + 1
        common.end_step(step, loss)

print(f"took {time.perf_counter() - started:.1f} s")
common.finish(model, meter=vars(meter))
