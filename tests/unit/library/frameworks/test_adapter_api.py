"""An adapter meets a release of its framework that it does not know."""

import pytest

from torchpass_hpc.frameworks import adapter_api
from torchpass_hpc.source import rewriting
from torchpass_hpc.source.loop_detection import Role

FRAMEWORK = """
def fit(epochs, batches):
    seen = []
    for epoch in range(epochs):
        for name in "ab":
            seen.append(name)
        for update in range(batches):
            seen.append(update)
    return seen
"""


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(adapter_api, "failures", [])
    monkeypatch.setattr(adapter_api, "untested", [])


def test_one_that_has_the_loops_is_tried_and_said_to_be_untested(load):
    fit = load(FRAMEWORK).fit
    with adapter_api.adapting("pytest", tested="0.1"):
        adapter_api.instrument_loops(fit, epochs="for epoch in", steps="for update in")

    assert adapter_api.untested == [f"pytest {pytest.__version__} has not been tested, as 0.1 has"]
    assert [(site.role, site.node.lineno) for site in rewriting.sites[-2:]] == [
        (Role.STEPS, 7),
        (Role.EPOCHS, 4),
    ]
    assert fit(2, 1) == ["a", "b", 0] * 2 and not adapter_api.failures


def test_one_that_lacks_them_is_left_as_it_is_and_named(load):
    fit = load(FRAMEWORK).fit
    code = fit.__code__
    with adapter_api.adapting("pytest", tested="0.1"):
        adapter_api.instrument_loops(fit, epochs="for epoch in", steps="while step <")

    (failure,) = adapter_api.failures
    assert failure.startswith(f"pytest {pytest.__version__} is not laid out as 0.1 is (fit has no loop like")
    assert fit.__code__ is code and not adapter_api.untested
