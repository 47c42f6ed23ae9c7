"""Keeps in the state directory what the set-up's broadcasts carry beyond the record's limit.

A file is named by its contents, so the job has one copy however many ranks have received it.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import torch
import xxhash

from torchpass_hpc.values import tensors

_PREFIX = "broadcast-"
_SHARE_OF_DISK = 4
"""The script's own checkpoints must still fit."""


def name_of(output: torch.Tensor) -> str:
    on_host = _on_host(output)
    return _PREFIX + xxhash.xxh3_128_hexdigest(tensors.memory(on_host))


def is_name(recorded: str) -> bool:
    return recorded.startswith(_PREFIX)


class BroadcastFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._size = 0

    def keep(self, name: str, output: torch.Tensor) -> None:
        """The first rank to come writes it. Raises OSError if that is this one, and it cannot."""
        self._size += output.nbytes
        path, partial = self._folder / name, self._folder / f"{name}.part"
        self._folder.mkdir(0o700, exist_ok=True)
        if path.exists():
            return
        if shutil.disk_usage(self._folder).free < self._size * _SHARE_OF_DISK:
            raise OSError("too little space is free")
        with suppress(FileExistsError):
            partial.touch(0o600, exist_ok=False)
            try:
                if not path.exists():
                    on_host = _on_host(output)
                    partial.write_bytes(tensors.memory(on_host))
                    os.link(partial, path)
            finally:
                partial.unlink()

    def fill(self, name: str, output: torch.Tensor) -> bool:
        """Whether `output` now holds what was received the first time."""
        if name_of(output) == name:
            return True
        on_host = torch.empty(output.shape, dtype=output.dtype, device="cpu")
        try:
            with open(self._folder / name, "rb") as file:
                file.readinto(tensors.memory(on_host))
        except OSError:
            return False
        output.detach().copy_(on_host)
        return name_of(on_host) == name


def _on_host(output: torch.Tensor) -> torch.Tensor:
    return tensors.dense(output).cpu().contiguous()
