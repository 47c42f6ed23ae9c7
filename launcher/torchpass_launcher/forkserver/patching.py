"""Steers torchrun's and Accelerate's own code while it works out a worker's settings."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced(holder: object, **attributes: object) -> Iterator[None]:
    stock = {name: getattr(holder, name) for name in attributes}
    vars(holder).update(attributes)
    try:
        yield
    finally:
        vars(holder).update(stock)
