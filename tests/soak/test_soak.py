"""A short soak, and the soak's own judgement."""

from random import Random

import pytest

from soak import faults, trees
from soak.driver import soak
from soak.growth import judge


@pytest.mark.timeout(900)
@pytest.mark.long
@pytest.mark.parametrize("snapshot_every", ["auto", 1])
def test_ten_random_faults_change_no_bit(tmp_path, snapshot_every):
    # A kill between two steps is rightly a warm restart, and among ten faults one is already a tenth.
    findings = soak(tmp_path, 10, seed=1, least_live=0.7, snapshot_every=snapshot_every)
    assert [finding.text for finding in findings if not finding.holds] == []


@pytest.mark.timeout(900)
@pytest.mark.long
def test_six_random_faults_change_no_file(tmp_path):
    # A failure during an async_save restarts all ranks, so none may live long enough to show a leak.
    findings = soak(
        tmp_path, 6, seed=1, least_live=0.3, has_files=True, snapshot_every=7, judges_growth=False
    )
    assert [finding.text for finding in findings if not finding.holds] == []


def test_trees_differ_by_a_repeated_line_or_a_stray_file_and_not_by_the_order_of_ranks(tmp_path):
    def tree(name, files):
        (tmp_path / name).mkdir()
        for file, text in files.items():
            (tmp_path / name / file).write_text(text)
        return tmp_path / name

    wanted = tree("wanted", {"all.lines": "0\n1\n"})
    assert trees.compare(tree("swapped", {"all.lines": "1\n0\n"}), wanted).holds
    assert not trees.compare(tree("repeated", {"all.lines": "0\n1\n1\n"}), wanted).holds
    assert not trees.compare(tree("stray", {"all.lines": "0\n1\n", "more": ""}), wanted).holds


def test_a_seed_fixes_the_plan_and_even_a_short_one_has_each_kind_of_fault():
    assert faults.plan(200, Random(1)) == faults.plan(200, Random(1)) != faults.plan(200, Random(2))
    assert set(faults.plan(10, Random(1))) == set(faults.plan(200, Random(1))) - {faults.kill_agent}


@pytest.mark.parametrize(("kind", "leak"), [("threads", 0.1), ("descriptors", 0.1), ("MiB", 0.1)])
def test_a_slow_leak_fails_it_and_a_burst_does_not(kind, leak):
    steady = {"threads": 9, "descriptors": 30, "MiB": 300}
    assert not judge("rank", [steady | {kind: steady[kind] + swap * leak} for swap in range(200)]).holds
    assert judge("rank", [*[steady] * 199, steady | {kind: 999}]).holds
