"""`torchpass stacks`, and ranks that hang at their exit."""

import json
import os
import re
import signal
import sys
from textwrap import dedent

import psutil
import pytest

from support.local_job import site_settings
from support.puppets import our_lines

START = """
import atexit, ctypes, os, pathlib, signal, sys, threading, time
import torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.2)
def hold_the_gil():
    ctypes.PyDLL(None).sleep(3600)
    pathlib.Path("woken").touch()
"""
TRAIN = """
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
model(torch.ones(1)).backward()
optimizer.step()
log = open(f"log{rank}", "w")
log.write("not flushed")
dist.barrier()
dist.destroy_process_group()
"""


@pytest.fixture
def start(launch, tmp_path):
    def start(script, nproc=1, **settings):
        (tmp_path / "train.py").write_text(START + script)
        env = site_settings(tmp_path, **settings) | {"TORCHPASS_UNGUARDED": str(tmp_path)}
        layout = ["--standalone", "--nnodes", 2, "--nproc-per-node", nproc]
        return launch("torchpass-run", *layout, "train.py", env=env)

    return start


def test_stacks_are_grouped_and_disturb_no_rank(start, tmp_path):
    script = """
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda *_: pathlib.Path("woken").touch())
        pathlib.Path(f"pid{rank}").write_text(f"{os.getpid()}\\n")
        hold_the_gil() if rank == 3 else time.sleep(3600)
    """
    job = start(dedent(script), nproc=2, heartbeat={"timeout": "10m"})
    files = [tmp_path / f"pid{rank}" for rank in range(4)]
    job.wait_for(lambda: all(each.exists() and "\n" in each.read_text() for each in files), "the ranks")
    pids = [int(each.read_text()) for each in files]
    stopped = psutil.Process(pids[1])
    stopped.suspend()
    job.wait_for(lambda: stopped.status() == psutil.STATUS_STOPPED, "rank 1 to stop")

    done = job.torchpass("stacks", job.state_dir)

    assert done.returncode == 0, done.stderr
    alike, is_stopped, is_native = done.stdout.strip().split("\n\n")
    assert alike.startswith("Ranks 0,2\n") and alike.count("Main thread") == 1
    assert re.search(r"train\.py:\d+ in <module>$", alike) and "Another thread" not in alike
    assert is_stopped.startswith("Rank 1: is stopped")
    assert "holds the GIL" in is_native and is_native.endswith(" in hold_the_gil")
    for rank, pid in enumerate(pids):
        assert re.search(rf"rank {rank} on n{1 + rank // 2}\b.*, pid {pid}\n", done.stdout + "\n")
    assert stopped.status() == psutil.STATUS_STOPPED and not (tmp_path / "woken").exists()

    def shown():
        return [node["pids"] for node in json.loads(job.torchpass("status", "--json").stdout)["nodes"]]

    job.wait_for(lambda: shown() == [pids[:2], pids[2:]], "the pids in the status")
    assert f"{pids[2]} {pids[3]}" in job.torchpass("status").stdout


@pytest.mark.long
def test_stacks_name_a_node_that_does_not_answer(start, tmp_path):
    script = "pathlib.Path(f'pid{rank}').write_text(f'{os.getpid()}\\n'); time.sleep(3600)"
    job, file = start(script, heartbeat={"timeout": "10m"}), tmp_path / "pid1"
    job.wait_for(lambda: file.exists() and "\n" in file.read_text(), "rank 1")
    pid = int(file.read_text())
    job.wait_for(lambda: str(pid) in job.torchpass("status").stdout, "its pid to be known")

    psutil.Process(pid).parent().parent().send_signal(signal.SIGSTOP)
    done = job.torchpass("stacks")
    assert done.returncode == 1 and "no answer from n2" in done.stderr
    assert "Rank 1: its node does not answer" in done.stdout and f"pid {pid}" in done.stdout


def test_a_hung_exit_is_interrupted_only_after_the_last_rank_has_done_its_work(start, tmp_path):
    script = """
        def upload():
            with open("upload", "wb", buffering=0) as file:
                while not os.path.exists("go again"):
                    file.write(b"."), time.sleep(0.05)
                file.write(b"whole")
        atexit.register(lambda: pathlib.Path(f"handler{rank}").touch())
        if rank == 0:
            wait_for("go")
            atexit.register(upload)
        else:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            threading.Thread(target=threading.Event().wait).start()
    """
    job = start(TRAIN + dedent(script), recovery={"exit_timeout": "1s"})
    job.wait_for(lambda: re.search(r"rank 1 on n2 \(pid \d+\) hangs at its exit", job.stderr), "the warning")
    (tmp_path / "go").touch()
    upload = tmp_path / "upload"
    job.wait_for(lambda: upload.exists() and upload.stat().st_size > 80, "several timeouts of slow work")
    assert not (tmp_path / "handler1").exists()
    (tmp_path / "go again").touch()

    assert job.wait() == 0, job.stderr
    assert "rank 0 on n1" not in job.stderr and upload.read_text().endswith("whole")
    for rank in range(2):
        assert (tmp_path / f"handler{rank}").exists()
        assert (tmp_path / f"log{rank}").read_text() == "not flushed"


@pytest.mark.long
@pytest.mark.skipif(sys.version_info < (3, 11), reason="its sleep has no deadline that can be read")
def test_a_sleep_that_ends_soon_is_waited_for_and_an_endless_one_is_not(start, tmp_path):
    script = """
        def save(name, seconds):
            time.sleep(seconds)
            pathlib.Path(name).touch()
        if rank == 0:
            atexit.register(save, "by the handler", 4)
            threading.Thread(target=save, args=("by the thread", 4)).start()
        else:
            atexit.register(save, "never", 3600)
    """
    job = start(TRAIN + dedent(script), recovery={"exit_timeout": "2s"})

    assert job.wait() == 0, job.stderr
    assert re.search(r"rank 1 on n2 .* hangs at its exit.* in save", job.stderr)
    assert (tmp_path / "by the handler").exists() and (tmp_path / "by the thread").exists()


@pytest.mark.long
def test_an_exit_that_polls_or_waits_for_a_child_loses_nothing_and_an_endless_one_ends(start, tmp_path):
    script = """
        def save(wait, *arguments):
            wait(*arguments)
            pathlib.Path(f"saved{rank}").touch()
        def idle():
            while True:
                time.sleep(0.2)
        if rank == 0:
            atexit.register(save, wait_for, "go")
        elif rank == 1:
            threading.Thread(target=save, args=(os.system, "read line < pipe")).start()
        elif rank == 2:
            threading.Thread(target=idle).start()
        else:
            atexit.register(save, wait_for, "never")
    """
    os.mkfifo(tmp_path / "pipe")
    job = start(TRAIN + dedent(script), nproc=2, recovery={"exit_timeout": "2s"})
    named = [f"rank {rank} on n. .pid \\d+. is slow to exit" for rank in (0, 1, 3)] + ["rank 2 .* hangs at"]
    job.wait_for(lambda: all(re.search(each, job.stderr) for each in named), "the ranks to be named")
    (tmp_path / "go").touch()
    (tmp_path / "pipe").write_text("done\n")

    assert job.wait() == 0, job.stderr
    assert sorted(each.name for each in tmp_path.glob("saved*")) == ["saved0", "saved1"]
    assert sorted(re.findall(r"rank (\d) .* hangs at its exit", job.stderr)) == ["2", "3"]
    assert not re.search("rank 2 .* is slow to exit", job.stderr)


@pytest.mark.long
def test_a_deadlock_after_training_is_killed_but_a_wait_in_the_script_is_only_named(start, tmp_path):
    script = """
        if rank == 0:
            wait_for("go")
            pathlib.Path("model").touch()
        elif rank == 3:
            hold_the_gil()
    """
    job = start(TRAIN + dedent(script), nproc=2, recovery={"exit_timeout": "1s"}, heartbeat={"timeout": "4s"})
    job.wait_for(lambda: re.search(r"rank 3 on n2 .* hangs at its exit.* in hold_the_gil", job.stderr), "it")
    job.wait_for(lambda: "still waits for rank 0 on n1" in job.stderr, "rank 0 to be named")
    (tmp_path / "go").touch()

    assert job.wait() == 1
    assert "rank 3 on n2 has failed: it hung at its exit" in our_lines(job.stderr)[-1]
    assert "nothing runs again" in our_lines(job.stderr)[-1]
    assert (tmp_path / "model").exists() and (tmp_path / "log3").read_text() == "not flushed"


@pytest.mark.long
def test_a_rank_that_waits_in_destroy_process_group_is_named_and_ended(start):
    blocked = "if rank:\n    dist.ProcessGroup.shutdown = lambda _: threading.Event().wait()\n"
    job = start(blocked + TRAIN, recovery={"exit_timeout": "1s"})

    assert job.wait() == 1
    assert "rank 1 on n2 has failed: it hung at its exit" in our_lines(job.stderr)[-1]
