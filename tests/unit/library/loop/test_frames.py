"""Which frames can stand in for those of an earlier epoch, and which sources can be had again."""

import itertools
import runpy
import sys
import textwrap

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from torchpass_hpc.data import recipes, track_loaders
from torchpass_hpc.loop import sources
from torchpass_hpc.loop.frames import LoopFrames, OuterLoop
from torchpass_hpc.refusal import Refusal

SCRIPT = """\
import contextlib, torch
def train(*_):
    for _ in steps():
        pass
    return 0
@torch.enable_grad()
def decorated():
    return train()
def with_closure():
    step = 0
    rate = lambda: step
    for step in steps():
        pass
total, history, alias = 0, {"train": []}, train
for epoch in epochs():
"""


def run(tmp_path, body):
    """Returns the obstacle to going back from the last step loop to the first."""
    outer, routes, obstacles = [], [], []

    def epochs():
        frame = sys._getframe(1)
        outer.append(OuterLoop(object(), id(frame), frame.f_lineno))
        return range(2)

    def steps():
        frames = LoopFrames(sys._getframe(1), sys._getframe(1).f_lineno, outer)
        routes.append(frames.route)
        obstacles.append(frames.obstacle(routes[0]))
        yield 0
        frames.check(routes[0])

    (path := tmp_path / "script.py").write_text(SCRIPT + textwrap.indent(body, "    ") + "\n")
    runpy.run_path(str(path), {"epochs": epochs, "steps": steps})
    return obstacles[-1]


@pytest.mark.parametrize(
    ("body", "obstacle"),
    [
        ("for _ in steps(): pass", ""),
        ("total = alias(epoch)", ""),
        ("history['train'].append(float(train(epoch, len(history))))", ""),
        ("try:\n  if epoch >= 0:\n    with torch.autocast('cpu'):\n      train()\nfinally:\n  pass", ""),
        ("total += train()", "worked out a value"),
        ("print(epoch, train())", "worked out a value"),
        ("list(map(train, [epoch]))", "worked out a value"),
        ("[train() for _ in [epoch]]", "statement"),
        ("for _ in [epoch]:\n  train()", "a plain `for` loop"),
        ("with contextlib.suppress():\n  train()", "a `with` block"),
        ("try:\n  1 / 0\nexcept Exception:\n  train()", "cannot be followed"),
        ("decorated()", "torch/utils/_contextlib.py"),
        ("with_closure()", "its variable `step`"),
        ("if epoch:\n  train()\nelse:\n  train()", "another step loop"),
    ],
)
def test_frames_stand_in_only_if_all_that_they_hold_is_in_variables(tmp_path, body, obstacle):
    found = run(tmp_path, body)
    assert obstacle in found and bool(found) == bool(obstacle)


def test_an_object_that_a_statement_has_looked_up_must_stay_in_its_variable(tmp_path):
    body = "def rebind():\n  for _ in steps():\n    history['train'] = []\nhistory['train'].append(rebind())"
    with pytest.raises(Refusal, match="is another object"):
        run(tmp_path, body)


def test_an_iterator_is_made_again_unless_something_else_can_read_it():
    source = itertools.islice(enumerate(zip([1, 2, 3], range(5, 9), strict=False), 1), 1, 3)
    recipe, parts = recipes.take_apart(source)
    assert list(source) == list(recipe.build(parts)) == [(2, (2, 6)), (3, (3, 7))]
    held = iter([1, 2])
    assert recipes.take_apart(enumerate(held))[0] is None
    assert recipes.take_apart(zip(held, [1], strict=False))[0] is None
    assert recipes.take_apart(enumerate(each for each in [1]))[0] is None


def test_a_source_is_saved_only_if_the_epoch_has_made_little_of_it():
    track_loaders()
    large = TensorDataset(torch.empty(1 << 24))

    def is_saved(source, *from_setup):
        return sources.is_worth_saving((source,), lambda thing: any(thing is each for each in from_setup))

    assert is_saved(DataLoader(large, 2, shuffle=True), large)
    assert is_saved(torch.arange(100).split(10))
    assert not is_saved(DataLoader(large, 2))
    assert not is_saved([itertools.count()])
