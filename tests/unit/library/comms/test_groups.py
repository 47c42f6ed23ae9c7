"""What the runtime is told before a process group is made."""

from unittest import mock

import pytest
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torchpass_hpc.comms import backends, groups


@pytest.mark.parametrize("name", ["nccl2", "nccl-lazy", "nccl-legacy"])
def test_nccl_under_another_name_is_announced_as_untracked(monkeypatch, name):
    """Its watchdog would otherwise keep torchrun's mode, and abort behind a snapshot."""
    monkeypatch.setattr(c10d, "_new_process_group_helper", lambda backend, store: (None, store))
    monkeypatch.setattr(dist.ProcessGroup, "split_group", vars(dist.ProcessGroup)["split_group"])
    monkeypatch.setattr(backends, "kinds_of", lambda backend: {"cuda": backend})
    monkeypatch.setattr(groups, "STORES", mock.Mock())
    monkeypatch.setattr(groups, "_current", None)
    obstacles, are_tracked = [], []
    groups.Groups(obstacles.append, are_tracked.append)
    c10d._new_process_group_helper(name, dist.HashStore())
    assert are_tracked == [False] and name in obstacles[0]
