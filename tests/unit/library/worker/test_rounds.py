"""A rank's part in the rounds of snapshots, and its measure of their cost, on a clock of the test's."""

import pytest

from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker.rounds import SnapshotRounds
from torchpass_launcher.coordinator.budget import interval_for, merge

ROUND = (0, 1)


class Rank:
    def __init__(self):
        self.now, self.sent, self.taken, self.loop, self.index = 0.0, [], [], 0, 0
        self.rounds = SnapshotRounds(self.sent.append, True, lambda: self.now)
        self.step(count=2)

    def step(self, seconds=1.0, count=1, stall=0.0, crosses=True, is_quiet=True):
        for _ in range(count):
            mark = m.SnapshotId((self.loop, self.index), self.index, self.loop * 100 + self.index)
            if is_due := self.rounds.arrive(mark, ends_step=True, is_safe=True):
                self.rounds.make_room()
                self.rounds.note_taken(mark, is_for_stop=False)
                self.taken.append(mark.boundary)
                self.now += stall
            self.rounds.leave(is_due, is_quiet)
            if crosses and self.taken:
                self.rounds.obey(m.SnapshotReplicated(self.taken[-1]))
            self.now, self.index = self.now + seconds, self.index + 1

    def plan(self, steps, step_seconds=1.0, lead=0.1):
        self.rounds.obey(m.PlanSnapshot(ROUND, self.taken[-1], steps, step_seconds, lead))

    def order_next(self):
        self.rounds.obey(m.SnapshotAt(ROUND, (self.loop, self.index)))

    def told(self, kind):
        return [each for each in self.sent if isinstance(each, kind)]


def test_the_next_snapshot_is_offered_an_interval_after_the_last_and_the_one_before_that_makes_room():
    rank = Rank()
    rank.plan(steps=10)
    rank.step(count=8)
    assert not rank.told(m.SnapshotOffer)
    rank.step()
    (offer,) = rank.told(m.SnapshotOffer)
    rank.rounds.obey(m.SnapshotAt(ROUND, offer.boundary))
    rank.step(count=5)
    assert rank.taken == [(0, 0), (0, 1), (0, 11)]
    assert rank.told(m.SnapshotEvicted) == [m.SnapshotEvicted((0, 0))]
    assert [mark.boundary for mark in rank.told(m.SnapshotDone)[0].held] == [(0, 1), (0, 11)]


def test_an_order_that_comes_too_late_costs_no_snapshot_and_keeps_the_last():
    rank = Rank()
    rank.step(count=5)
    rank.rounds.obey(m.SnapshotAt(ROUND, (0, 6)))
    rank.step(count=5)
    assert [mark.boundary for mark in rank.told(m.SnapshotDone)[0].held] == rank.taken == [(0, 0), (0, 1)]


def test_steps_that_have_become_far_longer_do_not_put_the_next_snapshot_off():
    rank = Rank()
    rank.plan(steps=1000, step_seconds=0.001)
    rank.step(seconds=6.0, count=3)
    assert rank.told(m.SnapshotOffer)


def test_no_boundary_is_offered_while_a_write_is_in_flight():
    rank = Rank()
    rank.step(is_quiet=False)
    rank.plan(steps=1)
    rank.step(count=5, is_quiet=False)
    assert not rank.told(m.SnapshotOffer)
    rank.step()
    assert rank.told(m.SnapshotOffer)


def test_an_offer_reaches_beyond_epochs_that_are_shorter_than_an_order_takes():
    rank = Rank()
    for rank.loop in (1, 2, 3):
        rank.index = 0
        rank.step(count=2)
    rank.plan(steps=1, lead=10.0)
    assert rank.told(m.SnapshotOffer)[0].boundary == (9, 1)


def test_a_stop_calls_off_the_snapshot_that_is_on_its_way_before_it_answers():
    rank = Rank()
    rank.plan(steps=1)
    rank.order_next()
    rank.step(crosses=False)
    rank.rounds.obey(m.ProposeStop(7, keep=(0, 1)))
    assert rank.sent[-1] == m.SnapshotEvicted((0, 2)) and rank.rounds.holds((0, 1))
    assert not rank.told(m.SnapshotDone)


def test_the_cost_has_the_stall_and_the_slower_steps_after_it_but_no_evaluation():
    rank = Rank()
    for _ in range(5):
        rank.step(count=5)
        rank.step(seconds=600.0)
        rank.order_next()
        rank.step(seconds=1.5, count=3, stall=0.25, crosses=False)
        rank.step(seconds=1.5)
    done = rank.told(m.SnapshotDone)[-1]
    assert (done.stall, done.delay, done.step_seconds) == pytest.approx((0.25, 2.0, 1.0))
    assert interval_for(done.stall + done.delay, done.step_seconds, 0.01) == 225


def test_a_snapshot_counts_only_if_all_have_it_and_costs_what_it_costs_the_slowest():
    old, new = (m.SnapshotId((0, step), step, step) for step in (1, 9))
    reports = [m.SnapshotDone(ROUND, (old, new), 0.1, 0.4, 2.0), m.SnapshotDone(ROUND, (old,), 0.3, 0.0, 0.0)]
    assert merge(reports) == m.SnapshotDone(ROUND, (old,), 0.3, 0.4, 2.0)


@pytest.mark.parametrize(("searched", "cost"), [(0.25, 1.0), (5.0, 2.0)])
def test_searches_between_loops_count_towards_the_next_snapshot_but_cannot_put_it_off_for_ever(
    searched, cost
):
    rank = Rank()
    for _ in range(2):
        rank.rounds.note_search(searched)
        rank.rounds.note_search(searched)
        rank.order_next()
        rank.step(stall=0.5)
    assert [each.stall for each in rank.told(m.SnapshotDone)] == [cost, cost]
