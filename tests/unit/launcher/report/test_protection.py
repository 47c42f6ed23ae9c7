"""What protection costs, and what a failure would: from the workers' reports to `status` and `report`."""

import json

import pytest

from support.formed_job import job_with
from support.records import EPOCH, Written, eventful, picked, torchpass
from torchpass_hpc.wire import messages as m
from torchpass_launcher.agent.leader.monitor import ProtectionCost
from torchpass_launcher.coordinator.survivability import failure_cost_of
from torchpass_launcher.protocol.status import FailureCost
from torchpass_launcher.report.views import phrases
from torchpass_launcher.statedir.event_log import ProgressLog


def measured(directory, uses_gpu):
    """100 s: 10 are downtime, 9 are repeated, and protection takes a tenth of the 90 that train."""
    job = Written(directory)
    job.start(0, spares=["n3"])
    log = ProgressLog(directory)
    for time, step, cost in [(0, 0, 0), (25, 25, 2.5), (50, 50, 5), (61, 42, 5.1), (100, 81, 9)]:
        log.add(m.Progress(step, EPOCH + time, True, uses_gpu=uses_gpu), cost)
    log.mark_event()
    log.flush()
    job.kill(50)
    job.recover(60, 10, 41, 9)
    job.end(100)
    return job


@pytest.fixture
def totals(capsys):
    return lambda *jobs: json.loads(torchpass(capsys, "report", "--json", *(job.path for job in jobs)))[
        "totals"
    ]


def test_protection_is_not_useful_compute_and_no_second_counts_twice(tmp_path, totals):
    figures = totals(measured(tmp_path / "811", uses_gpu=True))
    assert picked(figures, "useful", "repeated", "downtime", "protection") == pytest.approx(
        (72.9, 9, 10, 8.1)
    )
    saved, idle, spent, net = (
        figures[f"gpu_hours_{each}"] for each in ("saved", "idle", "protection", "net")
    )
    assert (spent, net) == pytest.approx((8 * 8.1 / 3600, saved - idle - spent), abs=1e-5)


def test_a_job_with_no_gpu_saves_no_gpu_hours(tmp_path, totals, capsys):
    job, other = measured(tmp_path / "811", uses_gpu=False), measured(tmp_path / "812", uses_gpu=True)
    shown = torchpass(capsys, "report", job.path, "--html", tmp_path / "page.html")
    assert "protection" in shown and "GPU" not in shown + (tmp_path / "page.html").read_text()
    assert picked(totals(job), "has_gpus", "gpu_hours_saved", "gpu_hours_net") == (False, 0, 0)
    assert totals(job, other)["gpu_hours_net"] == totals(other)["gpu_hours_net"] > 0


def test_the_nodes_tell_of_their_gpus_where_the_script_says_nothing(tmp_path, totals):
    job = Written(tmp_path / "811")
    job.start(0, spares=["n3"])
    job.event(100, "job_ended", status=0, has_gpus=False)
    assert picked(totals(job), "has_gpus", "gpu_hours_idle") == (False, 0)


def test_a_record_that_lacks_the_figure_says_so(tmp_path, totals, capsys):
    old, new = eventful(tmp_path / "811"), measured(tmp_path / "812", uses_gpu=True)
    assert picked(totals(old), "protection", "is_protection_partial", "has_gpus") == (None, False, None)
    assert picked(totals(old, new), "protection", "is_protection_partial") == (8.1, True)
    shown = torchpass(capsys, "report", old.path, new.path)
    assert "unknown, and counted as useful" in shown and "at least 8.10 s" in shown


def test_the_cost_follows_the_slower_rank_through_new_processes_and_coordinators():
    cost, sums = ProtectionCost(), []
    for node, count in [("n1", 50), ("n2", 70), ("n1", 52), ("n2", 73), ("n2", 0), ("n1", 53), ("n2", 4)]:
        cost.take(node, m.Progress(0, 1.0, True, protection_seconds=count))
        sums.append(cost.seconds)
    assert sums == [0, 0, 2, 3, 3, 3, 7]


@pytest.mark.parametrize(
    ("every", "complete", "level", "expected"),
    [
        ("auto", 100, "live", FailureCost(7, 14.5, 12)),
        ("auto", 108, "live", FailureCost(0, 0.5, 12)),
        ("auto", None, "live", None),
        ("auto", 100, "refused", None),
        (5, None, "live", FailureCost(2, 4.5, 5)),
        (0, None, "live", None),
    ],
)
def test_a_failure_costs_the_optimizers_steps_since_the_complete_snapshot(every, complete, level, expected):
    job = job_with(level)
    job.budget.interval, job.budget.complete = 12, complete and m.SnapshotId((3, 0), 0, complete)
    assert failure_cost_of(job, m.Progress(28, 60.0, True, 107, every), 2.0, 60.5) == expected


def test_with_small_snapshots_the_cost_is_given_as_the_worst_case():
    job = job_with()
    job.budget.complete, job.budget.small.is_on = m.SnapshotId((0, 100), 100, 100), True
    cost = failure_cost_of(job, m.Progress(107, 60.0, True, 107, "auto"), 2.0, 60.0)
    assert phrases.failure_cost(cost).startswith("most likely no finished step; at worst 7 finished steps")
