"""`torchpass report` over all jobs of a period."""

import json
from datetime import datetime, timezone

import pytest

from support.records import EPOCH, Written, eventful, picked
from torchpass_launcher.protocol.scheduler import SchedulerError

ADDITIVE = ("wall", "downtime", "repeated", "interruptions", "gpu_hours_saved", "gpu_hours_idle")


def at(seconds):
    return datetime.fromtimestamp(EPOCH + seconds, timezone.utc).isoformat()


@pytest.fixture
def report(as_root):
    return lambda *options: json.loads(as_root("report", "--json", *options))


def remembered(site, user, job):
    record = eventful(site.home(user) / "records" / job)
    (site.links(user) / job).symlink_to(record.path)
    return record


def test_jobs_are_found_through_homes_the_queue_and_the_accounts_and_count_once(site, report, as_root):
    first = remembered(site, "ann", "1")
    (site.links("ann") / "1_0").symlink_to(first.path)
    (site.links("ann") / "deleted").symlink_to(site.home("ann") / "deleted")
    eventful(site.home("bob") / ".torchpass/2")
    site.list("2", "bob")
    eventful(site.home("bob") / "a|b/.torchpass/3")
    site.sacct.return_value = f"61002|{site.home('bob')}/a|b\n"

    summary, one = report("--since", at(0)), report(first.path)["totals"]
    assert [picked(job, "job", "user") for job in summary["jobs"]] == [
        ("1", "ann"),
        ("2", "bob"),
        ("3", "bob"),
    ]
    assert picked(summary["totals"], *ADDITIVE) == pytest.approx(
        [3 * each for each in picked(one, *ADDITIVE)], abs=1e-4
    )
    assert (summary["since"], summary["until"], summary["problems"]) == (EPOCH, None, [])
    assert [picked(node, "node", "failures") for node in summary["failing_nodes"]] == [("n1", 3), ("n3", 3)]
    assert [job["job"] for job in report("--since", at(0), "--user", "bob")["jobs"]] == ["2", "3"]

    shown = as_root("report", "--since", at(0), "--html", "page.html")
    for text in (shown, (site.directory / "page.html").read_text()):
        assert "3 jobs from" in text and "in idle spares" in text and "Nodes that keep failing" in text


def test_a_job_is_shared_out_between_the_periods_that_it_spans(site, report):
    remembered(site, "ann", "1")
    whole, early, late = (
        report("--since", at(a), "--until", at(b)) for a, b in ((0, 999), (0, 250), (250, 999))
    )
    parts = zip(picked(early["totals"], *ADDITIVE), picked(late["totals"], *ADDITIVE), strict=True)
    assert list(map(sum, parts)) == pytest.approx(picked(whole["totals"], *ADDITIVE), abs=1e-4)
    # From then on, only n4 is idle, with 4 GPUs, until it takes over at 315 s.
    assert picked(late["totals"], "wall", "gpu_hours_idle") == pytest.approx((150, 65 * 4 / 3600), abs=1e-5)
    assert [node["node"] for node in early["failing_nodes"] + late["failing_nodes"]] == ["n1", "n3"]
    assert [len(each["jobs"][0]["interruptions"]) for each in (early, late)] == [2, 1]


def test_a_period_without_jobs(site, report, as_root):
    remembered(site, "ann", "1")
    assert report()["jobs"] == report("--since", "7d")["jobs"] == report("--until", at(-1))["jobs"] == []
    assert as_root("report", "--html", "page.html").startswith("0 jobs from ")


def test_root_finds_a_job_that_slurm_has_forgotten_with_its_account(site, report):
    record = Written(site.home("bob") / "record")
    record.event(0, "job_started", job="5", account="vision", partition="gpu")
    (site.links("bob") / "5").symlink_to(record.path)
    assert picked(report("5")["jobs"][0], "user", "account", "partition") == ("bob", "vision", "gpu")


@pytest.mark.parametrize(("said", "warnings"), [("Slurm accounting storage is disabled", 0), ("refused", 1)])
def test_the_accounts_are_missed_only_where_they_are_kept(site, report, said, warnings):
    site.sacct.side_effect = SchedulerError(f"sacct failed: {said}")
    assert len(report()["problems"]) == warnings


@pytest.mark.parametrize(
    ("options", "error"),
    [
        (["--since", "2026"], '"2026" is not a time'),
        (["--until", "2026-13-01"], "is not a time"),
        (["--since", "1d", "--until", "2d"], "the period is empty"),
        (["--user", "nobody-here"], 'there is no user "nobody-here"'),
        (["811", "--since", "1d"], "Give those, or name jobs"),
    ],
)
def test_bad_periods(as_root, options, error):
    assert error in as_root("report", *options, status=2)
