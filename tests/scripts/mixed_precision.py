"""Trains as scripts on GPUs do: with autocast and fused AdamW, and seldom waiting for the device.

It is the same on the CPU, with gloo. TEST_FEATURES names the layout, and any variations.
"""

import faulthandler
import hashlib
import os
import signal
import tempfile
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from gpus import take_gpu
from harness import FEATURES, OUT, RANK, end_step, note, strike, wait_for_gloo_to_rest
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import torchpass_hpc as tp

STEPS, WIDTH, DEPTH, ROWS = (int(os.environ[f"TEST_{name}"]) for name in ("STEPS", "WIDTH", "DEPTH", "ROWS"))
WORLD = int(os.environ["WORLD_SIZE"])
ON_GPU = os.environ["TEST_DEVICE"] == "cuda"
TIMEOUT = timedelta(seconds=int(os.environ.get("TEST_TIMEOUT", 600)))
LOG_EVERY = 5
BUSY_CYCLES = 200_000_000
"""About a tenth of a second, in which the CPU can queue the rest of the step."""


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(0.1)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.drop(nn.functional.gelu(self.up(self.norm(x)))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))
        self.last = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        return self.last(self.blocks(x)) / (1 + self.calls / 100)


def connect():
    if not ON_GPU:
        dist.init_process_group("gloo", timeout=TIMEOUT)
        return torch.device("cpu")
    device = take_gpu()
    # Left to itself, torch from 2.15 binds NCCL to the GPU of LOCAL_RANK, which may be another rank's.
    is_bound = "device_id" in FEATURES or torch.cuda.device_count() > 1
    dist.init_process_group("nccl", timeout=TIMEOUT, device_id=device if is_bound else None)
    return device


def wrap(net, device):
    if FEATURES & {"fsdp2", "hsdp"}:
        sizes = {"replicate": WORLD // 2, "shard": 2} if "hsdp" in FEATURES else {"shard": WORLD}
        mesh = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        for module in (*net.blocks, net):
            fully_shard(module, mesh=mesh)
        return net
    bucket_mb = WIDTH * WIDTH * 32 / 2**20
    if "compile" not in FEATURES:
        return DistributedDataParallel(net, bucket_cap_mb=bucket_mb)
    model = DistributedDataParallel(net, bucket_cap_mb=max(bucket_mb, 1))  # The compiler refuses less.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=OUT)  # As on a node of its own.
    return torch.compile(model, backend="inductor" if ON_GPU else "aot_eager")


def write_out_of_bounds(device):
    """A GPU reports it at some later call. On the CPU it is a segmentation fault."""
    nowhere = torch._C._construct_storage_from_data_pointer(4096, device, 4096)
    torch.empty(0, device=device).set_(nowhere).add_(1)


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def report(net, optimizer, losses):
    digest, moments = (
        hashlib.sha256(),
        [each for state in optimizer.state.values() for each in state.values()],
    )
    with torch.no_grad():
        for tensor in (*net.parameters(), *net.buffers()):
            digest.update(local(tensor).cpu().contiguous().numpy().tobytes())
        size = sum(local(each).nbytes for each in (*net.parameters(), *moments))
    note(
        "final",
        losses=[each.hex() for each in losses.tolist()],
        weights=digest.hexdigest(),
        state_bytes=size,
        next_draw=torch.rand(1, device=losses.device).item(),
    )


def main():
    faulthandler.register(signal.SIGURG, file=2)
    torch.use_deterministic_algorithms(True)
    device = connect()
    torch.manual_seed(0)
    net = Net().to(device)
    model = wrap(net, device)
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-4, fused=True)
    tp.register(net=net, optimizer=optimizer)
    losses = torch.zeros(STEPS, device=device)
    torch.manual_seed(100 + RANK)

    for step in tp.steps(range(STEPS)):
        with tp.step():
            if "zero_first" in FEATURES:
                optimizer.zero_grad()
            try:
                strike(step, "forward")
            except ZeroDivisionError:  # In this script, a `bug` is a bad pointer.
                write_out_of_bounds(device)
            x = torch.randn(ROWS, WIDTH, device=device)
            with torch.autocast(device.type, torch.bfloat16):
                loss = (model(x).float() - x.cos()).square().mean()
            if ON_GPU and "measured" not in FEATURES:
                torch.cuda._sleep(BUSY_CYCLES)
            loss.register_hook(lambda _, step=step: strike(step, "backward"))
            loss.backward()
            if ON_GPU and "measured" not in FEATURES:
                note("queue", is_ahead=not torch.cuda.current_stream().query())
            if step % LOG_EVERY == 0:  # After an abort this would be garbage.
                with open(OUT / f"log{RANK}.txt", "a") as log:
                    print(step, local(net.blocks[0].up.weight.grad).sum().item().hex(), file=log)
            optimizer.step()
            if "zero_first" not in FEATURES:
                optimizer.zero_grad()
            losses[step] = loss.detach()
        if "measured" in FEATURES and step in (STEPS // 5, STEPS - 1):
            losses.tolist()  # Waits for the device.
            note("clock", step=step, seconds=time.monotonic())
        end_step(step, 0.0)  # Reading the loss here would keep the CPU from running ahead.

    report(net, optimizer, losses)
    last = torch.ones(1, device=device)
    dist.all_reduce(last)
    last.item()
    wait_for_gloo_to_rest()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
