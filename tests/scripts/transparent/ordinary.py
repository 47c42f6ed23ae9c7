"""What ordinary scripts have: a store, checkpoints in the background, an EMA teacher, their own errors."""

import time
from concurrent.futures import ThreadPoolExecutor

import harness
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import toy
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader

STEPS_AN_EPOCH, BATCH = 6, 4


class Rows(toy.Noisy):
    def __getitem__(self, index):
        harness.strike(index, "loader")
        return super().__getitem__(index)


class Writer(dcp.FileSystemWriter):
    def __init__(self, step):
        super().__init__(harness.OUT / f"checkpoint{step}")
        self.step = step

    def write_data(self, *args):
        harness.hold_checkpoint(self.step)
        return super().write_data(*args)


def sharded(**options):
    model = nn.Sequential(nn.Linear(8, 15), nn.Tanh(), nn.Linear(15, 1))
    for part in (model[0], model):
        fully_shard(part, **options)
    return model


def write_slowly(step):
    time.sleep(0.1)
    written.append(step)
    return (harness.OUT / f"note{step}.{rank}").write_text(str(step))


rank = toy.start()
store = dist.PrefixStore("mine", dist.distributed_c10d._get_default_store())
store.set(f"name/{rank}", f"rank {rank}")
neighbour = store.get(f"name/{1 - rank}")
torch.manual_seed(0)
student = sharded()
teacher = sharded(reshard_after_forward=False, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
teacher.requires_grad_(False)
shards, gathered = list(teacher.parameters()), None
optimizer = torch.optim.AdamW(student.parameters(), 0.01)
saves, pool = dist.new_group(backend="gloo"), ThreadPoolExecutor(1)
saving = writing = late_store = None
written, failed_uploads = [], 0
torch.manual_seed(rank)
rows = Rows(3 * STEPS_AN_EPOCH * BATCH)

for epoch in range(3):
    first = epoch * STEPS_AN_EPOCH * BATCH
    loader = DataLoader(rows, BATCH, sampler=range(first, first + STEPS_AN_EPOCH * BATCH), num_workers=1)
    if rank == 0:
        store.set(f"scale/{epoch}", str(store.add("epochs", 1)))
    scale = float(store.get(f"scale/{epoch}"))
    for number, (x, y) in enumerate(loader):
        step = epoch * STEPS_AN_EPOCH + number
        late_store = late_store or dist.PrefixStore("late", store)
        late_store.add("steps", 1 + rank)
        if step % 2 == rank:
            store.set("latest", str(step))
        harness.strike(step, "store")
        store.set(f"mean/{step}/{rank}", str(x.mean().item()))
        shift = sum(float(store.get(f"mean/{each}/{1 - rank}")) for each in (step // 2, step))
        shift += late_store.add("steps", 0) + int(store.get("latest"))
        with torch.no_grad():
            target = teacher(x).float()
        loss = (student(x) - target - y / scale - shift / 100).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        gathered = gathered or [teacher[2].weight, teacher[0].bias.data]
        with torch.no_grad():
            for own, other in zip(shards, student.parameters(), strict=True):
                own.lerp_(other, 0.1)
            for each in gathered:
                each.mul_(0.9)
        student[0].unshard(async_op=True)
        with torch.no_grad():
            optimizer.param_groups[0]["params"][0].mul_(0.99)
        try:
            raise RuntimeError("upload failed: Connection reset by peer")
        except RuntimeError:
            failed_uploads += 1
        if step % 6 == 2:
            entries = len(saving.result().state_dict_metadata) if saving else 0
            saving = dcp.async_save(student.state_dict(), storage_writer=Writer(step), process_group=saves)
            loss = loss + entries
        if step % 4 == 0 and rank == 0:
            loss = loss + (writing.result() if writing else 0)
            writing = pool.submit(write_slowly, step)
        if step == 1 and writing:  # Protection begins at a boundary with no write in flight.
            writing.result()
        harness.end_step(step, loss.item())

student(x).sum().backward()
saving.result()
pool.shutdown()
sums = [each.full_tensor().sum().item() for each in (*shards, *student.parameters())]
harness.note("final", sums=sums, written=written, uploads=failed_uploads, neighbour=neighbour.decode())
harness.finish()
