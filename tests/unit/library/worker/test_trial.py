"""How a trial tells that a checkpoint has been loaded, and what it does with the output meanwhile."""

import gzip
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from torchpass_hpc.worker import loaded_weights


def network(seed):
    torch.manual_seed(seed)
    layers = (layer for _ in range(9) for layer in (torch.nn.Linear(6, 6), torch.nn.LayerNorm(6)))
    return torch.nn.Sequential(*layers)


def save_gzipped(state, path):
    with gzip.open(path, "wb") as file:
        pickle.dump(state, file)


def save_compressed_arrays(state, path):
    with open(path, "wb") as file:
        np.savez_compressed(file, **{name: tensor.numpy() for name, tensor in state.items()})


@pytest.mark.parametrize("save", [torch.save, save_gzipped, save_compressed_arrays])
def test_only_the_file_that_holds_the_weights_counts(tmp_path, monkeypatch, save):
    monkeypatch.setattr(loaded_weights, "_CHUNK", 70)
    paths = [str(tmp_path / name) for name in ("log.txt", "other", "gone", "last")]
    (tmp_path / "log.txt").write_text("step 3: loss 0.5\n")
    save(network(1).state_dict(), paths[1])
    save(network(2).state_dict(), paths[3])

    assert loaded_weights.source_of(network(2).parameters(), paths) == paths[3]
    assert loaded_weights.source_of(network(3).parameters(), paths) == ""


def test_a_checkpoint_in_lower_precision_and_a_shard_of_one_count(tmp_path):
    trained, path = network(1).bfloat16(), str(tmp_path / "last.pt")
    torch.save(trained.state_dict(), path)
    shards = [each.detach().float()[3:].clone() for each in trained.parameters()]

    assert loaded_weights.source_of(shards, [path]) == path


def test_a_weight_that_training_has_not_changed_is_no_proof(tmp_path):
    trained, path = network(1), str(tmp_path / "last.pt")
    for weight in list(trained.parameters())[2:]:
        weight.data += 0.01
    torch.save(trained.state_dict(), path)

    assert loaded_weights.source_of(network(1).parameters(), [path]) == ""
    assert loaded_weights.source_of([torch.zeros(4), torch.empty(4, device="meta")], [path]) == ""


def test_files_from_before_training_or_from_the_trial_itself_are_left_out(tmp_path):
    for time, name in enumerate(("pretrained", "first", "second", "initial"), 1):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, ns=(time, time))
    found = loaded_weights.written_between([*map(str, tmp_path.iterdir()), str(tmp_path), "gone"], 1, 3)

    assert list(found.items()) == [(str(tmp_path / "second"), 3), (str(tmp_path / "first"), 2)]


@pytest.mark.parametrize(
    ("ending", "shown"), [("", b""), ("held.release(); print('after')", b"before\nafter\nchild\n")]
)
def test_output_is_shown_only_once_it_is_released_and_then_a_childs_too(ending, shown):
    program = f"""
import subprocess
from torchpass_hpc.worker.held_output import HeldOutput
held = HeldOutput()
child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
print("before")
{ending}
child.communicate(b"child\\n")
"""
    assert subprocess.run([sys.executable, "-uc", program], capture_output=True, check=True).stdout == shown
