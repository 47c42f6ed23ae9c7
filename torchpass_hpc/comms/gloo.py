"""Builds gloo backends."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torchpass_hpc.comms import severing

Backend = Any


def connect(store: dist.Store, name: str, ranks: Sequence[int], rank: int, timeout: timedelta) -> Backend:
    """Blocks until every rank in `ranks` has called it."""
    with severing.noting_backends():
        backend: Backend = dist.ProcessGroupGloo(
            dist.PrefixStore(name, store), ranks.index(rank), len(ranks), timeout
        )
    backend.options.global_ranks_in_group = list(ranks)
    return backend


@contextmanager
def unconnected() -> Iterator[None]:
    """Groups made inside get a gloo backend with no peers. DDP's constructor crashes on a fake one."""
    stock = c10d.ProcessGroupGloo

    class Unconnected(stock):  # type: ignore[misc, valid-type]
        def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta, **_: Any) -> None:
            if hasattr(dist, "_reconfigure"):  # From 2.14 a group takes its rank and size from its backend.
                super().__init__(dist.HashStore(), rank, size, timeout, enable_reconfigure=True)
            else:
                super().__init__(dist.HashStore(), 0, 1, timeout)

    c10d.ProcessGroupGloo = Unconnected  # type: ignore[misc]
    try:
        yield
    finally:
        c10d.ProcessGroupGloo = stock  # type: ignore[misc]
