"""How the runs' reports and files are judged."""

import pytest
from msgspec.structs import replace

from torchpass_hpc.wire.rehearsal import LOSS, Report
from torchpass_launcher.verify.comparison import Baseline
from torchpass_launcher.verify.originals import Output


def reached(step, loss=None, **variables):
    training = {LOSS: str(step if loss is None else loss)}
    return Report("reached", step, (0, step), training, {"count": str(step)} | variables)


def restored(step, **changes):
    return replace(reached(step, **changes), kind="restored")


PLAIN = [reached(0), reached(1), reached(2)]


def judge(found, second=PLAIN, first=PLAIN):
    difference = Baseline({0: first}, {0: second}, ({}, {})).difference({0: found}, {})
    return difference and (difference.kind, difference.step, difference.variable)


@pytest.mark.parametrize(
    ("found", "difference"),
    [
        ([*PLAIN, restored(1), reached(2)], None),
        ([*PLAIN, restored(1), reached(2, loss=9)], ("step", 1, LOSS)),
        ([*PLAIN, restored(1), reached(2, count="9")], ("step", 1, "count")),
        ([*PLAIN, restored(1, count="9"), reached(2)], ("restore", 0, "count")),
        (PLAIN[:2], ("step", 1, "the number of steps")),
    ],
)
def test_the_first_difference_is_named(found, difference):
    assert judge(found) == difference


def test_the_final_state_is_compared():
    def ending(weights):
        return [*PLAIN, Report("final", 3, (0, 3), {"model.weight": weights}, {})]

    assert judge(ending("1"), ending("1"), ending("1")) is None
    assert judge(ending("2"), ending("1"), ending("1"))[2] == "model.weight"


def test_a_variable_that_differs_without_a_fault_is_left_out():
    first, second, found = ([reached(0, began=each)] for each in "123")
    assert judge(found, second, first) is None


def test_an_unrepeatable_script_is_judged_only_by_its_restores():
    second, own = [reached(0), reached(1, loss=8), reached(2)], [reached(0), reached(1, loss=9)]
    assert judge([*own, restored(1, loss=9), reached(2, loss=7)], second) is None
    assert judge([*own, restored(1, loss=1), reached(2)], second) == ("restore", 0, LOSS)


def test_an_unrepeatable_script_fails_if_a_server_has_answered_a_redone_step_differently():
    second, own = [reached(0), reached(1, loss=8), reached(2)], [reached(0), reached(1, loss=9), restored(0)]
    assert judge([*own, reached(1, loss=7), reached(2)], second) is None
    asking = replace(reached(1, loss=7), read_at="train.py line 3")
    assert judge([*own, asking, reached(2)], second) == ("step", 0, LOSS)


def test_an_unrepeatable_script_fails_if_a_variable_that_all_runs_agree_on_differs_in_a_redone_step():
    def run(loss, weight="1"):
        return [reached(0), reached(1, loss=loss, weight=weight)]

    found = [*run(3), restored(0), reached(1, loss=4, weight="2")]
    baseline = Baseline({0: run(1)}, {0: run(2)}, ({}, {}))
    difference = baseline.difference({0: found}, {})
    assert (difference.kind, difference.variable, difference.found) == ("step", "weight", "2")
    assert baseline.difference({0: [*found[:-1], reached(1, loss=3, weight="2")]}, {}) is None
    baseline.add_start({0: run(5, weight="7")})
    assert baseline.difference({0: found}, {}) is None


def files(**texts):
    return {name: Output(text, text.count("\n"), text) for name, text in texts.items()}


@pytest.mark.parametrize(
    ("first", "second", "found", "expected"),
    [
        (files(log="a\n"), files(log="a\n"), files(log="a\n"), None),
        (files(log="a\n"), files(log="a\n"), files(log="a\na\n"), ("log", "no line 2", 'line 2 "a"')),
        (files(log="1s\n"), files(log="2s\n"), files(log="3s\n"), None),
        (files(log="1s\n"), files(log="2s\n"), files(log="3s\n4s\n"), ("log", "1 line", "2 lines")),
        (files(a="x"), files(a="x"), files(), ("a", "written", "missing")),
        (files(), files(), files(b="x"), ("b", "missing", "written")),
        (files(run1="x"), files(run2="x"), files(run3="x"), None),
        (files(run1="x"), files(run2="x"), files(run3="y"), ("run3", 'line 1 "x"', 'line 1 "y"')),
        (
            files(run1="x"),
            files(run2="x"),
            files(run3="x", run4="x"),
            ("run1", "1 file like it", "2 files like it"),
        ),
        (files(red="x"), files(blue="x"), files(green="x"), None),
        (files(), files(), files(**{"/a/tmpx3_k9qzw/part": "x", "/dev/shm/psm_1": "x"}), None),
        *(
            (*(files(**{path: text}) for text in "xxy"), (path, 'line 1 "x"', 'line 1 "y"'))
            for path in ("/tmp/tmpx3_k9qzw/log", "/a/tmp_trainer/log", "/dev/shm/out/log")
        ),
    ],
)
def test_files(first, second, found, expected):
    difference = Baseline({}, {}, (first, second)).difference({}, found)
    assert (difference and (difference.variable, difference.expected, difference.found)) == expected
