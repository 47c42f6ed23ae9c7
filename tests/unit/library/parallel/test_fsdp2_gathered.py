"""FSDP2's gathered weights come back in a new model with no collective, also when gathered only in part."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from torchpass_hpc.parallel.fsdp2 import ShardedModules


@pytest.fixture
def start(monkeypatch):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    monkeypatch.setattr(FSDPState, "__init__", FSDPState.__init__)
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=4)

    def make(seed, reshard_after_forward):
        torch.manual_seed(seed)
        modules, mesh = ShardedModules(pytest.fail), init_device_mesh("cpu", (4,))
        model = fully_shard(torch.nn.Linear(3, 8), mesh=mesh, reshard_after_forward=reshard_after_forward)
        return modules, model

    yield make
    dist.destroy_process_group()


@pytest.mark.parametrize("reshard_after_forward", [False, 2])
@torch.no_grad()
def test_the_next_pass_uses_the_saved_weights_and_not_the_shards(start, reshard_after_forward):
    modules, model = start(0, reshard_after_forward)
    expected, shown = model(torch.ones(3)), model.weight
    with modules.as_sharded():
        assert model.state_dict()["weight"].to_local().shape == (2, 3)
    assert model.weight is shown
    saved = copy.deepcopy(modules.capture_gathered())

    modules, model = start(1, reshard_after_forward)
    modules.restore_gathered(saved)
    assert model(torch.ones(3)).equal(expected)
    modules.reset()
    assert not model(torch.ones(3)).equal(expected)


@pytest.mark.skipif(not hasattr(FSDPModule, "finalize_backward"), reason="needs make test-torch TORCH=2.16")
@pytest.mark.parametrize("is_reducing", [False, True])
def test_a_backward_pass_that_was_never_finalized_is_no_boundary_and_is_forgotten(start, is_reducing):
    modules, model = start(0, True)
    automatic = modules.capture_settings()
    model.set_manual_backward_finalization(True)
    by_hand = modules.capture_settings()
    model(torch.ones(3)).sum().backward()
    if is_reducing:
        model.finalize_backward(async_op=True)
    assert modules.gradients_waiting()

    modules.reset()
    modules.restore_settings(automatic)
    model.zero_grad()
    model(torch.ones(3)).sum().backward()
    assert model.weight.grad is not None and not modules.gradients_waiting()

    modules, model = start(0, True)
    modules.restore_settings(by_hand)
    model(torch.ones(3)).sum().backward()
    model.finalize_backward()
    assert model.weight.grad is not None and not modules.gradients_waiting()
