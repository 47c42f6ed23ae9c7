"""Status, report, metrics and the hook, on real jobs with faults."""

import base64
import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.agents import agents, coordinator, run_dir
from support.local_job import site_settings
from support.records import picked, torchpass
from support.waiting import wait_until

IDENTITY = ("job_id", "user", "account", "partition")
SPLIT = ("useful", "repeated", "downtime", "protection")


@pytest.fixture
def ask(capsys):
    return lambda command, job: json.loads(torchpass(capsys, command, job.state_dir, "--json"))


def wait_for_status(job, ask, **fields):
    def look():
        status = ask("status", job) if job.events() else {}
        return status if all(status.get(name) == value for name, value in fields.items()) else None

    return job.wait_for(look, f"a status with {fields}")


def metrics(path):
    samples = (
        sample for family in text_string_to_metric_families(path.read_text()) for sample in family.samples
    )
    return {
        (sample.name, *(value for name, value in sample.labels.items() if name not in IDENTITY)): sample.value
        for sample in samples
    }


def roles(status):
    return [picked(node, "name", "role", "ranks") for node in status["nodes"]]


def outlook(status):
    return [status["survives"][trouble]["rung"] for trouble in ("drain", "worker_failure", "node_loss")]


def delivered(directory):
    return [json.loads(line) for line in (directory / "alerts").read_text().splitlines()]


def test_a_job_is_followed_through_a_move_a_kill_and_the_loss_of_its_coordinator(
    train, tmp_path, ask, capsys
):
    (collected := tmp_path / "collected").mkdir()
    # No call returns before the job has ended, so nothing in the job can have waited for one.
    hook = "cat >> alerts; env >> given; until grep -q job_ended alerts; do sleep 0.3; done; exit 1"
    monitoring = {"hook": ["sh", "-c", hook], "hook_timeout": 600, "metrics_directory": str(collected)}
    env = site_settings(tmp_path, monitoring=monitoring) | {"TEST_FAULTS": "1:8:optimizer:SIGKILL"}
    job = train("range", [4, 12], "own_loop.py", nodes=2, env=env)

    status = wait_for_status(job, ask, state="training", step=4)
    assert roles(status) == [("n1", "training", [0]), ("n2", "training", [1]), ("n3", "spare", [])]
    assert outlook(status) == ["live_swap"] * 3 and status["steps_per_second"] > 0
    assert picked(status["failure_cost"], "steps", "interval_steps") == (0, 1)
    assert 0 < status["protection_share"] <= 1
    assert job.migrate("n2").returncode == 0
    wait_for_status(job, ask, state="training", step=12, interruptions=2)
    (copy,) = collected.glob("*.prom")
    job.wait_for(lambda: metrics(copy)["torchpass_step",] == 12, "the metrics")
    assert metrics(copy)["torchpass_survives", "node_loss"] == 1
    assert metrics(copy)["torchpass_snapshot_interval_steps",] == 1

    assert coordinator(job) == "n1"
    agents(job)["n1"].kill()
    job.wait_for(lambda: job.events("node_lost"), "the loss to be noticed")
    job.let_go()
    assert job.wait() == 0

    status, summary = ask("status", job), ask("report", job)
    assert picked(status, "state", "exit_status", "step") == ("finished", 0, 15)
    assert roles(status) == [("n1", "lost", []), ("n2", "training", [0]), ("n3", "training", [1])]
    lines, closings = (
        summary["jobs"][0]["interruptions"],
        job.events("move_finished") + job.events("recovery_finished"),
    )
    assert [picked(line, "kind", "nodes") for line in lines] == [
        ("migrate", ["n2"]),
        ("killed", ["n3"]),
        ("lost", ["n1"]),
    ]
    for line, closing in zip(lines, closings, strict=True):
        assert picked(line, "rung", "step", "steps_redone") == picked(closing, "rung", "step", "steps_redone")
        assert line["downtime_seconds"] == pytest.approx(
            line["detection_seconds"] + closing["pause_seconds"], abs=0.01
        )
    first, *_, last = job.events()
    assert sum(picked(summary["totals"], *SPLIT)) == pytest.approx(last["time"] - first["time"], abs=0.01)

    final = metrics(job.state_dir / "metrics.prom")
    assert (final["torchpass_interruptions_total", "live_swap"], final["torchpass_exit_status",]) == (3, 0)
    assert list(collected.iterdir()) == []
    assert [event for event in job.events() if event not in delivered(tmp_path)] == []
    assert "monitoring.hook exits with status 1" in job.stderr

    shown = torchpass(capsys, "report", job.state_dir, "--html", tmp_path / "page.html")
    shown += torchpass(capsys, "status", job.state_dir) + json.dumps([status, summary])
    shown += "".join((tmp_path / name).read_text() for name in ("page.html", "given", "alerts"))
    shown += (job.state_dir / "metrics.prom").read_text()
    secret = run_dir(job).secret()
    assert secret.hex() not in shown and base64.b64encode(secret).decode() not in shown


@pytest.mark.long
def test_a_cold_restart_is_measured_by_the_scripts_own_steps(train, ask):
    env = {"TEST_FAULTS": "1:11:forward:SIGKILL"}
    options = ["--snapshot-every", 0, "--max-restarts", 1]
    job = train("range", [10], "own_loop.py", nodes=2, spares=0, options=options, env=env)
    assert outlook(wait_for_status(job, ask, state="training", step=10)) == [None, "cold_restart", None]
    job.let_go()
    assert job.wait() == 0

    (line,) = ask("report", job)["jobs"][0]["interruptions"]
    assert picked(line, "rung", "step", "is_repeated_estimated") == ("cold_restart", 2, False)
    assert line["steps_redone"] in (8, 9)
    assert line["downtime_seconds"] > job.events("recovery_finished")[0]["pause_seconds"]
    assert line["repeated_seconds"] > 0


@pytest.mark.long
@pytest.mark.parametrize("node", ["n1", "n2"], ids=["coordinator", "other"])
def test_a_silent_nodes_detection_is_part_of_the_downtime(train, tmp_path, ask, node):
    job = train(script="stepper.py", nodes=2, env=site_settings(tmp_path, heartbeat={"timeout": 4}))
    job.wait_for(lambda: job.events() and (ask("status", job)["step"] or 0) > 10, "some steps")
    (silent := agents(job)[node]).suspend()
    for process in silent.children(recursive=True):
        process.suspend()
    job.wait_for(lambda: job.events("recovery_finished"), "the recovery")
    silent.kill()
    job.let_go()
    assert job.wait() == 0

    (line,) = ask("report", job)["jobs"][0]["interruptions"]
    assert picked(line, "kind", "nodes", "to") == ("lost", [node], ["n3"])
    assert line["detection_seconds"] > 3.5


@pytest.mark.long
def test_a_watch_follows_a_job_whose_agents_all_die_and_the_launcher_calls_the_hook(
    train, launch, tmp_path, ask
):
    env = site_settings(tmp_path, monitoring={"hook": ["sh", "-c", "cat >> alerts"]})
    job = train("range", [4], "own_loop.py", nodes=2, spares=0, env=env)
    wait_for_status(job, ask, state="training", step=4)
    watch = launch("torchpass", "status", "--watch", "--json", name="watch")
    watch.wait_for(lambda: watch.stdout, "the first line")

    for agent in (doomed := agents(job).values()):
        agent.suspend()
    for agent in doomed:
        agent.kill()

    assert (job.wait(), watch.wait()) == (75, 0)
    first, *_, last = map(json.loads, watch.stdout.splitlines())
    assert (first["state"], last["state"], last["exit_status"]) == ("training", "failed", 75)
    assert job.events("job_ended")[0] in delivered(tmp_path)


@pytest.mark.long
def test_a_cancelled_moves_pause_is_on_record_and_a_killed_job_goes_stale(train, tmp_path, ask):
    env = site_settings(tmp_path, heartbeat={"timeout": 3}, monitoring={"metrics_directory": "/missing"})
    job = train("functions load_raises", [4, 8], nodes=2, env=env)
    assert job.migrate("n2").returncode == 1
    wait_for_status(job, ask, state="training", step=8)
    job.kill()

    wait_until(lambda: ask("status", job)["is_stale"], "the record to go stale", interval=1)
    (summary,) = ask("report", job)["jobs"]
    ((line,), (cancelled,)) = summary["interruptions"], job.events("move_cancelled")
    assert line["outcome"] == "cancelled" and line["downtime_seconds"] > 0
    assert line["downtime_seconds"] == pytest.approx(cancelled["pause_seconds"], abs=0.001)
    assert job.events("job_ended") == [] and summary["ended"] > cancelled["time"]
    assert job.stderr.count("cannot write the job's status or metrics to /missing") == 1


@pytest.mark.long
def test_the_status_and_the_report_say_what_snapshots_on_a_budget_cost(train, tmp_path, ask, capsys):
    env = site_settings(tmp_path, snapshots={"overhead": "0.0001%"})
    job = train("fsdp2", [60], "paced.py", nodes=2, options=["--snapshot-every", "auto"], env=env)

    status = wait_for_status(job, ask, state="training", step=60)
    cost = job.wait_for(lambda: ask("status", job)["failure_cost"], "a complete snapshot")
    assert cost["steps"] in (59, 60) and cost["interval_steps"] > 60 and status["protection_share"] > 0
    assert f"{cost['steps']} finished steps, and about" in torchpass(capsys, "status", job.state_dir)
    job.let_go()
    assert job.wait() == 0

    totals = ask("report", job)["totals"]
    assert 0 < totals["protection_seconds"] < totals["useful_seconds"] and totals["has_gpus"] is False
