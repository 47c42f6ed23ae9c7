"""An autocast block around the step loop."""

from types import SimpleNamespace

import pytest
import torch

from torchpass_hpc.worker.autocast_cache import AutocastCache


@pytest.mark.parametrize("how", ["kept", "cleared", "disabled", "bfloat16"])
def test_the_cache_is_called_stale_just_when_a_step_uses_old_weights(how):
    dtype = torch.bfloat16 if how == "bfloat16" else torch.float32
    model, x = torch.nn.Linear(2, 1, dtype=dtype), torch.ones(1, 2)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    optimizers = SimpleNamespace(alive=lambda: [optimizer], finished=0)
    cache = AutocastCache(optimizers)
    with torch.autocast("cpu", cache_enabled=how != "disabled"):
        assert not cache.is_stale()
        (first := model(x)).sum().backward()
        assert not cache.is_stale()
        optimizer.step()
        optimizers.finished += 1
        if how == "cleared":
            torch.clear_autocast_cache()
        assert cache.is_stale() == torch.equal(model(x), first) == (how == "kept")
