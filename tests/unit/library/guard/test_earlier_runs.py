"""After a requeue or under --resume, the steps since the stored snapshot run again too."""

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


@pytest.mark.parametrize("path", ["count", "new/weights", "new/notes", "old"])
def test_what_the_user_has_changed_meanwhile_stays_and_is_named_once(job, path):
    snapshot, *_ = trained(job)
    job.requeue()
    let_time_pass()
    (job.folder / path).write_text("mine")
    assert "changed since the earlier run" in job.start("warm").roll_back(snapshot)
    job.resume()
    job.start("warm").restore(snapshot)
    assert job.tree()[path] == b"mine" and "new/weights" in job.tree()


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
    "step", [STEP, "Path('new').write_text('w'); db.execute('insert into loss values (1)')"]
)
def test_a_job_that_may_write_elsewhere_takes_back_only_rows_and_names_what_was_altered(job, step, variables):
    snapshot, before, saved = trained(job, step, OUT=variables[0])
    expected = job.tree() | {"db": before["db"]}
    for is_first in (True, False):
        job.resume()
        (worker := job.start("warm", OUT=variables[1]))(f"process.take_over({saved})")
        assert ("other arguments or paths" in worker.roll_back(snapshot)) == (is_first and step == STEP)
        assert job.tree() == expected


def test_another_job_id_alone_is_no_reason_to_leave_files(job):
    snapshot, before, saved = trained(job, SLURM_JOB_ID="81100811", SCRATCH="/local/81100811")
    job.resume()
    worker = job.start("warm", SLURM_JOB_ID="81200812", SCRATCH="/local/81200812")
    worker(f"process.take_over({saved})")
    worker.restore(snapshot)
    assert job.tree() == before
