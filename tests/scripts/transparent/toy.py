"""A model and data for the scripts here, none of which knows of torchpass."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Noisy(Dataset):
    def __init__(self, size=48):
        self.x = torch.randn(size, 8, generator=torch.Generator().manual_seed(size))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * torch.randn(8), self.x[index].sum(0, keepdim=True)


def start():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    return dist.get_rank()


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 1))


def model():
    return DistributedDataParallel(network())


def loader(size=48, **options):
    """Six batches an epoch for each of two ranks."""
    data = Noisy(size)
    return DataLoader(data, batch_size=4, sampler=DistributedSampler(data), **options)


def mean_over_ranks(value):
    total = torch.tensor(float(value))
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()
