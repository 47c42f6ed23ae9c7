"""The checksums that every step takes."""

import random

import numpy as np
import pytest
import torch

from torchpass_hpc.data import attributes
from torchpass_hpc.values import digest, known_sums, rng, samples


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x[:, :-1], lambda x: x.permute(0, 2, 1), lambda x: x.numpy()]
)
def test_a_sample_of_a_large_batch_shows_a_change_in_any_row(view):
    batch = torch.zeros(32, 96, 96)
    first = samples.BatchSample({"x": view(batch)}).digest()
    assert samples.BatchSample({"x": view(batch.clone())}).digest() == first
    for row in range(len(batch)):
        changed = batch.clone()
        changed[row] += 1
        assert samples.BatchSample({"x": view(changed)}).digest() != first


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:, :-1]])
def test_the_samples_of_successive_steps_leave_out_no_element(view):
    batch, changed = torch.zeros(2, 300, 301)
    changed[123, 45] = 1
    turns = range(1, 25)
    assert any(samples.of_tensor(view(batch), n) != samples.of_tensor(view(changed), n) for n in turns)


@pytest.mark.parametrize(
    "draw",
    [random.random, lambda: random.gauss(0, 1), np.random.rand, np.random.randn, lambda: torch.rand(1)],
)
def test_the_quick_capture_of_the_global_generators_misses_no_draw(draw):
    for _ in range(4):  # Every other normal number is a spare one, and moves no generator.
        draw()
        captured = {path[1]: each for path, each in attributes.capture_globals().items()}
        captured.pop("imports", None)
        assert captured == {name: rng.freeze_state(name, each) for name, each in rng.capture().items()}


def test_a_source_that_is_captured_again_and_again_shows_each_change():
    class Source:
        def __init__(self):
            self.count, self.parts = 0, [random.Random(1)]

    source = Source()
    state = attributes.AttributeState({"source": source})
    for change in (
        lambda: source.parts[0].random(),
        lambda: setattr(source, "count", 1),
        lambda: source.parts.append(random.Random(2)),
        lambda: setattr(source, "added", 1),
    ):
        before = [state.capture() for _ in range(3)][-1]
        change()
        assert before != state.capture() == attributes.AttributeState({"source": source}).capture()


def test_a_stored_digest_of_a_batch_does_not_follow_the_quick_sum(monkeypatch):
    batch = {"x": torch.arange(4)}
    stored = digest.digest(batch, tensors_only=True)
    monkeypatch.setattr(known_sums, "compute", lambda _: 0)  # As for a large tensor on a GPU.
    assert digest.of_batch(batch) == stored != digest.digest(batch, tensors_only=True)
