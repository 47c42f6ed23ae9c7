"""After a requeue or under --resume, the steps since the stored snapshot run again too."""

import os
import sqlite3
import time
from contextlib import closing

import pytest

from support.guarded import Job

SETUP = """
    import sqlite3
    db = sqlite3.connect('db', isolation_level=None); db.execute('create table if not exists loss (step)')
"""
STEP = """
    Path('count').write_text('1'); os.rename('log', 'log.1'); open('log', 'a').write('step 1')
    os.mkdir('partial'); Path('partial/weights').write_text('w'); os.rename('partial', 'new')
    os.remove('old'); db.execute('insert into loss values (1)')
"""


def trained(job, step=STEP, **variables):
    (worker := job.start(**variables))(SETUP)
    worker("Path('count').write_text('0'); Path('log').write_text('step 0')")
    worker("Path('old').write_bytes(bytes(2 << 20))")
    snapshot, before = worker.snapshot(0), job.tree()
    worker(step)
    return snapshot, before, worker("result = repr(process.capture())")


def let_time_pass():
    """A file counts as another's if it was changed over a second after the run's last record."""
    time.sleep(1.1)


@pytest.mark.parametrize("go_on", [Job.requeue, Job.resume])
def test_everything_goes_back(job, go_on):
    snapshot, before, _ = trained(job)
    for _ in range(2):
        go_on(job)
        (worker := job.start("warm"))(SETUP)
        worker.restore(snapshot)
        assert job.tree() == before
        worker(STEP)


def test_a_checkpoint_that_a_signal_has_asked_for_stays(job):
    saving = "guard.note_signal(); Path('tmp').write_text('w'); os.rename('tmp', 'preempted')"
    snapshot, before, _ = trained(job, f"{STEP}    {saving}; open('log', 'a').write('saved')")
    job.requeue()
    job.start("warm").restore(snapshot)
    assert job.tree() == before | {"preempted": b"w"}


def test_a_long_write_of_the_jobs_own_is_not_taken_for_anothers(job):
    step = "import time; file = open('new', 'wb', 0); time.sleep(1.1); file.write(b'w')"
    snapshot, before, _ = trained(job, step)
    job.requeue()
    job.start("warm").restore(snapshot)
    assert job.tree() == before


def set_aside(job):
    """By their names in the job's folder."""
    found = (each for each in job.setup.parents[1].glob("*/undone/**/*") if each.is_file())
    return {str(each).rpartition(f"{job.folder}/")[2]: each.read_bytes() for each in found}


@pytest.mark.parametrize("go_on", [Job.requeue, Job.resume])
def test_what_goes_is_set_aside_until_the_replay_has_made_it_again(job, go_on):
    once = "Path('crash').write_text('dump'); print('error', file=open('errors', 'a'), flush=True)"
    snapshot, before, _ = trained(job, f"{STEP}    {once}")
    go_on(job)
    (worker := job.start("warm"))(SETUP)
    worker.restore(snapshot)
    for_good = {"crash": b"dump", "errors": b"error\n"}
    assert job.tree() == before and len(worker("result = guard.folders_set_aside()")) == 1
    assert set_aside(job) == for_good | {"count": b"1", "log": b"step 1", "new/weights": b"w"}
    worker(STEP)
    worker.snapshot(1)
    assert set_aside(job) == for_good


@pytest.mark.parametrize("has_room", [True, False])
def test_lines_that_are_cut_from_an_older_log_are_set_aside_or_stay(job, has_room):
    step = "with open('log', 'a') as log: log.write('step 1\\n')"
    snapshot, before, _ = trained(job, f"{step}; log.write('Traceback\\n')")
    after = job.tree()
    job.requeue()
    None if has_room else (job.setup.parent / "undone").touch()
    (worker := job.start("warm")).restore(snapshot)
    assert job.tree() == (before if has_room else after)
    worker(step)
    worker.snapshot(1)
    assert job.tree()["log"].count(b"step 1") == 1
    assert set_aside(job) == ({"log.cut": b"step 1\nTraceback\n"} if has_room else {})


@pytest.mark.parametrize("path", ["count", "new/weights", "old"])
def test_an_edit_just_after_the_runs_last_write_is_kept(job, path):
    snapshot, *_ = trained(job)
    job.requeue()
    time.sleep(0.02)  # A file's time is coarser than the clock.
    (job.folder / path).write_text("mine")
    (worker := job.start("warm"))(SETUP)
    worker.restore(snapshot)
    worker(STEP)
    worker.snapshot(1)
    assert set_aside(job)[path] == b"mine"


def test_a_checkpoint_that_was_overwritten_twice_is_set_aside_whole(job):
    step = "for n in (1, 2): Path('old').write_bytes(bytes([n]) * (2 << 20))"
    snapshot, before, _ = trained(job, step)
    job.requeue()
    job.start("warm").restore(snapshot)
    assert job.tree() == before and set_aside(job) == {"old": b"\2" * (2 << 20)}


def test_a_file_that_cannot_be_set_aside_stays(job):
    snapshot, before, _ = trained(job, "Path('crash').write_text('dump')")
    job.requeue()
    (job.setup.parent / "undone").touch()
    job.start("warm").restore(snapshot)
    assert job.tree() == before | {"crash": b"dump"}


def test_a_large_file_is_set_aside_on_its_own_file_system(job):
    snapshot, before, _ = trained(job, "Path('model').write_bytes(bytes(17 << 20))")
    job.requeue()
    inode, worker = (job.folder / "model").stat().st_ino, job.start("warm")
    (job.setup.parent / "undone").touch()
    worker("guard.set_aside._own_folders_above = lambda path: [Path(path).parents[1]]")
    worker.restore(snapshot)
    (folder,) = worker("result = guard.folders_set_aside()")
    assert job.tree() == before and os.stat(f"{folder}{job.folder}/model").st_ino == inode


@pytest.mark.parametrize("path", ["count", "new/weights", "new/notes", "old"])
def test_what_the_user_has_changed_meanwhile_stays_and_the_job_goes_on(job, path):
    snapshot, before, _ = trained(job)
    after = job.tree()
    job.requeue()
    let_time_pass()
    (job.folder / path).write_text("mine")
    (worker := job.start("warm"))(SETUP)
    worker.restore(snapshot)
    assert job.tree()[path] == b"mine" and job.tree()["db"] == before["db"]
    worker(STEP)
    worker.snapshot(1)
    assert job.tree() == after and set_aside(job)[path] == b"mine"


def test_a_changed_file_that_a_step_reads_and_writes_anew_is_named_once(job):
    snapshot, *_ = trained(job, "Path('count').write_text(Path('count').read_text() + '1')")
    job.requeue()
    let_time_pass()
    (job.folder / "count").write_text("mine")
    assert "count cannot be undone, as it has been changed" in job.start("warm").roll_back(snapshot)
    job.resume()
    job.start("warm").restore(snapshot)
    assert job.tree()["count"] == b"mine"


def test_a_database_that_another_has_added_to_is_named_once(job):
    snapshot, *_ = trained(job)
    job.resume()
    with closing(sqlite3.connect(job.folder / "db", isolation_level=None)) as database:
        database.execute("insert into loss values ('other')")
        assert "db cannot be undone" in job.start("warm").roll_back(snapshot)
        job.resume()
        job.start("warm").restore(snapshot)
        assert database.execute("select * from loss").fetchall() == [(1,), ("other",)]


@pytest.mark.parametrize("variables", [("job", "other"), ("./here", "./there")])
@pytest.mark.parametrize(
    "step",
    [STEP, "Path('count').write_text('w'); os.remove('old'); db.execute('insert into loss values (1)')"],
)
def test_a_job_that_may_write_elsewhere_removes_no_file_and_names_a_rotation(job, step, variables):
    snapshot, before, saved = trained(job, step, OUT=variables[0])
    rows, expected = job.tree()["db"], job.tree() | {name: before[name] for name in ("db", "old")}
    for is_first in (True, False):
        job.resume()
        (worker := job.start("warm", OUT=variables[1]))(f"process.take_over({saved})")
        assert ("other arguments or paths" in worker.roll_back(snapshot)) == (is_first and step == STEP)
        assert job.tree() == expected and set_aside(job) == {"db": rows}


def test_another_job_id_alone_is_no_reason_to_leave_files(job):
    snapshot, before, saved = trained(job, SLURM_JOB_ID="81100811", SCRATCH="/local/81100811")
    job.resume()
    worker = job.start("warm", SLURM_JOB_ID="81200812", SCRATCH="/local/81200812")
    worker(f"process.take_over({saved})")
    worker.restore(snapshot)
    assert job.tree() == before
