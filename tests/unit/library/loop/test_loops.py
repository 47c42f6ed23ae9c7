"""The pieces of the loops that need no agent."""

import heapq
import itertools
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from tqdm import tqdm

from torchpass_hpc.loop import restart_iteration, wrappers
from torchpass_hpc.loop.epoch_cursor import marked_items
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker import snapshotter
from torchpass_hpc.worker.mailbox import Mailbox


def test_with_no_agent_the_library_is_plain_python_and_imports_no_torch():
    program = """
import sys, torchpass_hpc as tp
tp.register(anything=object())
with tp.step():
    print(list(tp.epochs("ab")), list(tp.steps(range(3, 5))), list(tp.steps("ab")), tp.is_replacement())
print("torch" in sys.modules)
"""
    printed = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert printed == "['a', 'b'] [3, 4] [(0, 'a'), (1, 'b')] False\nFalse\n"


@pytest.mark.parametrize(
    ("first", "again", "rest"),
    [
        (range(6), range(2, 9), [3, 4, 5]),
        (itertools.count(), iter(range(2, 5)), [3, 4]),
        ([8, 8, 8, 8, 16], [8, 8, 8, 8, 16], [8, 16]),
        ([{}, {}, {}, {1: 2}], [{}, {}, {}, {1: 2}], [{1: 2}]),
    ],
)
def test_epochs_go_on_from_the_jobs_turn(first, again, rest):
    mark, _ = next(itertools.islice(marked_items(first, None), 3, None))
    assert [item for _, item in marked_items(again, mark)] == rest


def test_epochs_that_differ_are_refused():
    mark, _ = list(marked_items("abc", None))[1]
    with pytest.raises(Refusal, match="does not come to the job's epoch"):
        list(marked_items("xyz", mark))


def test_a_rank_stops_at_the_first_safe_boundary_and_says_which_it_passes():
    sent = []
    mailbox = Mailbox(sent.append)
    assert mailbox.reach((0, 4), lambda _: True) is None
    mailbox.post(m.ProposeStop(1), [])
    mailbox.post(stop := m.StopAt(1, (0, 6), save=False), [])
    stops = [mailbox.reach((0, turn), lambda _, turn=turn: turn != 6) for turn in (5, 6, 7)]
    assert stops == [None, None, stop]
    assert sent == [m.EarliestStop(1, (0, 5)), m.StopMissed(1, (0, 7)), m.StopMissed(1, (0, 7))]


def test_snapshots_that_hold_up_the_steps_come_with_an_interval_that_would_fit(monkeypatch):
    sent, clock = [], SimpleNamespace(now=0.0)

    def wait():
        clock.now += 0.25

    monkeypatch.setattr(snapshotter, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(torch.autograd, "backward", torch.autograd.backward)  # The snapshotter wraps it.
    monkeypatch.setattr(snapshotter, "register_optimizer_step_pre_hook", lambda _: None)
    welcome = SimpleNamespace(snapshot_every=0, origin="fresh", rank=0, first_rank=0, nproc=1)
    mailbox = SimpleNamespace(unacknowledged=(0, 0), wait_for_acknowledgement=wait)
    waiting = snapshotter.Snapshotter(SimpleNamespace(welcome=welcome, send=sent.append), mailbox, None)
    waiting.every = 1
    for _ in range(21):
        clock.now += 0.75
        waiting.wait()
    (notice,) = sent
    assert "costs 25% of the time. --snapshot-every 7 would fit" in notice.text


class Block:
    """Swallows the first error, as a step does, and has the loop go round with `again`."""

    def __init__(self, again=None):
        self.again = again

    def __enter__(self):
        self.frame = sys._getframe(1)
        self.way = restart_iteration.find_target(self.frame, self.loop_line)

    def steps(self, items):
        self.loop_line = sys._getframe(1).f_lineno
        yield from items

    def __exit__(self, kind, *_):
        if kind:
            restart_iteration.jump(self.frame, self.way, lambda: self.again, pytest.fail)
        return True


def test_the_statements_after_a_block_that_was_cut_short_are_skipped():
    buffer, ran, tracer = Block(again=(0, ("a", 1))), [], sys.gettrace()
    for turn, (letter, divisor) in buffer.steps([(0, ("a", 0)), (1, ("b", 1))]):
        ran.append(f"before {turn}{letter}")
        if letter:
            with buffer:
                ran.append(1 // divisor)
        ran.append(f"after {turn}{letter}")
    assert ran == ["before 0a", "before 0a", 1, "after 0a", "before 1b", 1, "after 1b"]
    assert sys.gettrace() is tracer


def test_no_way_leads_out_of_another_block_or_an_inner_loop():
    buffer, ways = Block(), []
    for _ in buffer.steps([0]):
        for _ in range(1):
            with buffer:
                ways.append(buffer.way)
        try:
            with buffer:
                ways.append(buffer.way)
        finally:
            pass
    assert ways == [None, None]


def reporting():
    yield wrappers.wrapper_around(sys._getframe())


def test_what_stands_between_a_loop_and_the_script_is_told_by_its_value():
    numbered = enumerate
    assert next(iter(reporting())) == ("", False)
    assert next(iter(tqdm(reporting(), disable=True))) == ("", False)
    assert next(map(tuple, reporting())) == ("map", False)
    assert next(numbered(tqdm(reporting(), disable=True))) == (0, ("enumerate", True))
    assert next(zip(range(9), map(tuple, reporting()), strict=False)) == (0, ("zip", True))
    assert next(enumerate(each for each in reporting())) == (0, ("enumerate", True))
    assert next(heapq.merge(reporting())) == ("heapq.merge", True)
