"""Trains a classifier with DDP. The lines with `tp` are all that torchpass needs; torchrun ignores them."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import torchpass_hpc as tp

FEATURES, CLASSES = 64, 10


def make_dataset(size: int) -> TensorDataset:
    """Points scattered around one centre for each class, the same on every rank."""
    generator = torch.Generator().manual_seed(0)
    centres = torch.randn(CLASSES, FEATURES, generator=generator)
    labels = torch.randint(CLASSES, (size,), generator=generator)
    return TensorDataset(centres[labels] + 3 * torch.randn(size, FEATURES, generator=generator), labels)


def join_job() -> torch.device:
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    return device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--output", default="model.pt")
    args = parser.parse_args()

    device = join_job()
    torch.manual_seed(dist.get_rank())
    dataset = make_dataset(4096)
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=32, sampler=sampler)
    net = nn.Sequential(nn.Linear(FEATURES, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, CLASSES))
    model = nn.parallel.DistributedDataParallel(net.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))

    tp.register(model=model, optimizer=optimizer, scheduler=scheduler)

    for epoch in tp.epochs(range(args.epochs)):
        sampler.set_epoch(epoch)
        for i, (inputs, labels) in tp.steps(loader):
            with tp.step():
                loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                scheduler.step()
            if dist.get_rank() == 0 and i % 8 == 0:
                print(f"epoch {epoch} batch {i} loss {loss.item():.6f}")

    if dist.get_rank() == 0:
        torch.save(net.state_dict(), args.output)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
