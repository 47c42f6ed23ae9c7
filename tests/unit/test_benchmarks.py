"""The benchmarks page says what the stored results say."""

import pytest

from benchmarks import figures, page, table

MACHINE = {"cpu": "a", "cores": 2, "memory_gib": 1, "python": "3", "torch": "2"}


def test_the_page_is_made_from_the_results():
    text = page.PAGE.read_text()
    assert page.filled(text, figures.load(figures.RESULTS)) == text


def verdicts(**results):
    """By the first cell and the last."""
    stored = {row: {"version": figures.VERSION, "machine": MACHINE} | each for row, each in results.items()}
    lines = (line.strip("| ").split(" | ") for line in table.tables(stored)["targets"].splitlines()[2:])
    return {(cells[0], cells[-1].strip("`")): cells[-2] for cells in lines}


def contestant(ratio=1.0, between=0.004, later=None):
    def stretch(seconds):
        return {"plain_step": 1, "between_steps": seconds, "agents_for_snapshots": 0.008, "agents_own": 0.004}

    counts = {"steps": 60, "snapshots": 3, "halves": [stretch(between), stretch(later or between)]}
    return stretch(between) | counts | {"ratio": ratio, "error": 0.01}


@pytest.mark.parametrize(
    ("ratio", "version", "verdict"),
    [(1.1, figures.VERSION, "met"), (1.2, figures.VERSION, "**missed**"), (1.1, 1, "not measured")],
)
def test_a_target_is_judged_by_its_median_and_only_on_todays_design(ratio, version, verdict):
    launch = {
        "version": version,
        "torchpass": figures.figure([ratio]),
        "torchrun": figures.figure([1]),
        "ratio": figures.figure([1.0, ratio, 1.3]),
    }
    found = verdicts(launch=launch)
    assert found.pop(("Launch to first step", "launch")) == verdict
    assert set(found.values()) == {"not measured"}


@pytest.mark.parametrize(
    ("ratio", "between", "verdict"),
    [
        (1.01, 0.008, "met"),
        (1.02, 0.008, "within noise"),
        (1.03, 0.008, "**missed**"),
        (0.9, 0.01, "**missed**"),
    ],
)
def test_a_lucky_ratio_does_not_hide_what_a_step_is_known_to_cost(ratio, between, verdict):
    found = verdicts(ddp={"under": {"library": contestant(ratio, between)}})
    assert found.pop(("Step time with snapshots, DDP", "ddp")) == verdict
    assert set(found.values()) == {"not measured"}


@pytest.mark.parametrize(("later", "verdict"), [(0.01, "met"), (0.02, "**missed**")])
def test_a_cost_that_grows_over_the_run_misses_its_target(later, verdict):
    found = verdicts(history={"under": {"transparent": contestant(later=later)}})
    assert found["Step time, DDP, a list of 100,000 entries", "history"] == verdict


@pytest.mark.parametrize(("replays", "verdict"), [(3, "met"), (4, "**missed**")])
def test_the_share_of_failures_that_redo_no_step(replays, verdict):
    found = verdicts(**{"failures-ddp": {"redone": [7] * replays + [0] * (20 - replays)}})
    assert found["Failures that redo no step, DDP", "failures-ddp"] == verdict


def test_a_ratio_of_sums_counts_a_cost_that_comes_only_now_and_then():
    ratio, error = figures.ratio_of_sums([1, 1, 1, 1.4], [1, 1, 1, 1])
    assert (ratio, error) == pytest.approx((1.1, 0.2))
