"""Finds the file from which the weights that are about to be trained have come.

It looks for their very bytes. So it needs to know no format and no way of loading, and a file that was read
for another purpose does not count.
"""

import gzip
import os
import stat
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO

import torch

from torchpass_hpc.values import dtensor

_MOST_WEIGHTS = 8
_VALUES = 16
"""Of each weight. So few lie side by side in a checkpoint however the tensor is sharded."""
_PRECISIONS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_CHUNK = 16 << 20
_OVERLAP = 16 * _VALUES
_GZIP = b"\x1f\x8b"

Sample = set[bytes]
"""One weight's first values, in each precision that holds them exactly."""


def written_between(paths: Iterable[str], since: int, until: int) -> dict[str, int]:
    """With their times, the latest first."""
    times = {}
    for path in paths:
        with suppress(OSError):
            status = os.stat(path)
            if stat.S_ISREG(status.st_mode) and since < status.st_mtime_ns <= until:
                times[path] = status.st_mtime_ns
    return dict(sorted(times.items(), key=lambda each: -each[1]))


def source_of(weights: Iterable[torch.Tensor], paths: Iterable[str]) -> str:
    """Empty unless those files hold most of the weights. A few may never have changed in training."""
    missing = _samples(list(weights))
    allowed = (len(missing) - 1) // 2
    for path in paths if missing else ():
        with suppress(OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error):
            for chunk in _chunks(path):
                missing = [sample for sample in missing if not any(each in chunk for each in sample)]
                if len(missing) <= allowed:
                    return path
    return ""


def _samples(weights: list[torch.Tensor]) -> list[Sample]:
    """From all parts of the model."""
    stride = max(1, len(weights) // _MOST_WEIGHTS)
    spread = (weight for first in range(stride) for weight in weights[first::stride])
    samples: list[Sample] = []
    for weight in spread:
        with suppress(RuntimeError):  # It is sparse, or its memory has been freed.
            samples += filter(None, [_sample(weight)])
        if len(samples) == _MOST_WEIGHTS:
            break
    return samples


def _sample(weight: torch.Tensor) -> Sample:
    local = dtensor.local(weight).detach()
    if local.is_meta or not local.untyped_storage().nbytes():
        return set()
    values = local.as_strided((min(_VALUES, local.numel()),), (1,)).cpu()
    if ((values == 0) | (values == 1)).all():  # Any file may hold these.
        return set()
    forms = [values.to(precision) for precision in _PRECISIONS if values.is_floating_point()]
    exact = [values, *(form for form in forms if torch.equal(form.to(values.dtype), values))]
    return {bytes(form.view(torch.uint8).tolist()) for form in exact}


def _chunks(path: str) -> Iterator[bytes]:
    for stream in _streams(path):
        tail = b""
        while piece := stream.read(_CHUNK):
            yield tail + piece
            tail = piece[-_OVERLAP:]


def _streams(path: str) -> Iterator[IO[bytes] | gzip.GzipFile]:
    """The file as it is, and then whatever is compressed in it."""
    with open(path, "rb") as file:
        yield file
        file.seek(0)
        if file.read(len(_GZIP)) == _GZIP:
            file.seek(0)
            yield gzip.GzipFile(fileobj=file)
        elif zipfile.is_zipfile(file):
            archive = zipfile.ZipFile(file)
            yield from (archive.open(member) for member in archive.infolist() if member.compress_type)
