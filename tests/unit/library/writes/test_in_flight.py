"""Which background work rules a snapshot out, and which snapshot the job keeps meanwhile."""

import concurrent.futures
import multiprocessing.pool
import os
import queue
import sqlite3
import subprocess
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from support.waiting import wait_until
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.wire import messages as m
from torchpass_hpc.writes import monitors, work
from torchpass_hpc.writes.in_flight import Writes
from torchpass_hpc.writes.retention import Retention
from torchpass_launcher.coordinator import retention
from torchpass_launcher.coordinator.concerns import Snapshots

PATCHED = [
    (threading.Thread, "start"),
    (os, "system"),
    (os, "fork"),
    (ThreadPoolExecutor, "submit"),
    (ProcessPoolExecutor, "submit"),
    (subprocess.Popen, "__init__"),
    (multiprocessing.process.BaseProcess, "start"),
    *((multiprocessing.pool.Pool, name) for name in ("apply_async", "map_async", "starmap_async")),
    *((queue.Queue, name) for name in ("put", "get")),
    *((module, "connect") for module in (sqlite3, sqlite3.dbapi2)),
]


class Rank:
    """Its job answers at once."""

    def __init__(self):
        self.asked, self.told, self.step = [], [], 0
        self.retention = Retention(self._answer, lambda: False)
        self.writes = Writes(self.retention, self.told.append)
        self.writes.install()
        self.writes.end_setup()
        assert self.takes_snapshot()

    def takes_snapshot(self):
        if is_allowed := self.writes.allows_snapshot(True, lambda: False):
            self.retention.note_snapshot((0, self.step))
        self.step += 1
        return is_allowed

    def _answer(self, message):
        self.asked.append(message.boundary)
        self.retention.obey(m.Retained((message.boundary,) if message.boundary else ()))


@pytest.fixture
def rank(monkeypatch, tmp_path):
    for holder, name in PATCHED:
        monkeypatch.setattr(holder, name, getattr(holder, name))
    monkeypatch.chdir(tmp_path)
    return Rank()


@pytest.fixture
def go(rank):
    earlier = set(threading.enumerate())
    yield (event := threading.Event())
    event.set()
    for thread in (
        set(threading.enumerate()) - earlier
    ):  # Or it would write after the test has left its folder.
        thread.join()


def save_when(go):
    while not go.is_set():
        time.sleep(0.005)
    with open("saved", "w") as file:
        file.write("weights")


def test_steps_go_on_beside_a_write_and_the_snapshot_before_it_is_retained(rank, go):
    (thread := threading.Thread(target=save_when, args=(go,), daemon=True)).start()
    assert not any(rank.takes_snapshot() for _ in range(20))
    assert rank.writes.delays(attempt=1) and rank.asked == [(0, 0)]
    go.set()
    thread.join()
    assert all(rank.takes_snapshot() for _ in range(3))
    assert not rank.writes.delays(attempt=1) and rank.asked == [(0, 0), None]


@pytest.mark.parametrize("run", ["os.system(command)", "subprocess.run(command, shell=True)"])
def test_a_command_that_a_shell_leaves_running_is_in_flight(rank, tmp_path, run):
    os.mkfifo("gate")
    (script := tmp_path / "script.py").write_text(run)
    names = {"os": os, "subprocess": subprocess, "command": "cat gate >saved &", "__name__": "script"}
    exec(compile(run, str(script), "exec"), names)
    try:
        assert not rank.takes_snapshot()
    finally:
        (tmp_path / "gate").write_text("weights")
    assert rank.writes.wait(lambda: False) and (tmp_path / "saved").read_text() == "weights"


@pytest.mark.parametrize(
    "run", ["os.system(command + ' &')", "child = subprocess.Popen(command, shell=True)"]
)
def test_a_request_for_a_move_does_not_hold_the_move_up(rank, tmp_path, run):
    os.mkfifo("gate")
    (script := tmp_path / "script.py").write_text(run)
    command = "(: torchpass migrate n1; cat gate)"
    names = {"os": os, "subprocess": subprocess, "command": command, "__name__": "script"}
    exec(compile(run, str(script), "exec"), names)
    try:
        assert rank.takes_snapshot()
    finally:
        (tmp_path / "gate").write_text("")
        if "child" in names:
            names["child"].wait()


def monitor(go):
    while not go.wait(0.005):
        print(end="")


def prefetch(go, batches):
    batches.put(0)
    go.wait()
    batches.put(None)


def test_a_monitor_and_a_prefetcher_cost_no_snapshots(rank, go):
    threading.Thread(target=monitor, args=(go,)).start()
    threading.Thread(target=prefetch, args=(go, batches := queue.Queue())).start()
    batches.get()
    wait_until(rank.takes_snapshot, "a snapshot", 20)
    assert all(rank.takes_snapshot() for _ in range(100)) and not rank.told


def poll(go, pending, writing):
    """Writes what it finds."""
    while not go.wait(0.005):
        while pending:
            pending.pop()
            writing.set()
            save_when(go)


def poll_and_dawdle(go, pending, writing):
    while not go.is_set():
        if not pending:
            time.sleep(0.005)
            continue
        writing.set()
        go.wait()
        save_when(go)


@pytest.mark.parametrize("loop", [poll, poll_and_dawdle])
def test_a_monitor_is_in_flight_during_a_turn(rank, go, loop):
    pending, writing = [], threading.Event()
    threading.Thread(target=loop, args=(go, pending, writing), daemon=True).start()
    wait_until(rank.takes_snapshot, "a snapshot", 20)
    pending.append("weights")
    writing.wait()
    assert not rank.takes_snapshot()


def count_turns(go):
    turns = 0
    while not go.wait(0.005):
        turns += 1


def test_only_a_monitor_that_can_be_begun_again_is_left_out(rank, go):
    (plain := threading.Thread(target=monitor, args=(go,))).start()
    wait_until(rank.takes_snapshot, "a snapshot", 20)
    assert monitors.includes(plain)
    with pytest.raises(Refusal, match="newer than the snapshot"):
        monitors.restore(())
    (counting := threading.Thread(target=count_turns, args=(go,))).start()
    assert not any(rank.takes_snapshot() for _ in range(1000))
    go.set()
    plain.join(), counting.join()
    assert rank.takes_snapshot() and not monitors.capture()


def test_a_task_is_in_flight_though_its_earlier_runs_wrote_nothing(rank, go):
    with ThreadPoolExecutor() as pool:
        for is_first in (True, False):
            go.set() if is_first else go.clear()
            future = pool.submit(go.wait)
            if is_first:
                future.result()
        is_allowed = rank.takes_snapshot()
        go.set()
    assert not is_allowed


def test_a_write_in_every_step_leaves_room_for_snapshots(rank, go):
    with ThreadPoolExecutor() as pool:
        first = pool.submit(save_when, go)
        assert not rank.takes_snapshot()
        second = pool.submit(lambda: (go.set(), time.sleep(0.1)))
        assert rank.takes_snapshot() and not concurrent.futures.wait([first, second], 0).not_done


def test_work_that_does_not_end_is_no_longer_waited_for_and_then_refused_by_name(rank, go, monkeypatch):
    def seconds_later(seconds):
        monkeypatch.setattr(work, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + seconds))

    (thread := threading.Thread(target=save_when, args=(go,))).start()
    assert not rank.takes_snapshot()
    seconds_later(61)
    assert not (rank.takes_snapshot() or rank.writes.wait(lambda: False) or rank.writes.refusal)
    seconds_later(601)
    assert not rank.takes_snapshot()
    assert "the thread begun at test_in_flight.py line" in rank.writes.refusal
    go.set()
    thread.join()
    assert rank.takes_snapshot() and not rank.writes.refusal


def test_a_transaction_is_in_flight_until_it_ends_and_a_failure_rolls_it_back(rank):
    database = sqlite3.connect("log.db")
    database.execute("create table steps (number)")
    assert rank.takes_snapshot()
    for end in (database.commit, rank.writes.bring_to_rest):
        database.execute("insert into steps values (1)")
        assert not rank.takes_snapshot() and rank.writes.obstacle().startswith(
            "the open transaction on log.db"
        )
        end()
        assert rank.takes_snapshot()
    assert database.execute("select count(*) from steps").fetchone() == (1,)


@pytest.mark.parametrize(
    ("reports", "kept"),
    [
        ("a:3 b:5", 3),
        ("a:5 b:3", 3),
        ("a:3 b:5 a:", 3),
        ("a:3 b:5 a: b:", None),
        ("a:3 a:9", 9),
        ("a:3 b:3 a:9", 3),
        ("a:3 b:3 a:9 b:9", 9),
    ],
)
def test_the_job_retains_the_last_snapshot_that_all_ranks_have(reports, kept):
    nodes, orders = {name: SimpleNamespace(retains=()) for name in "ab"}, {}

    def send(receivers, order):
        orders.update({id(node): order for node in receivers})

    job = SimpleNamespace(
        snapshots=Snapshots(), generation=1, training=nodes.values, present=nodes.values, send=send
    )
    for name, turn in (each.split(":") for each in reports.split()):
        nodes[name].agent_status = SimpleNamespace(retains=((0, int(turn)),) if turn else ())
        retention.take_retained(job, nodes[name])
    everything = [(0, turn) for turn in range(10)]
    assert [orders[id(node)].among(everything) for node in nodes.values()] == [kept and (0, kept)] * 2


def test_a_rank_that_is_not_yet_protected_waits_for_writes_that_overlap_but_not_for_one(rank, go):
    def is_quiet(is_starting):
        return rank.writes.allows_snapshot(False, lambda: False, is_starting)

    def write():
        while not go.is_set():
            os.sched_yield()

    threading.Thread(target=write).start()
    assert not is_quiet(is_starting=True) and not is_quiet(is_starting=True)

    ending = threading.Thread(target=lambda: (subprocess.run(["sleep", "0.2"]), go.set()))
    ending.start()
    assert is_quiet(is_starting=True) and not ending.is_alive()
