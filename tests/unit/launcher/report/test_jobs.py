"""`torchpass jobs`."""

import json
import time

import pytest

from support.formed_job import job_with
from support.records import Written, picked, publish_status, torchpass
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.scheduler import NodeFlag, SchedulerError
from torchpass_launcher.report import registry, untrusted
from torchpass_launcher.statedir.run_dir import RunDir


@pytest.fixture
def jobs(as_root):
    return lambda *options: json.loads(as_root("jobs", "--json", *options))["jobs"]


def test_root_sees_every_users_running_job_and_no_other(site, jobs, as_root):
    site.run("811", "ann")
    site.run("812", "ann").end(10)
    site.list("813", "bob")
    (elsewhere := Written(site.home("bob") / "record")).start(0)
    publish_status(elsewhere.path, job_with(spares=0), id="99")
    (site.links("bob") / "99").symlink_to(elsewhere.path)
    site.list("99", "bob")

    assert [picked(job, "job", "user", "account", "partition", "state", "step") for job in jobs()] == [
        ("99", "bob", "vision", "gpu", "training", 4120),
        ("811", "ann", "vision", "gpu", "training", 4120),
    ]
    assert [" ".join(line.split()) for line in as_root("jobs").splitlines()[2:]] == [
        "99 bob gpu training 4120 2 0 0 requeue",
        "811 ann gpu training 4120 2 1 0 live swap",
    ]
    assert json.loads(as_root("status", "99", "--json"))["state_dir"] == str(elsewhere.path)


def test_what_a_drain_would_do_to_each_job_on_the_node(site, jobs, as_root):
    drained = job_with()
    drained.nodes["n3"].flag = NodeFlag("drain")
    site.run("1", "ann")
    site.run("2", "bob", job_with(level="restart", spares=2), nodes="n[1-4]")
    site.run("3", "bob", drained)

    def effects(node):
        return [
            (job["job"], *picked(job["drain"], "role", "rung", "frees_node")) for job in jobs("--node", node)
        ]

    assert effects("n2") == [
        ("1", "training", "live_swap", True),
        ("2", "training", "warm_restart", True),
        ("3", "training", None, False),
    ]
    assert effects("n3") == [
        ("1", "spare", None, True),
        ("2", "spare", None, True),
        ("3", "vacated", None, None),
    ]
    assert effects("n1")[0] == ("1", "training", "live_swap", False)
    assert "`torchpass snapshot 1 --requeue` frees it" in as_root("jobs", "--node", "n1")
    assert "a live swap, with no step redone; 0 spares left" in as_root("jobs", "--node", "n2")
    assert as_root("jobs", "--node", "n7") == "No protected job that you may see holds n7.\n"
    assert "is not one node's name" in as_root("jobs", "--node", "n[1-2]", status=2)


def test_a_node_from_the_queue_counts_for_the_job_that_it_serves(site, jobs):
    view = job_with()
    view.nodes["n2.900"] = back = view.nodes.pop("n3")
    back.name, view.nodes["n2"].is_gone = "n2.900", True
    site.run("811", "ann", view, nodes="n1")
    site.list("900", "ann", nodes="n2", name="torchpass-spare.811.key")
    site.list("901", "bob", nodes="n5", name="torchpass-spare.811.key")
    assert [(job["job"], job["drain"]["role"]) for job in jobs("--node", "n2")] == [("811", "spare")]
    assert jobs("--node", "n5") == []


def test_a_job_whose_record_is_missing_shared_or_stale_is_not_called_safe(site, as_root):
    site.list("1", "ann", comment="torchpass: spares=n3 vacated=none")
    publish_status(site.run("2", "ann").path, id="7")
    publish_status(site.run("3", "ann").path, time=time.time() - 9000)
    found = json.loads(as_root("jobs", "--node", "n2", "--json"))
    assert [(job["state"], job["drain"]["frees_node"]) for job in found["jobs"]] == [
        (None, None),
        (None, None),
        ("stale", None),
    ]
    assert "job 1: its record is neither" in found["problems"][0]
    assert "job 2: job 7 is using its state directory too" in found["problems"][1]


def test_a_user_does_not_see_a_job_whose_record_is_closed(site, jobs, mocker):
    site.run("811", "ann", comment="torchpass: spares=n3 vacated=none")
    mocker.patch.object(untrusted, "is_root", return_value=False)
    mocker.patch.object(untrusted, "_open", side_effect=PermissionError(13, "Permission denied"))
    assert jobs() == []


def test_without_slurm_the_users_own_jobs_are_listed(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))
    (record := Written(tmp_path / "local-1")).start(0)
    publish_status(record.path)
    (run := RunDir(record.path, "key")).create()
    run.claim(p.Claim(0, "n1", ()))
    registry.remember("local-1", record.path)

    found = json.loads(torchpass(capsys, "jobs", "--json", "--node", "n2"))
    assert ([job["drain"]["rung"] for job in found["jobs"]], found["problems"]) == (["live_swap"], [])
    found = json.loads(torchpass(capsys, "jobs", "--json", squeue=SchedulerError("squeue failed: timed out")))
    assert (len(found["jobs"]), found["problems"]) == (1, ["squeue failed: timed out. Jobs may be missing."])
