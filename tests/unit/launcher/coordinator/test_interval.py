"""The coordinator's part in the rounds of snapshots."""

from support.formed_job import job_with
from torchpass_hpc.wire import messages as m
from torchpass_launcher.coordinator import budget
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator.concerns import RetryBudget


def mark(step):
    return m.SnapshotId((0, step), step, step)


def run_round(job, held_by_node, stall):
    """Returns the plan for the next."""
    job.budget.round = job.budget.round or (0, 0)
    number = job.budget.round
    for node in job.training():
        budget.take_offer(job, node, m.SnapshotOffer(number, (0, 99)))
    for node, held in zip(job.training(), held_by_node, strict=True):
        budget.take_report(job, node, m.SnapshotDone(number, tuple(map(mark, held)), stall, 0.0, 0.5))
    return job.actions[-1].message


def logged(job, event):
    return [each.reason for each in job.actions if isinstance(each, e.Log) and each.event == event]


def test_the_interval_follows_the_cost_and_the_log_tells_only_of_large_changes():
    job = job_with()
    stalls = (1.0, 1.2, 0.1)
    plans = [run_round(job, [[step]] * 2, stall) for step, stall in enumerate(stalls)]
    assert [(plan.keep, plan.steps) for plan in plans] == [((0, 0), 200), ((0, 1), 240), ((0, 2), 20)]
    first, second = logged(job, "snapshot_interval")
    assert "200 steps (100 s)" in first and "20 steps (10 s)" in second


def test_ranks_that_keep_missing_each_other_get_longer_notice_and_the_user_is_told():
    job = job_with()
    run_round(job, [[1]] * 2, 1.0)
    plans = [run_round(job, [[1, step], [1]], 1.0) for step in range(2, 14)]
    assert {plan.keep for plan in plans} == {(0, 1)} and plans[1].lead == 2 * plans[0].lead
    (warning,) = logged(job, "notice")
    assert "a failure goes back to step 1" in warning


def test_far_from_a_snapshot_a_rank_is_judged_by_how_far_the_job_has_got():
    def judgements(*failures):
        retries = RetryBudget()
        return [retries.judge(rank, 1, 0.0, reached) for rank, reached in failures]

    assert judgements((0, 35), (0, 35), (1, 55), (0, 14)) == ["retry"] * 4
    assert judgements((0, 35), (0, 14), (0, 35)) == ["retry", "retry", "move"]
