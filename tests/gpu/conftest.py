"""These need GPUs on this machine, one for each rank. The nodes are played by processes."""

import pytest
import torch

from local.conftest import launches, train  # noqa: F401


@pytest.fixture
def gpus():
    def need(count):
        if torch.cuda.device_count() < count:
            pytest.skip(f"needs {count} GPUs: run `make test-gpu` on a node that has them")

    return need
