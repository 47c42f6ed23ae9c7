"""What the runtime is told before a process group is made."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torchpass_hpc.comms import backends, devices, groups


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


@pytest.mark.parametrize("named", ["RCCL", "torchcomms", "enable_reconfigure"])
def test_what_else_cannot_be_rebuilt_is_named(monkeypatch, named):
    def make(backend, store, enable_reconfigure):
        return None, store

    monkeypatch.setattr(c10d, "_new_process_group_helper", make)
    monkeypatch.setattr(dist.ProcessGroup, "split_group", vars(dist.ProcessGroup)["split_group"])
    monkeypatch.setattr(backends, "kinds_of", lambda backend: {"cuda": backend})
    monkeypatch.setattr(groups, "STORES", mock.Mock())
    monkeypatch.setattr(groups, "_current", None)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.version, "hip", "7.0" if named == "RCCL" else None)
    monkeypatch.setenv("TORCH_DISTRIBUTED_USE_TORCHCOMMS", "1")
    groups.Groups((obstacles := []).append, bool)
    c10d._new_process_group_helper("nccl", dist.HashStore(), named == "enable_reconfigure")
    assert named in obstacles[0]


@pytest.mark.parametrize(("reserved", "used"), [([3], [3]), ([1, 2], [2, 1]), ([], [2])])
def test_a_gpu_counts_as_used_by_its_memory_and_not_by_being_current(mocker, reserved, used):
    mocker.patch.multiple(
        torch.cuda, device_count=lambda: 4, current_device=lambda: 2, memory_reserved=reserved.count
    )
    assert devices.in_use() == used
