"""The training text: Python's language reference, which every Python carries for `help()`.

It is copyright the Python Software Foundation, under the PSF License, and is read where it is installed.
"""

import re
from pydoc_data.topics import topics

import torch
from torch.utils.data import TensorDataset


def passages(length: int) -> TensorDataset:
    """Pairs of `length` bytes and the byte that follows each."""
    prose = re.sub(r"[\s*=+|-]{2,}|\s", " ", " ".join(topics.values()))  # Without indents and table rules.
    windows = torch.tensor(list(prose.encode())).unfold(0, length + 1, length)
    return TensorDataset(windows[:, :-1], windows[:, 1:])
