"""The benchmarks page says what the stored results say."""

import pytest

from benchmarks import figures, page, table

MACHINE = {"cpu": "a", "cores": 2, "memory_gib": 1, "python": "3", "torch": "2"}


def test_the_page_is_made_from_the_results():
    text = page.PAGE.read_text()
    assert page.filled(text, figures.load(figures.RESULTS)) == text


@pytest.mark.parametrize(("ratio", "verdict"), [(1.1, "met"), (1.2, "**missed**")])
def test_a_target_is_judged_by_its_median(ratio, verdict):
    launch = {
        "machine": MACHINE,
        "torchpass": figures.figure([ratio]),
        "torchrun": figures.figure([1]),
        "ratio": figures.figure([1.0, ratio, 1.3]),
    }
    lines = table.tables({"launch": launch})["targets"].splitlines()[2:]
    verdicts = {line.split(" | ")[-1]: line.split(" | ")[-2] for line in lines}
    assert verdicts.pop("`launch` |") == verdict
    assert set(verdicts.values()) == {"unmeasured"}


@pytest.mark.parametrize(
    ("ratio", "boundary", "verdict"),
    [(1.01, 0.01, "met"), (1.1, 0.01, "within noise"), (0.9, 0.018, "**missed**")],
)
def test_a_lucky_ratio_does_not_hide_what_a_step_is_known_to_cost(ratio, boundary, verdict):
    def case(ratio, boundary, agents):
        samples = {"step": ratio, "ratio": ratio, "boundary": boundary}
        return {key: figures.figure([each]) for key, each in samples.items()} | {"agents_cpu": agents}

    ours = case(ratio, boundary, 0.01)
    ddp = {"machine": MACHINE, "torchrun": case(1, 0, 0), "snapshots": ours, "no snapshots": ours}
    lines = table.tables({"ddp": ddp})["targets"].splitlines()
    assert next(line for line in lines if "with snapshots, DDP" in line).split(" | ")[-2] == verdict


@pytest.mark.parametrize(("count", "ends"), [(3, (1, 3)), (100, (40, 61))])
def test_the_interval_of_a_median_is_that_of_the_sign_test(count, ends):
    interval = figures.interval(figures.figure(range(count, 0, -1)))
    assert (interval["low"], interval["high"]) == ends
