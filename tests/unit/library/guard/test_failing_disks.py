"""The state directory fails, lies on another file system, or a node is lost with writes in its cache."""

import os
import re
import shutil

import pytest

from support.disks import Disk
from support.guarded import Job
from torchpass_hpc.wire import withdrawn

LOG = "log = open('log', 'a', buffering=1)"


@pytest.fixture
def disk(tmp_path):
    with Disk(tmp_path / "disk") as mounted:
        yield mounted


@pytest.fixture
def job(disk, tmp_path):
    job = Job(tmp_path, state=disk.path / "state")
    yield job
    job.close()


def delete(disk):
    shutil.rmtree(disk.path / "state")


def replace(job, worker, setup=LOG):
    worker.kill() if worker.process.poll() is None else None
    (worker := job.start("live"))(setup)
    return worker


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("fault", [Disk.fill, Disk.make_read_only, delete])
def test_lines_appear_once(job, disk, fault, is_killed):
    (worker := job.start())(LOG)
    snapshot = worker.snapshot(0)
    worker("print(0, os.getpid(), file=log)") if fault is delete else None
    fault(disk)
    worker("" if fault is delete else "print(0, os.getpid(), file=log)")
    worker("print(1, os.getpid(), file=log)")
    for job.attempt in (1, 2):
        worker = replace(job, worker) if is_killed else worker.park() or worker
        worker.restore(snapshot)
        worker("for step in range(3): print(step, os.getpid(), file=log)")
        assert job.tree()["log"].split()[::2] == [b"0", b"1", b"2"]


def test_any_other_change_is_named_until_there_is_room_again(job, disk):
    (worker := job.start())("Path('count').write_text('0')")
    disk.fill()
    snapshot = worker.snapshot(0)
    worker("Path('count').write_text('1')")
    assert worker("result = guard.journal_failure()") == "No space left on device"
    worker.park()
    assert "count cannot be undone, as the state directory has failed" in worker.roll_back(snapshot)
    disk.make_room()
    job.attempt += 1
    worker.park()
    worker.restore(snapshot)
    assert job.tree() == {"count": b"0"}


@pytest.mark.parametrize("fault", [Disk.fill, Disk.make_read_only, delete])
def test_a_lost_nodes_lines_appear_once_without_its_notes(job, disk, fault):
    (worker := job.start())(LOG)
    worker.snapshot(0)
    worker("print(0, os.getpid(), file=log)")
    snapshot = worker.snapshot(1)
    worker("print(1, os.getpid(), file=log)")
    fault(disk)
    worker("print(2, os.getpid(), file=log)")
    job.lose_node()
    (worker := replace(job, worker)).restore(snapshot)
    worker("for step in (1, 2, 3): print(step, os.getpid(), file=log)")
    assert job.tree()["log"].split()[::2] == [b"0", b"1", b"2", b"3"]


@pytest.mark.parametrize("more", ["Path('count').write_text('2')", "os.remove('count')", "share()"])
@pytest.mark.parametrize("fault", [Disk.fill, delete])
def test_a_lost_node_that_has_done_more_and_whose_notes_may_be_missing_is_named(job, disk, fault, more):
    (worker := job.start())(LOG)
    worker.snapshot(0)
    worker("print(0, file=log); Path('count').write_text('1')")
    if more == "share()":
        job.start(rank=1)("open('log', 'a').write('other')")
        worker(more := "print(1, file=log)")
    snapshot = worker.snapshot(1)
    fault(disk)
    worker(more)
    job.lose_node()
    assert "the state directory has failed" in replace(job, worker).roll_back(snapshot)


@pytest.mark.parametrize(
    ("step", "is_named"),
    [
        ("print(1, file=open('new', 'a'))", True),
        ("os.path.exists('new') or Path('new').write_text('w')", True),
        ("os.mkdir('new')", False),  # With its note, an empty folder would have stayed too.
        ("os.makedirs('new/inner')", True),
        ("Path('new').write_text('w'); Path('new').read_text(); Path('data').read_text()", False),
    ],
)
@pytest.mark.parametrize("fault", [Disk.fill, delete])
def test_a_lost_nodes_first_file_is_named_unless_the_replay_overwrites_it(job, disk, fault, step, is_named):
    (job.folder / "data").write_text("d")
    os.utime(job.folder / "data", (1, 1))
    snapshot = (worker := job.start()).snapshot(0)
    fault(disk) if fault is Disk.fill else None
    worker(step)
    fault(disk) if fault is delete else None
    job.lose_node()
    (worker := replace(job, worker, "")).restore(snapshot)
    worker(step)
    worker.snapshot(1)
    reason = worker("result = guard.unexplained_file()")
    assert re.search(r"job/new\S* may be one of them", reason) if is_named else reason == ""


def test_a_job_that_resumes_without_the_earlier_journal_has_all_its_notes(job):
    snapshot = job.start().snapshot(0)
    job.requeue()
    shutil.rmtree(job.setup / "v1" / "changes")
    (worker := job.start("warm")).restore(snapshot)
    snapshot = worker.snapshot(1)
    (job.folder / "settings").write_text("from outside")
    job.lose_node()
    job.attempt += 1
    (worker := replace(job, worker, "")).restore(snapshot)
    worker("Path('settings').read_text()")
    worker.snapshot(2)
    assert worker("result = guard.unexplained_file()") == ""


@pytest.mark.long
def test_steps_go_on_while_the_state_directory_hangs_and_go_back_afterwards(tmp_path):
    with Disk(tmp_path / "frozen", can_freeze=True) as disk:
        job = Job(tmp_path, state=disk.path)
        disk.callback(job.close)
        disk.callback(disk.thaw)
        (worker := job.start())(f"{LOG}; Path('first').touch()")
        worker.snapshot(0)
        disk.freeze()
        worker("print(0, file=log); os.remove('first')")
        snapshot = worker.snapshot(1)
        worker("print(1, file=log); Path('last').write_text('weights')")
        assert worker("result = guard.journal_failure()") == "Connection timed out"
        disk.thaw()
        worker.park()
        worker.restore(snapshot)
        assert job.tree() == {"log": b"0\n"}


def test_a_large_checkpoint_comes_back_on_another_file_system(tmp_path):
    with Disk(tmp_path / "disk", size="80m") as disk:
        job = Job(disk.path, state=tmp_path / "state")
        disk.callback(job.close)
        (worker := job.start())("os.mkdir('old'); open('old/weights', 'w').truncate(70 << 20)")
        snapshot, inode = worker.snapshot(0), (job.folder / "old/weights").stat().st_ino
        step = "Path('new').write_text('w'); shutil.rmtree('old'); result = sorted(os.listdir('..'))"
        assert worker(step) == ["job", "tmp"] and len(os.listdir(disk.path)) == 3
        (worker := replace(job, worker, "")).restore(snapshot)
        assert os.listdir(job.folder) == ["old"] and (job.folder / "old/weights").stat().st_ino == inode
        worker(step)
        for number in (1, 2, 3):
            worker.snapshot(number)
        assert sorted(os.listdir(disk.path)) == ["job", "tmp"]


@pytest.mark.parametrize("is_beside_state", [False, True])
def test_another_ranks_deleted_checkpoint_makes_room_for_the_next(tmp_path, is_beside_state):
    with Disk(tmp_path / "disk") as disk:
        job = Job(disk.path, state=None if is_beside_state else tmp_path / "state")
        disk.callback(job.close)
        first, second = job.start(), job.start(rank=1)
        second("Path('old').write_bytes(b'o' * (10 << 20))")
        snapshot, _ = first.snapshot(0), second.snapshot(0)
        first("os.remove('old'); guard.mark((0, 0))")
        second("Path('new').write_bytes(b'n' * (10 << 20))")
        first.park(), second.park()
        assert "old cannot be undone" in first.roll_back(snapshot)


@pytest.mark.parametrize("is_beside_state", [False, True])
@pytest.mark.parametrize("is_copied", [False, True])
def test_a_checkpoint_that_is_rolled_back_is_kept_until_its_room_is_needed(
    tmp_path, is_beside_state, is_copied
):
    def save(name):
        worker(f"Path('{name}').write_bytes(bytes(20 << 20)); guard.mark((0, 0), None, 5); open('end', 'w')")

    with Disk(tmp_path / "disk", "30m") as disk:
        job = Job(disk.path, state=None if is_beside_state else tmp_path / "state")
        snapshot = (worker := job.start()).snapshot(0)
        save("first.pt")
        worker.park()
        worker.restore(snapshot)
        assert "first.pt" not in os.listdir(job.folder) and list(tmp_path.rglob("first.pt"))

        with Disk(tmp_path / "other", "1m") as other:
            worker(f"assert os.system('head -c 2M /dev/zero >{other.path}/full')")
            os.unlink(other.path / "full")
        assert list(tmp_path.rglob("first.pt"))

        (tmp_path / "second.pt").write_bytes(bytes(20 << 20))
        worker(f"shutil.copy('{tmp_path}/second.pt', '.')") if is_copied else save("second.pt")
        assert withdrawn.put_back(job.setup, ("", os.uname().nodename)).lost == (
            str(job.folder / "first.pt"),
        )
        job.close()


def test_a_lost_node_that_rotates_files_and_whose_notes_may_be_missing_is_named(job, disk):
    (worker := job.start())("Path('old').touch()")
    worker.snapshot(0)
    worker("os.rename('old', 'older')")
    snapshot = worker.snapshot(1)
    disk.fill()
    job.lose_node()
    assert "the state directory has failed" in replace(job, worker).roll_back(snapshot)


@pytest.mark.parametrize("has_hole", [False, True])
@pytest.mark.parametrize("mode", ["a", "w"])
def test_what_a_lost_node_had_not_sent_is_written_again(calm, mode, has_hole):
    setup = f"log = open('log', '{mode}', buffering=1)"
    (worker := calm.start())(setup)
    for step in range(3):
        snapshot = worker.snapshot(step)
        worker(f"print('step {step}', file=log)")
    calm.lose_node()
    (calm.folder / "log").write_bytes(b"step" + (bytes(10) + b"step 2\n") * has_hole)
    replace(calm, worker, setup).restore(snapshot)
    assert calm.tree() == {"log": b"step 0\nstep 1\n"}


def test_a_checkpoint_that_a_lost_node_had_not_sent_is_named(calm):
    (worker := calm.start()).snapshot(0)
    worker("Path('partial').write_bytes(b'w' * 100_000); os.rename('partial', 'last.pt')")
    snapshot = worker.snapshot(1)
    calm.lose_node()
    os.truncate(calm.folder / "last.pt", 4000)
    assert "last.pt lacks 96000 bytes" in replace(calm, worker, "").roll_back(snapshot)
