"""Damaged and hostile records, and bad arguments."""

import json
from html.parser import HTMLParser

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.records import Written, eventful, picked, torchpass
from torchpass_launcher.agent.leader import metrics
from torchpass_launcher.protocol.status import NodeStatus
from torchpass_launcher.statedir.event_log import EventLog, read_events
from torchpass_launcher.statedir.status_file import Status

HOSTILE = (
    '</title></svg><script>alert(1)</script>" onload="x [bold red]:warning: \x1b[2J\x9b\n\u202e\udcff {a}\\'
)
SPELLED_OUT = "\\x1b[2J\\x9b\\n\\u202e\\udcff"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def hostile(tmp_path):
    job = eventful(tmp_path / "811", HOSTILE)
    job.start(500, nodes={HOSTILE: [0]})
    for time in (510, 520):
        job.kill(time, HOSTILE)
        job.recover(time + 1, 1, 5, 0)
    job.end(600, 1, HOSTILE)
    return job


@pytest.mark.parametrize("command", ["status", "report"])
def test_outside_text_stays_text_on_a_terminal(hostile, capsys, command):
    shown, as_json = (
        torchpass(capsys, command, hostile.path),
        torchpass(capsys, command, hostile.path, "--json"),
    )
    assert f"[bold red]:warning: {SPELLED_OUT}" in shown
    assert shown.replace("\n", "").isprintable()
    assert as_json.isascii() and json.dumps(HOSTILE) in as_json


def test_the_page_runs_and_loads_nothing_whatever_the_record_says(hostile, tmp_path, capsys):
    torchpass(capsys, "report", hostile.path, "--html", tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert "<script>alert(1)</script>" in page.text and SPELLED_OUT in page.text
    assert not {"script", "link", "img"} & set(page.tags)
    assert not {"src", "href", "onload"} & dict(page.attributes).keys()
    assert "url(" not in page.text


def test_the_page_marks_each_fault_and_has_a_timeline_for_each_node(tmp_path, capsys):
    torchpass(capsys, "report", eventful(tmp_path / "811").path, "--html", tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    marks = [value for _, value in page.attributes if value.startswith("mark ")]
    assert marks == ["mark move", "mark failure", "mark failure", "mark failure", "mark move", "mark failure"]
    for span in (
        "n1: training for 6 min 40 s",
        "n2: vacated for 8.00 s",
        "n3: lost for 1 min 30 s",
        "n4: spare",
    ):
        assert span in page.text


def test_outside_text_stays_a_label_in_the_metrics():
    unknown = dict.fromkeys(("step", "step_began", "steps_per_second", "survives"))
    times = dict.fromkeys(("coordinating_since", "time", "stale_after"), 1.0)
    nodes = (NodeStatus('n1"} 1\ninjected 1', "spare", (), "flagged"),)
    status = Status(job=HOSTILE, coordinator="n1", phase="training", nodes=nodes, **unknown, **times)
    families = text_string_to_metric_families(metrics.render(status, [], None).decode())
    samples = {sample.name: sample.labels for family in families for sample in family.samples}
    assert all(name.startswith("torchpass_") for name in samples)
    assert samples["torchpass_node_trouble"]["node"] == 'n1"} 1\\ninjected 1'
    assert SPELLED_OUT in samples["torchpass_node_trouble"]["job_id"]


def test_a_record_reports_wherever_it_is_cut_off(tmp_path, capsys):
    job = eventful(tmp_path / "811")
    whole = (job.path / "events.jsonl").read_bytes()
    for size in range(0, len(whole), 61):
        (job.path / "events.jsonl").write_bytes(whole[:size])
        (summary,) = json.loads(torchpass(capsys, "report", job.path, "--json", "--html", tmp_path / "p"))[
            "jobs"
        ]
        wall, *parts = picked(summary["figures"], "wall", "useful", "repeated", "downtime")
        assert (sum(parts), summary["damaged_lines"], summary["state"]) == (pytest.approx(wall), 0, "stale")


def test_the_event_after_a_cut_off_line_is_not_lost(tmp_path):
    job = Written(tmp_path)
    cut = b'{"version": 1, "time": 5.0, "event": "node_l'
    with open(tmp_path / "events.jsonl", "ab", buffering=0) as file:
        file.write(cut)
        job.event(6, "appended_blindly")
        file.write(cut)
    log = EventLog(tmp_path)
    log.record("written_next", "by a successor", "info", {})
    log.flush()
    assert [event["event"] for event in read_events(tmp_path)] == ["appended_blindly", "written_next"]
    assert json.loads((tmp_path / "events.jsonl").read_text().splitlines()[-1])["event"] == "written_next"


def test_damaged_lines_are_counted_and_unknown_events_passed_over(tmp_path, capsys):
    job = Written(tmp_path / "811")
    job.start(0)
    job.event(1, "from_the_future", nodes=7)
    job.event(2, "move_finished", step="soon")
    job.event(float("nan"), "notice")
    with open(job.path / "events.jsonl", "ab") as file:
        file.write(b"\0\0\xff\n[1]\n\n" + b"[" * 100_000 + b"\n")
    job.end(10)
    assert "Passed over 5 damaged lines" in torchpass(capsys, "report", job.path)


def test_a_later_format_is_refused(tmp_path, capsys):
    Written(tmp_path).event(0, "job_started", version=2)
    assert "has format 2, from a later release" in torchpass(capsys, "report", tmp_path, status=2)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        (["--target", "0.9"], '"0.9" is not a percentage'),
        (["--target", "nan"], '"nan" is not a percentage'),
        (["--restart-time", "1:30"], "could mean hours or minutes"),
        (["--html", "missing/page.html"], "cannot write the page to missing/page.html: No such file"),
        (["missing/job"], "no record of a job 'missing/job'"),
    ],
)
def test_bad_arguments(tmp_path, capsys, monkeypatch, options, error):
    monkeypatch.chdir(tmp_path)
    assert error in torchpass(capsys, "report", eventful(tmp_path / "811").path, *options, status=2)


def test_the_page_of_several_jobs_has_the_totals_and_the_nodes_that_keep_failing(tmp_path, capsys):
    jobs = [eventful(tmp_path / name).path for name in ("811", "812")]
    torchpass(capsys, "report", *jobs, "--html", tmp_path / "page.html")
    text = Page(tmp_path / "page.html").text

    assert "All 2 jobs" in text and "4 of 6 interruptions" in text
    assert "2 lost" in text.partition("Nodes that keep failing")[2]
    assert "Job 811" in text and "Job 812" in text
