"""Holds every function that torchpass has patched, as `from module import name` would."""

import sys
import types

import harness
import torch
import torch.distributed.checkpoint
import torch.distributed.fsdp
import toy


def patched():
    """By name, since a replacement has imported its modules in another order."""
    found = {}
    for name, module in sorted(sys.modules.items()):
        if name.partition(".")[0] in ("torch", "numpy", "os", "sqlite3", "subprocess", "threading", "queue"):
            holders = {"": module} | {key: each for key, each in vars(module).items() if type(each) is type}
            for key, holder in holders.items():
                for member, each in vars(holder).items():
                    if type(each) is types.FunctionType and "torchpass_hpc" in each.__code__.co_filename:
                        found[f"{name}.{key}.{member}"] = each
    return found


rank = toy.start()
model = toy.model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
held = patched()
for step in range(6):
    loss = model(torch.randn(4, 8)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    harness.strike(step, "optimizer")
    optimizer.step()
    if step == 1:
        from torch.distributed import destroy_process_group
    harness.end_step(step, loss.item())
print("held", *held)
harness.finish(model)
assert destroy_process_group is torch.distributed.destroy_process_group
