"""The metrics that jobs write, and the shipped rules and dashboard, on a real Prometheus."""

import functools
import json
import os
import re
import shutil
import subprocess
import threading
import urllib.error
import urllib.parse
import urllib.request
from contextlib import suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from support.formed_job import job_with
from support.records import eventful, publish_status
from support.waiting import wait_until
from torchpass_launcher.agent.leader.monitor import METRICS_NAME, Publisher
from torchpass_launcher.files import replace_file
from torchpass_launcher.protocol.status import FailureCost, NodeStatus

SHIPPED = Path(__file__).resolve().parents[5] / "etc/monitoring"
RULES = SHIPPED / "alerts.yaml"
IDENTITY = {"user": "ann", "account": "vision", "partition": "gpu"}
MINUTES = 70

needs_prometheus = pytest.mark.skipif(
    not shutil.which("promtool") and os.environ.get("TORCHPASS_REQUIRE_CLUSTER") != "1",
    reason="needs promtool and prometheus: apt-get install prometheus",
)


def node(role, health):
    return {"nodes": (NodeStatus("n1", "training", (0,), "ok"), NodeStatus("n2", role, (), health))}


@pytest.fixture
def write_metrics(tmp_path, monkeypatch):
    """As a job's coordinator does. Returns the text."""
    for name, value in IDENTITY.items():
        monkeypatch.setenv(f"SLURM_JOB_{name.upper()}", value)

    def write(id, **changes):
        path = eventful(tmp_path / id).path
        costs = {"failure_cost": FailureCost(3, 13.2, 6), "protection_share": 0.01}
        Publisher(path, id, None, pytest.fail).publish(publish_status(path, **costs, **changes))
        return (path / METRICS_NAME).read_text()

    return write


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def promtool(*arguments, given=""):
    done = subprocess.run(["promtool", *arguments], input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_series_says_whose_job_it_is(write_metrics):
    found = samples(write_metrics("811"))
    assert found and all((IDENTITY | {"job_id": "811"}).items() <= each.labels.items() for each in found)


@pytest.mark.parametrize(("role", "shown"), [("spare", [("n2", "unknown")]), ("absent", [])])
def test_a_blind_watcher_shows_but_not_a_node_that_has_gone(write_metrics, role, shown):
    found = samples(write_metrics("811", **node(role, "unknown")))
    trouble = [each.labels for each in found if each.name == "torchpass_node_trouble"]
    assert [(labels["node"], labels["health"]) for labels in trouble] == shown


@needs_prometheus
def test_promtool_accepts_the_metrics_and_the_rules(write_metrics):
    promtool("check", "metrics", given=write_metrics("811", **node("spare", "unknown")))
    promtool("check", "rules", "--lint-fatal", RULES)


CLOCKS = {"torchpass_updated_timestamp_seconds": 60, "torchpass_step_timestamp_seconds": 60}


def series(text, growth, instance="n1"):
    """For promtool: one value a minute. Those in `growth` start from 0, and the others stay as they are."""
    for name, labels, value, *_ in samples(text):
        selector = ",".join(f'{key}="{each}"' for key, each in (labels | {"instance": instance}).items())
        values = f"0+{growth[name]}" if name in growth else f"{value}+0"
        yield {"series": f"{name}{{{selector}}}", "values": f"{values}x{MINUTES}"}


@needs_prometheus
def test_each_alert_fires_for_its_job_and_for_no_other(write_metrics, tmp_path):
    troubled = {
        "JobUncovered": ({"job": job_with(spares=0)}, CLOCKS),
        "JobStalled": ({}, CLOCKS | {"torchpass_step_timestamp_seconds": 0}),
        "RecoverySlow": ({"phase": "recovering"}, CLOCKS),
        "JobOftenInterrupted": ({}, CLOCKS | {"torchpass_interruptions_total": 0.1}),
        "JobSilent": (node("vacated", "unhealthy"), dict.fromkeys(CLOCKS, 0)),
        "NodeUnhealthy": (node("training", "unhealthy"), CLOCKS),
        "WatcherBlind": (node("spare", "unknown"), CLOCKS),
        "VacatedNodeHeld": (node("vacated", "flagged"), CLOCKS),
    }
    (group,) = yaml.safe_load(RULES.read_text())["groups"]
    assert {rule["alert"] for rule in group["rules"] if "alert" in rule} == {
        f"Torchpass{each}" for each in troubled
    }
    given = [
        *(
            each
            for id, (changes, growth) in troubled.items()
            for each in series(write_metrics(id, **changes), growth)
        ),
        *series(write_metrics("sound"), CLOCKS, "n3"),
        # What its first coordinator left behind when it was killed.
        *series(write_metrics("sound", job=job_with(spares=0)), dict.fromkeys(CLOCKS, 0)),
    ]
    firing = {
        "expr": 'count by (alertname, job_id, user) (ALERTS{alertstate="firing"})',
        "eval_time": f"{MINUTES}m",
        "exp_samples": [
            {"labels": f'{{alertname="Torchpass{id}",job_id="{id}",user="ann"}}', "value": 1}
            for id in troubled
        ],
    }
    case = {"interval": "1m", "input_series": given, "promql_expr_test": [firing]}
    (path := tmp_path / "test.yaml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [case]}))
    promtool("test", "rules", path)


@pytest.fixture
def prometheus(tmp_path):
    """Scrapes the metrics of jobs 811 and 812 on loopback. Returns a function that asks its API."""
    exporter = ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    )
    threading.Thread(target=exporter.serve_forever, daemon=True).start()
    targets = [{"targets": [f"127.0.0.1:{exporter.server_port}"]}]
    config = {
        "global": {"scrape_interval": "500ms"},
        "rule_files": [str(RULES)],
        "scrape_configs": [
            {"job_name": id, "metrics_path": f"/{id}.txt", "static_configs": targets} for id in ("811", "812")
        ],
    }
    (tmp_path / "prometheus.yaml").write_text(json.dumps(config))
    options = [
        "--config.file=prometheus.yaml",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:0",
    ]
    server = psutil.Popen(["prometheus", *options], cwd=tmp_path)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, **parameters):
        with opener.open(f"http://127.0.0.1:{port}/{path}?{urllib.parse.urlencode(parameters)}") as answer:
            return json.load(answer)["data"]

    def is_ready():
        with suppress(urllib.error.HTTPError):
            return ask("api/v1/query", query="1")

    try:
        (port,) = wait_until(lambda: listening_ports(server), "Prometheus to listen")
        wait_until(is_ready, "Prometheus to be ready")
        yield ask
    finally:
        server.kill()
        server.wait()
        exporter.shutdown()
        exporter.server_close()


def listening_ports(process):
    return [each.laddr.port for each in process.net_connections() if each.status == psutil.CONN_LISTEN]


@needs_prometheus
def test_the_dashboards_queries_give_answers_on_a_real_prometheus(
    write_metrics, prometheus, tmp_path, monkeypatch
):
    replace_file(tmp_path / "811.txt", write_metrics("811", job=job_with(spares=2)).encode())
    monkeypatch.setenv("SLURM_JOB_USER", "bob")
    troubled = write_metrics("812", job=job_with(spares=0), **node("vacated", "unknown"))
    replace_file(tmp_path / "812.txt", troubled.encode())
    dashboard = json.loads((SHIPPED / "dashboard.json").read_text())

    def values(expression, user=".*"):
        filled = re.sub(r"\$(account|partition)\b", ".*", expression).replace("$user", user)
        return [float(each["value"][1]) for each in prometheus("api/v1/query", query=filled)["result"]]

    def panels(user):
        return {
            panel["title"]: values(target["expr"], user)
            for panel in dashboard["panels"]
            for target in panel["targets"]
        }

    wait_until(lambda: len(values("count_over_time(torchpass_step[1h]) > 1")) == 2, "two scrapes of each")
    everyones, anns = panels(".*"), panels("ann")
    assert [title for title, found in everyones.items() if not found] == []
    figures = ("Jobs", "Jobs without cover", "Idle spares", "Vacated nodes still held", "Nodes in trouble")
    assert [everyones[title] for title in figures] == [[2], [1], [2], [1], [1]]
    assert [anns[title] for title in figures] == [[1], [0], [2], [0], []]
    assert anns["Work that a failure would redo"] == [13.2]

    choices = {}
    for variable in dashboard["templating"]["list"][1:]:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        choices[variable["name"]] = prometheus(f"api/v1/label/{label}/values", **{"match[]": metric})
    assert choices == {"partition": ["gpu"], "account": ["vision"], "user": ["ann", "bob"]}
