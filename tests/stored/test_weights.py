"""`torchpass weights` on the snapshots of earlier releases, and its refusals."""

import shutil
import subprocess

import pytest
import torch

from stored.cases import STEP, STORED
from support.local_job import BIN

RELEASE = STORED / "releases" / "184913e"


def weights(*arguments):
    return subprocess.run([BIN / "torchpass", "weights", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("name", ["transparent-fsdp2", pytest.param("library-ddp", marks=pytest.mark.long)])
def test_the_whole_model_comes_out_under_its_own_names(name, tmp_path):
    shutil.unpack_archive(RELEASE / f"{name}.tar.xz", tmp_path / "job")

    done = weights(tmp_path / "job", tmp_path / "model.pt")

    assert done.returncode == 0, done.stderr
    found = torch.load(tmp_path / "model.pt", weights_only=True)
    assert found.pop("calls") == STEP
    names = [f"{layer}.{each}" for layer in ("first", "second") for each in ("weight", "bias")]
    assert {key: each.shape for key, each in found.items()} == dict.fromkeys(names, (4,))


def test_a_damaged_snapshot_or_an_existing_file_is_refused(tmp_path):
    shutil.unpack_archive(RELEASE / "library-ddp.tar.xz", tmp_path / "job")
    (part,) = tmp_path.glob("job/snapshots/*/rank-1")
    part.write_bytes(part.read_bytes()[::-1])

    damaged, existing = weights(part.parent, tmp_path / "model.pt"), weights(tmp_path / "job", part)

    assert damaged.returncode == existing.returncode == 2
    assert f"{part}: it is damaged" in damaged.stderr and f"{part} exists" in existing.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["job"]
