"""`torchpass plan`: its formulas against a simulation that shares none, and its reading of past jobs."""

import json
import math
import os
import random
import statistics

import pytest

from support.records import torchpass
from torchpass_launcher.planning.plan import count_interval

DAY = 86400
TRIALS = 4000


@pytest.fixture
def plan(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))

    def run(line, status=0):
        shown = torchpass(capsys, "plan", *line.split(), status=status)
        return json.loads(shown) if "--json" in line and not status else shown

    return run


def train_with_spares(draw_life, nodes, spares, work):
    """Every node gets a lifetime. Returns the swaps and the requeues."""
    swaps = requeues = now = 0
    while True:
        training, waiting = ([now + draw_life() for _ in range(number)] for number in (nodes, spares))
        while True:
            now = min(training)
            if now >= work:
                return swaps, requeues
            waiting = [death for death in waiting if death > now]
            if not waiting:
                break
            training[training.index(now)] = waiting.pop()
            swaps += 1
        requeues += 1


def train_with_checkpoints(draw_life, nodes, work, interval):
    """Returns the restarts and the hours spent training."""
    restarts = spent = 0
    while (life := min(draw_life() for _ in range(nodes))) < work:
        restarts, spent, work = restarts + 1, spent + life, work - life // interval * interval
    return restarts, spent + work


def assert_is_mean(value, samples):
    error = max(statistics.pstdev(samples) / math.sqrt(len(samples)), 1 / len(samples))
    assert value == pytest.approx(statistics.fmean(samples), abs=4 * error)


@pytest.mark.parametrize(("nodes", "hours", "rate"), [(32, 100, 6.5), (4, 50, 400)], ids=["usual", "harsh"])
def test_the_forecasts_match_a_simulation(plan, nodes, hours, rate):
    costs = "--swap-time 6m --restart-time 2h --checkpoint-interval 15h --overhead 10"
    found = plan(f"--nodes {nodes} --hours {hours} --failure-rate {rate} --confidence 90 {costs} --json")
    generator = random.Random(1)

    def draw_life():
        return generator.expovariate(rate / 1000 / 24)

    lasting = {}
    for row in found["torchpass"]:
        runs = [train_with_spares(draw_life, nodes, row["spares"], 1.1 * hours) for _ in range(TRIALS)]
        lasting[row["spares"]] = [float(not requeues) for _, requeues in runs]
        assert_is_mean(row["chance_of_no_restart"], lasting[row["spares"]])
        assert_is_mean(row["swaps"], [swaps for swaps, _ in runs])
        assert_is_mean(row["restarts"], [requeues for _, requeues in runs])
        assert_is_mean(row["hours_to_finish"], [1.1 * hours + 0.1 * a + 2 * b for a, b in runs])
        assert row["useful_share"] * row["hours_to_finish"] == pytest.approx(hours)
        held = (nodes + row["spares"]) * row["hours_to_finish"]
        assert row["useful_share_of_allocation"] * held == pytest.approx(nodes * hours)
    needed = found["spares_for_confidence"]
    assert statistics.fmean(lasting[needed - 1]) < 0.9 <= statistics.fmean(lasting[needed])

    runs = [train_with_checkpoints(draw_life, nodes, hours, 15) for _ in range(TRIALS)]
    assert_is_mean(found["torchrun"]["chance_of_no_restart"], [float(not restarts) for restarts, _ in runs])
    assert_is_mean(found["torchrun"]["restarts"], [restarts for restarts, _ in runs])
    assert_is_mean(found["torchrun"]["hours_to_finish"], [spent + 2 * restarts for restarts, spent in runs])


@pytest.mark.parametrize("restart", ["1m", "15m", "2h", "12h", "1000h"])
@pytest.mark.parametrize(("nodes", "hours"), [(1, 2000), (4, 720), (32, 72), (128, 72), (1024, 48)])
def test_the_advice_is_the_count_with_the_most_useful_node_hours(plan, nodes, hours, restart):
    arguments = f"--nodes {nodes} --hours {hours} --restart-time {restart}"
    found = plan(f"{arguments} --spares {' '.join(map(str, range(24)))} --json")
    rows = found["torchpass"][: found["spares_for_confidence"] + 1]

    assert found["spares"] == max(rows, key=lambda row: row["useful_share_of_allocation"])["spares"]
    text = plan(arguments)
    assert f"--nnodes {nodes} --spares {found['spares']} " in text
    assert ("Use the queue" in text) == (found["spares"] < found["spares_for_confidence"])


def test_without_spares_every_failure_is_a_requeue_even_in_a_huge_job(plan):
    found = plan("--nodes 16384 --hours 7d --overhead 0 --json")
    assert found["expected_failures"] == pytest.approx(16384 * 7 * 0.0065)
    assert found["torchpass"][0]["restarts"] == pytest.approx(found["expected_failures"])


def test_the_table_gives_the_lines_to_use(plan):
    text = plan("--nodes 128 --hours 72 --confidence 0.99 --spares 20 --restart-time 1000h")
    assert "For 99% confidence, hold 7 spares" in text
    assert "#SBATCH --nodes=135 --no-kill\n  torchpass-run --nnodes 128 --spares 7" in text
    assert "7 spares *" in text and "20 spares" in text and "Meta" in text


def test_the_extremes_have_answers(plan):
    never_fails = plan("--nodes 4 --hours 10 --failure-rate 0 --json")
    assert (never_fails["spares"], never_fails["torchrun"]["hours_to_finish"]) == (0, 10)
    assert "never" in plan("--nodes 2000 --hours 5d --checkpoint-interval 30d")


@pytest.mark.parametrize(
    ("option", "told"),
    [
        ("--nodes 0", "whole number"),
        ("--hours nan", "not a duration"),
        ("--hours 1:30", "Give hours"),
        ("--confidence 100", "percentage"),
        ("--confidence 1", "percentage"),
        ("--failure-rate -1", "1,000 node-days"),
        ("--failure-rate 1e6", "too many to hold spares for"),
        ("--parameters 8B", "also needs --layout and --step-time"),
        ("--parameters 8GB", "count of parameters"),
        ("--link 100Gbit", "gigabytes a second"),
        ("--parameters 8B --layout ddp --step-time 1 --overhead 0", "no time for a snapshot"),
        ("--from absent", "no record of a job 'absent'"),
    ],
)
def test_bad_input_is_named(plan, option, told):
    assert told in plan(f"--nodes 8 --hours 24 {option}", status=2)


@pytest.mark.parametrize(
    ("options", "gigabytes", "interval", "redone"),
    [
        ("--nodes 4 --layout fsdp2", 96, 8, 12 + 2.4),
        ("--nodes 4 --layout fsdp2 --link 0.5", 96, 17, 25.5 + 48),
        ("--nodes 4 --layout fsdp2 --overhead 0.1", 96, 74, 111 + 2.4),
        ("--nodes 4 --layout hsdp --link 0.5", 192, 20, 30),
        ("--nodes 1 --layout fsdp2", 192, 20, 30),
    ],
)
def test_the_interval_pays_for_a_snapshot_and_lets_it_cross(plan, options, gigabytes, interval, redone):
    """96 GB of state. A node's 24 GB cost 0.22 s, and all of it 0.58 s."""
    found = plan(f"--hours 24 --parameters 8B --step-time 3 {options} --json")["assumptions"]["snapshots"]
    figures = found["host_memory_bytes"] / 1e9, found["interval_steps"], found["mean_redone_seconds"]
    assert figures == pytest.approx((gigabytes, interval, redone))


def test_the_work_that_a_failure_redoes_is_in_the_time_to_finish(plan):
    job = "--nodes 4 --hours 2400 --json"
    rows = (
        plan(f"{job} {model}")["torchpass"][1] for model in ("", "--parameters 8B --layout ddp --step-time 3")
    )
    without, known = rows
    added = 3600 * (known["hours_to_finish"] - without["hours_to_finish"])
    assert added == pytest.approx(30 * (known["swaps"] + known["restarts"])) and added > 0


def record(directory, *events):
    (directory / "runs").mkdir(parents=True)
    lines = [json.dumps({"time": day * DAY, "event": name, **more}) for day, name, more in events]
    (directory / "events.jsonl").write_text("\n".join([*lines, "[]", '{"event": "node_lost"}', '{"cut']))


START = {"nodes": {"a": [0], "b": [1], "c": [2]}, "spares": ["d"]}


def test_a_node_fails_once_and_counts_only_while_in_service(plan, tmp_path):
    record(
        tmp_path / "first",
        (0, "job_started", START),
        (1, "move_finished", {"node": "a", "to": "d", "trigger": "migrate"}),
        (2, "move_finished", {"node": "b", "to": "b", "trigger": "health"}),
        (10, "node_flagged", {"node": "b", "flag": "drain"}),
        (10, "move_finished", {"node": "b", "to": "a", "trigger": "drain"}),
        (11, "node_lost", {"node": "b"}),
        (15, "spare_joined", {"node": "e"}),
        (18, "move_finished", {"node": "c", "to": "e", "trigger": "health"}),
        (20, "node_lost", {"node": "a"}),
        (20, "requeue", {}),
        (50, "job_started", START),
        (55, "job_ended", {}),
    )
    record(tmp_path / ".torchpass/running", (0, "job_started", START))
    run = tmp_path / ".torchpass/running/runs/key"
    run.mkdir()
    for name in ("secret", "pulse"):  # Dated by a copy, long after the job was killed.
        (run / name).touch()
        os.utime(run / name, (0, 900 * DAY))
    sample = {"version": 1, "time": 6.75 * DAY, "step": 9}
    (tmp_path / ".torchpass/running/progress.jsonl").write_text(json.dumps(sample) + "\n")

    found = plan("--nodes 4 --hours 24 --json --from first ./first running")

    node_days = (20 + 10 + 18 + 20 + 5) + 4 * 5 + 4 * 6.75
    assert [found["measured"][name] for name in ("jobs", "failures")] == [2, 3]
    assert found["measured"]["node_days"] == pytest.approx(node_days)
    assert found["assumptions"]["failure_rate"] == pytest.approx(25)
    assert "few to go by" in plan("--nodes 4 --hours 24 --from first")


@pytest.mark.parametrize(("days", "rate"), [(1, 6.5), (250, -math.log(0.05))])
def test_jobs_that_met_no_failure_only_bound_the_rate(plan, tmp_path, days, rate):
    record(tmp_path / "calm", (0, "job_started", START), (days, "job_ended", {}))
    assert plan("--nodes 4 --hours 24 --json --from calm")["assumptions"]["failure_rate"] == pytest.approx(
        rate
    )
    assert "no failure to go by" in plan("--nodes 4 --hours 24 --from calm")


def test_a_short_trial_with_a_failure_is_too_little_to_go_by(plan, tmp_path):
    record(tmp_path / "trial", (0, "job_started", START), (0.001, "node_lost", {"node": "d"}))
    assert "lost 1 node in 0.004 node-days" in plan("--nodes 4 --hours 24 --from trial", status=2)


def test_a_job_that_never_started_measures_nothing(plan, tmp_path):
    record(tmp_path / "refused", (1, "job_ended", {}))
    assert "none of these jobs has started" in plan("--nodes 4 --hours 24 --from refused", status=2)


def test_the_interval_is_that_of_the_chi_squared_tables():
    assert count_interval(5, 0.9) == pytest.approx((3.940 / 2, 21.026 / 2), abs=1e-3)
