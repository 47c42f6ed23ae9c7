"""Gives each rank a GPU of this machine, and lets ranks share one where there are too few."""

import os

import torch

# NCCL refuses two ranks on one GPU of one host, so each process passes for another host, behind a socket.
_AS_SEPARATE_HOSTS = {
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_CUMEM_HOST_ENABLE": "0",
    "NCCL_MAX_CTAS": "2",
}


def take_gpu():
    """Call it before `init_process_group`, since NCCL reads its variables once."""
    rank, count = int(os.environ["RANK"]), torch.cuda.device_count()
    if count < int(os.environ["WORLD_SIZE"]) or "TEST_FABRIC" in os.environ:
        os.environ.update(_AS_SEPARATE_HOSTS, NCCL_HOSTID=f"process{os.getpid()}")
    torch.cuda.set_device(rank % count)
    return torch.device("cuda", rank % count)
