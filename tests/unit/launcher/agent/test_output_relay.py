"""The relay takes over a process's descriptors, so each test runs it in a process of its own."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from support.waiting import wait_until

PRELUDE = """
import os, subprocess, sys
from pathlib import Path
from torchpass_launcher import console
from torchpass_launcher.agent.output_relay import relay_output

console.PATIENCE = {patience}
{before}
relay = relay_output(Path({log!r}))
flood = b"".join(b"%099d\\n" % number for number in range(50_000))
"""
FLOOD = b"".join(b"%099d\n" % number for number in range(50_000))
GAP = re.compile(rb"\ntorchpass: warning: skipped (\d+) bytes of standard output [^\n]*\n")


@pytest.fixture
def log(tmp_path):
    return tmp_path / "node.log"


@pytest.fixture
def start(log):
    with ExitStack() as running:

        def start(code, patience=600, before="", log=log):
            program = PRELUDE.format(patience=patience, before=before, log=str(log)) + code
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            process = running.enter_context(subprocess.Popen([sys.executable, "-c", program], **pipes))
            running.callback(process.kill)
            return process

        yield start


def wait_for_log(log, content):
    wait_until(lambda: log.exists() and log.read_bytes() == content, "the output to reach the log")


def assert_gaps_account_for_the_rest(output, expected):
    *pieces, last = GAP.split(output)
    assert pieces
    position = 0
    for kept, skipped in zip(pieces[::2], pieces[1::2], strict=True):
        assert expected.startswith(kept, position)
        position += len(kept) + int(skipped)
    assert expected[position:] == last


def test_a_childs_bytes_reach_both_places_and_the_agents_own_lines_only_one(start, log):
    process = start(r"""
subprocess.run(["sh", "-c", r"printf 'out \377\000\r\n'; echo err >&2"])
print("no newline", end="")
relay.close(60)
os.write(relay.original_stderr, b"own\n")
os.write(1, b" after")
""")
    assert process.communicate() == (b"out \xff\0\r\nno newline after", b"err\nown\n")
    assert log.read_bytes().replace(b"err\n", b"", 1) == b"out \xff\0\r\nno newline"


@pytest.mark.parametrize("before", ["", "os.set_blocking(1, False)"])
def test_a_slow_reader_loses_nothing(start, log, before):
    process = start("sys.stdout.buffer.write(flood); relay.close(60)", before=before)
    assert b"".join(iter(lambda: os.read(process.stdout.fileno(), 50), b"")) == FLOOD
    assert process.wait() == 0
    assert log.read_bytes() == FLOOD


def test_the_streams_do_not_cut_each_others_lines_in_the_log(start, log):
    code = r"""
for piece in range(0, 500_000, 777):
    os.write(1, flood[:500_000][piece : piece + 777])
    os.write(2, b"error\n")
relay.close(60)
"""
    start(code, before="sys.modules[relay_output.__module__]._LINE_WAIT = 600").communicate()
    lines = log.read_bytes().splitlines()
    assert [line for line in lines if line != b"error"] == FLOOD[:500_000].splitlines()


def test_an_unfinished_line_reaches_the_log_and_then_every_thread_sleeps(start, log):
    process = start("os.write(1, b'50%'); input()")
    wait_for_log(log, b"50%")
    threads = [psutil.Process(thread.id) for thread in psutil.Process(process.pid).threads()]
    wait_until(lambda: all(thread.status() == psutil.STATUS_SLEEPING for thread in threads), "an idle relay")
    assert process.stdout.read(3) == b"50%"


def test_a_stuck_reader_is_skipped_until_it_reads_again(start, log):
    code = """
sys.stdout.buffer.write(flood); sys.stdout.flush()
input()
console.PATIENCE = 600
print("back")
relay.close(60)
"""
    process = start(code, patience=1)
    wait_for_log(log, FLOOD)
    output, _ = process.communicate(b"\n")
    assert output.endswith(b"back\n")
    assert_gaps_account_for_the_rest(output, FLOOD + b"back\n")


def test_closing_waits_neither_for_a_stuck_reader_nor_for_a_child(start, log):
    code = """
subprocess.Popen(["cat"])
sys.stdout.buffer.write(flood[:500_000])
relay.close(1)
print("late")
"""
    assert start(code).wait(timeout=60) == 0
    assert log.read_bytes().startswith(FLOOD[:500_000])


def test_output_can_be_kept_from_a_reader_that_is_known_to_be_dead(start, log):
    process = start("relay.log_only(); sys.stdout.buffer.write(flood); relay.close(60); print('late')")
    assert process.communicate() == (b"", b"")
    assert log.read_bytes().startswith(FLOOD)


def test_a_broken_pipe_costs_the_log_nothing(start, log):
    process = start("sys.stdout.buffer.write(flood); relay.close(60)")
    process.stdout.close()
    assert process.wait() == 0
    assert log.read_bytes() == FLOOD


def test_a_log_that_cannot_be_written_is_skipped_until_it_can(start, tmp_path):
    log = tmp_path / "later" / "node.log"
    process = start("sys.stdout.buffer.write(flood); input(); print('back'); relay.close(60)", log=log)
    assert process.stdout.read(len(FLOOD)) == FLOOD
    log.parent.mkdir()
    process.communicate(b"\n")
    assert_gaps_account_for_the_rest(log.read_bytes(), FLOOD + b"back\n")


def test_a_stuck_log_costs_the_reader_nothing(start, log):
    os.mkfifo(log)
    process = start("sys.stdout.buffer.write(flood); relay.close(60)", patience=1)
    assert process.communicate() == (FLOOD, b"")


def test_a_descriptor_that_was_closed_from_the_start(start, log):
    process = start("os.write(1, b'out\\n'); relay.close(60)", before="os.close(1)")
    assert process.communicate() == (b"", b"")
    assert log.read_bytes() == b"out\n"
