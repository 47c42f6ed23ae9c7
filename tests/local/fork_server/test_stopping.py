"""Signals, and what is left when a worker, the server or its agent ends."""

import asyncio
import os
import signal
import subprocess
import sys
from textwrap import dedent

import psutil
import pytest

from support.fork_server import BASE_ENV, Node, write
from support.waiting import has_ended, wait_until
from torchpass_launcher.forkserver.client import ForkServerLost
from torchpass_launcher.reaping import JOB_SIGNALS

FAMILY = """
    import os, signal, subprocess

    def daemon(**options):
        line = "setsid sleep 600 >/dev/null & echo $!"
        return int(subprocess.check_output(["sh", "-c", line], **options))

    def forked_daemon():
        reading, writing = os.pipe()
        if not os.fork():
            os.setsid()
            if pid := os.fork():
                os.write(writing, b"%d" % pid)
                os._exit(0)
            signal.pause()
        os.wait()
        return int(os.read(reading, 20))

    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "600"]).pid
    print(os.getpid(), child, daemon(), forked_daemon(), daemon(env={}), end=".")
    signal.pause()
"""


def family(node, rank):
    """The worker, its descendants, and last an orphan that bears no mark of its worker."""
    node.wait(lambda: node.log(rank=rank).endswith("."), "the worker's family")
    return [int(pid) for pid in node.log(rank=rank).rstrip(".").split()]


def test_stopping_one_worker_ends_its_descendants_alone(node):
    node.write(FAMILY)
    pids = node.start((0, 1))
    first, second = family(node, 0), family(node, 1)
    assert pids == {0: first[0], 1: second[0]}
    assert psutil.Process(pids[1]).environ()["RANK"] == "1"
    with pytest.raises(OSError, match="local rank 1 is still running"):
        node.start((1,), again=True)

    assert node.stop(signal.SIGTERM, grace=0.1, ranks=[0]) == {0: -signal.SIGKILL}
    assert node.notices.pop().startswith("killing rank 0 after the grace period of 0.1 s")
    assert not any(map(psutil.pid_exists, first[:-1]))
    assert not any(map(has_ended, second))

    node.start((0,), again=True)
    replacement = family(node, 0)
    assert node.stop(signal.SIGKILL) == {0: -signal.SIGKILL, 1: -signal.SIGKILL}
    assert not any(map(psutil.pid_exists, first + second + replacement))


def test_a_program_under_a_dead_wrapper_gets_the_grace_period(node):
    node.write("""
        import os, signal
        wrapper = os.getpid()
        if not os.fork():
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            print("ready")
            signal.sigwait([signal.SIGTERM])
            while os.getppid() == wrapper:
                os.sched_yield()
            print(sum(range(5_000_000)) and "saved")
            os._exit(0)
        os.wait()
    """)
    node.start()
    node.wait(lambda: node.log() == "ready\n", "the program")
    assert node.stop(signal.SIGTERM) == {0: -signal.SIGTERM}
    assert node.log() == "ready\nsaved\n"


def test_a_signal_reaches_the_chosen_worker_even_as_it_starts(node):
    node.write("import signal; signal.pause()")
    pids = node.start((0, 1))
    node.server.signal_workers(signal.SIGUSR1, [1], group=False)
    node.wait(lambda: node.exits, "the worker's exit")
    assert [(exit.pid, exit.status) for exit in node.exits] == [(pids[1], -signal.SIGUSR1)]
    assert node.stop(signal.SIGHUP) == {0: -signal.SIGHUP, 1: -signal.SIGUSR1}


def test_the_server_and_its_store_ignore_slurms_signals_and_sleep_when_idle(node):
    port = node.call(node.server.open_store(True))
    server = psutil.Process(node.server.pid)
    (store,) = server.children()
    for signum in JOB_SIGNALS:
        server.send_signal(signum)
        store.send_signal(signum)
    node.write("import torch; print(next(torch.distributed.rendezvous('env://'))[0].add('count', 1))")
    assert node.run(port=port) == {0: 0}
    assert node.log() == "1\n"
    node.call(node.server.close_store(port))

    node.wait(lambda: server.status() == psutil.STATUS_SLEEPING, "the server to sleep")
    wakeups = server.num_ctx_switches().voluntary
    subprocess.run([sys.executable, "-c", "import asyncio"], check=True)
    assert (server.num_ctx_switches().voluntary, server.num_threads()) == (wakeups, 1)


def test_workers_and_stores_die_with_a_killed_server(tmp_path):
    write(tmp_path, "import signal; print('ready'); signal.pause()")
    with Node(tmp_path, "-t3 train.py", {"TORCHPASS_COLD_START": "1"}) as node:
        node.call(node.server.open_store(True))
        node.start()
        assert node.server.started_cold == "TORCHPASS_COLD_START is set"
        node.wait(lambda: node.log() == "ready\n", "the worker")
        children = [child.pid for child in psutil.Process(node.server.pid).children()]
        assert len(children) == 3
        pending = node.loop.create_task(node.server.stop_workers(0, 600))
        node.call(asyncio.sleep(0))

        os.kill(node.server.pid, signal.SIGKILL)

        for call in (pending, node.server.open_store(True)):
            with pytest.raises(ForkServerLost):
                node.call(call)
        node.wait(lambda: all(map(has_ended, children)), "the server's children to die")
        assert node.losses == [True]


AGENT = """
    import asyncio, os
    from torchpass_launcher.config.command_line import parse
    from torchpass_launcher.forkserver.client import ForkServer
    from torchpass_launcher.forkserver.messages import Placement

    async def main():
        server = await ForkServer.start(parse(["train.py"], {}), "job", os.environ, print, print, print)
        await server.open_store(True)
        await server.start_workers(Placement(0, 1, 0, 1, 1, "127.0.0.1", 1, 0), {0: {}})
        await asyncio.Event().wait()

    asyncio.run(main())
"""


def test_nothing_outlives_a_killed_agent(tmp_path):
    write(tmp_path, FAMILY)
    output = tmp_path / "output"
    env = {**BASE_ENV, "TMPDIR": str(tmp_path)}
    with output.open("w") as file:
        agent = psutil.Popen([sys.executable, "-c", dedent(AGENT)], cwd=tmp_path, env=env, stdout=file)
    try:
        wait_until(lambda: output.read_text().endswith("."), "the worker's family")
        descendants = [process.pid for process in agent.children(recursive=True)]
    finally:
        agent.kill()
        agent.wait()
    assert len(descendants) == 7
    wait_until(lambda: all(map(has_ended, descendants)), "every descendant to end")
