"""Writes through a shared mapping go back too, by whatever way they are made."""

import signal
import tempfile
from pathlib import Path

import pytest

SETUP = """
    import ctypes, faulthandler, mmap, numpy, socket, threading
    Path('source').write_bytes(b'new')
    Path('table').write_bytes(b'old ' * 4096)
    with open('table', 'r+b') as file:
        mapping = mmap.mmap(file.fileno(), 0)
    table = numpy.memmap('table', 'u1', 'r+')
"""
WRITES = {
    "mmap": "mapping[5000] += 1",
    "view": "numpy.asarray(table)[::1000] += 1",
    "ufunc": "numpy.add.at(table, [0, 0, 9000], 1); numpy.negative(table[:9], out=table[:9])",
    "native": "ctypes.memset(table.ctypes.data + 4000, 0, 200)",
    "kernel": "open('source', 'rb', 0).readinto(mapping)",
    "socket": "a, b = socket.socketpair(); a.send(b'new'); b.recv_into(table[5000:])",
    "fork": "if not (child := os.fork()): mapping[0] += 1; os._exit(0)\nos.waitpid(child, 0)",
    "new mapping": "with open('table', 'r+b') as f, mmap.mmap(f.fileno(), 0) as m: m[0] += 1",
    "locked": "import fcntl; f = open('table', 'r+b')\n"
    "fcntl.lockf(f, fcntl.LOCK_EX); mmap.mmap(f.fileno(), 0)[0] += 1; f.close()",
    "program": "code = 'import mmap, os; mmap.mmap(os.open(\"table\", os.O_RDWR), 0)[0] += 1'\n"
    "subprocess.run([sys.executable, '-c', code], check=True)",
    "renamed": "os.rename('table', 'moved'); mapping[0] += 1; os.rename('moved', 'table')",
    "with a handler": "faulthandler.enable(); mapping[0] += 1; faulthandler.disable()",
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_goes_back(job, write):
    (worker := job.start())(SETUP)
    worker.snapshot(0)
    worker("mapping[1] = 7; mapping.resize(20480); mapping[5001] = 7")
    snapshot, before = worker.snapshot(1), job.tree()
    for job.attempt, is_killed in enumerate((False, True)):
        worker(write)
        assert job.tree() != before
        if is_killed:
            worker.kill()
            (worker := job.start("live"))(SETUP)
        else:
            worker.park()
        worker.restore(snapshot)
        assert job.tree() == before


def test_a_file_in_dev_shm_goes_back_but_memory_from_shm_open_is_left_alone(job):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        table = Path(folder, "table")
        (worker := job.start())(f"os.chdir({folder!r})")
        worker(SETUP)
        worker("from multiprocessing import shared_memory; live = shared_memory.SharedMemory(None, True, 9)")
        snapshot, before = worker.snapshot(0), table.read_bytes()
        worker("mapping[5000] += 1; numpy.asarray(table)[0] += 1; live.buf[0] = 7")
        assert table.read_bytes() != before
        worker.park()
        worker.restore(snapshot)
        assert worker("result = live.buf[0]; live.unlink()") == 7 and table.read_bytes() == before


def test_a_mapping_that_is_only_read_leaves_no_notes(job):
    with open(job.folder / "data", "wb") as file:
        file.truncate(1 << 40)
    (worker := job.start())("import numpy; data = numpy.memmap('data', 'u1', 'r+')")
    for step in range(3):
        worker.snapshot(step)
        assert worker("result = int(data[:: 1 << 38].sum())") == 0
    assert not list(job.setup.glob("v1/changes/*/*"))
    (job.folder / "data").unlink()


@pytest.mark.parametrize(("place", "is_refused"), [(1, True), (9000, False)])
def test_a_page_that_a_slower_rank_has_written_before_its_snapshot_is_not_taken_back(job, place, is_refused):
    first, second = job.start(), job.start(rank=1)
    first(SETUP), second(SETUP)
    first.snapshot(0), second.snapshot(0)
    second(f"mapping[{place}] = 1")
    snapshot = first.snapshot(1)
    first("mapping[0] += 1")
    second(f"mapping[{place}] = 2")
    second.snapshot(1)
    first.park(), second.park()
    assert ("table cannot be undone" in first.roll_back(snapshot)) == is_refused
    assert job.tree()["table"][place] == 2 and job.tree()["table"][0] == ord("o") + is_refused


def test_a_page_between_those_of_a_slower_rank_goes_back(job):
    first, second = job.start(), job.start(rank=1)
    first(SETUP), second(SETUP)
    first.snapshot(0), second.snapshot(0)
    snapshot = first.snapshot(1)
    first("mapping[5000] += 1")
    second("mapping[0] = mapping[13000] = 2")
    second.snapshot(1)
    first.park(), second.park()
    first.restore(snapshot)
    assert [job.tree()["table"][place] for place in (0, 5000, 13000)] == [2, ord("o"), 2]


def test_a_real_crash_still_reaches_the_scripts_handler_and_ends_the_process(job):
    (worker := job.start())(SETUP)
    worker.snapshot(0)
    worker("faulthandler.enable(open('crash', 'w')); mapping[0] += 1")
    worker.process.communicate('"ctypes.string_at(0)"\n')
    assert worker.process.returncode == -signal.SIGSEGV
    assert b"Segmentation fault" in job.tree()["crash"]
