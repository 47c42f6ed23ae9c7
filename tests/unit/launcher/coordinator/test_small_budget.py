"""Small snapshots and full ones together stay within the budget."""

import pytest

from support.formed_job import job_with
from torchpass_hpc.wire import messages as m
from torchpass_launcher.coordinator import budget
from torchpass_launcher.coordinator import events as e


def end_round(job, step_seconds=0.5):
    """A full snapshot costs 1 s. Returns the plan for the next."""
    number = job.budget.round = job.budget.round or (0, 0)
    for node in job.training():
        budget.take_report(job, node, m.SnapshotDone(number, (), 1.0, 0.0, step_seconds))
    return latest_plan(job)


def report(job, seconds, obstacle=""):
    for node in job.training():
        budget.take_small_report(job, node, m.SmallReport(seconds, 0.5, obstacle))
    return latest_plan(job)


def latest_plan(job):
    plan = [each.message for each in job.actions if isinstance(each, e.Send)][-1]
    return plan.takes_small, plan.steps


def told(job):
    logs = (each for each in job.actions if isinstance(each, e.Log) and each.event == "small_snapshots")
    return [(each.details["are_taken"], each.reason.rpartition(": ")[2]) for each in logs]


def test_full_snapshots_come_less_often_to_pay_for_small_ones():
    job = job_with()
    assert end_round(job) == (True, 200)
    assert report(job, 0.0025) == (True, 400)
    assert told(job) == [(True, "each costs 2.5 ms, which is 0.50% of a step")]


def test_dear_ones_are_turned_off_at_once_and_probed_again_when_that_is_paid_for():
    job = job_with()
    end_round(job)
    assert report(job, 0.004) == (False, 205)
    job.now += 99
    assert end_round(job) == (False, 205)
    job.now += 2
    assert end_round(job) == (True, 200)
    assert report(job, 0.004) == (False, 205)
    assert told(job) == [(False, "one costs 4 ms, which is 0.80% of a step, and snapshots.overhead is 1.00%")]


def test_ranks_that_take_none_leave_the_whole_budget_to_full_snapshots():
    job = job_with()
    end_round(job)
    assert report(job, 0.0, "no other rank has the same weights") == (True, 200)
    assert told(job) == [(False, "no other rank has the same weights")]


@pytest.mark.parametrize(
    ("slots", "step_seconds", "why"), [(1, 0.5, "only one rank"), (2, 0.01, "too short")]
)
def test_no_probe_is_made_where_its_result_is_known(slots, step_seconds, why):
    job = job_with(slots=slots)
    assert end_round(job, step_seconds)[0] is False
    assert why in told(job)[0][1]
