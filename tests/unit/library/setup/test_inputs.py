"""A job that resumes another keeps the paths that it was given itself."""

import sys
from pathlib import Path

import pytest

from torchpass_hpc.setup.inputs import Inputs


@pytest.mark.parametrize(
    ("own", "saved", "is_explained"),
    [
        ("second/logs", "first/logs", True),
        (Path("/data/b/part"), Path("/data/a/part"), True),
        ("run-two", "run-one", True),
        ("second/step-0", "first/step-9", False),
        ("second", "third", False),
        (2, 1, False),
    ],
)
def test_only_a_value_that_follows_from_a_changed_input_stays(monkeypatch, own, saved, is_explained):
    def inputs(out, name, count, data):
        monkeypatch.setattr(sys, "argv", ["train.py", "--out", out, f"--name={name}", "--count", count])
        monkeypatch.setenv("DATA", data)
        return Inputs()

    earlier, later = inputs("first/", "one", "1", "/data/a"), inputs("second/", "two", "2", "/data/b")
    assert not later.explain_difference(own, saved)
    later.compare_with(earlier.summary)
    assert later.explain_difference(own, saved) == is_explained
