"""Steps that run again leave no second mark."""

import random
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy
import pytest

from torchpass_hpc.wire import withdrawn

SETUP = """
    import glob, logging, logging.handlers
    os.makedirs('out', exist_ok=True)
    written, appended = open('out/written', 'w'), open('out/appended', 'a')
    slots = open('out/slots', 'w+b')
    logger = logging.getLogger('train')
    logger.addHandler(logging.handlers.RotatingFileHandler('out/log', maxBytes=60, backupCount=2))
"""
# Several depend on what they find, so a mark that a rollback has missed spreads.
OPERATIONS = [
    "print({n}, file=written)",
    "print({n}, file=appended)",
    "slots.seek({n} % 7 * 3); slots.write(b'{n}')",
    "logger.error('step {n} of the training')",
    "new = not os.path.exists('out/{name}.csv')\n"
    "with open('out/{name}.csv', 'a') as f: f.write('head\\n' * new + '{n}\\n')",
    "Path('out/{name}').write_text('{n}')",
    "for old in map(Path, glob.glob('out/{name}.csv')): old.write_text('{n},' + old.read_text())",
    "print({n}, file=open('out/{name}', 'a'))",
    "print({n}, file=open('out/{other}', 'a'))",
    "Path('out/{name}.big').write_bytes(b'{n}' * 1_100_000)",
    "count = Path('out/count'); count.write_text(str(1 + int(count.read_text())) if count.exists() else '0')",
    "open('out/once{n}', 'x').write('x')",
    "os.mkdir('out/ckpt{n}.tmp'); Path('out/ckpt{n}.tmp/w').write_text('{n}')\n"
    "os.rename('out/ckpt{n}.tmp', 'out/ckpt{n}')",
    "for old in sorted(glob.glob('out/ckpt*'))[:1]: shutil.rmtree(old)",
    "for old in glob.glob('out/{name}.*'): os.remove(old)",
    "for old in glob.glob('out/{name}'): os.replace(old, 'out/{other}')",
    "for old in glob.glob('out/{name}'): shutil.copy(old, 'out/{other}.copy')",
    "for old in glob.glob('out/{name}.csv'): os.truncate(old, os.path.getsize(old) // 2)",
    "Path('out/latest').unlink(missing_ok=True); os.symlink('ckpt{n}', 'out/latest')",
    "Path(f'out/number{{len(os.listdir(\"out\"))}}').write_text('x')",
    "subprocess.run(['bash', '-c', 'echo {n} >>out/shell; expr {n} + 1 >>out/shell'])",
]


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.long) for n in range(8, 60))]
)
def test_random_operations_that_run_again_from_a_random_point_leave_the_same_tree(job, calm, seed):
    dice = random.Random(seed)
    steps = [
        dice.choice(OPERATIONS).format(n=n, name=dice.choice("abc"), other=dice.choice("de"))
        for n in range(150)
    ]
    plain = calm.start(LD_PRELOAD="", TORCHPASS_SETUP_DIR="")
    for code in (SETUP, *steps, "written.close(); appended.close(); slots.close()"):
        plain(code)

    worker, every = job.start(), dice.choice([1, 7, 40])
    worker(SETUP)
    faults, snapshots, step = sorted(dice.sample(range(150), 5)), [], 0
    while step < len(steps):
        if step % every == 0 and (not snapshots or snapshots[-1][0] != step):
            oldest = snapshots[:1] if dice.random() < 0.95 and seed % 2 else snapshots[-1:]
            snapshots = [*oldest, worker.snapshot(step, *oldest)]
        worker(steps[step])
        step += 1
        if faults and step > faults[0]:
            faults.pop(0)
            if (
                fault := dice.choice([None, None, worker.kill, worker.kill, job.requeue, job.resume])
            ) is None:
                worker.park()
            else:
                fault()
                (worker := job.start("live" if fault == worker.kill else "warm"))(SETUP)
            job.attempt += 1
            snapshots = [dice.choice(snapshots)]
            worker.restore(snapshots[0])
            step = snapshots[0][0]
    worker("written.close(); appended.close(); slots.close()")
    assert job.attempt == 6 and job.tree() == calm.tree()


@pytest.mark.parametrize("is_killed", [False, True])
def test_changes_to_a_memmap_go_back_but_anothers_part_of_it_stays(job, is_killed):
    setup = """
        import numpy
        table = numpy.lib.format.open_memmap('table.npy', 'w+', 'i4', (6, 4))
        table[:] = numpy.arange(24).reshape(6, 4)
    """
    (worker := job.start())(setup)
    snapshot = worker.snapshot(0)
    worker("""
        table[0, 1] += 5
        table[[4, 0, 4], :3] = -1
        table[table == 9] = 0
        column = table[::2, 2]; column *= 7
        table[2].fill(3)
    """)
    expected = numpy.arange(24).reshape(6, 4)
    numpy.load(job.folder / "table.npy", "r+")[1::2] = expected[1::2] = 99
    if is_killed:
        worker.kill()
        (worker := job.start("live"))(setup)
    else:
        worker.park()
    worker.restore(snapshot)
    assert (
        worker("result = table.tolist()")
        == numpy.load(job.folder / "table.npy").tolist()
        == expected.tolist()
    )


def test_a_memmap_computes_as_it_does_without_the_guard(job):
    code = """
import numpy
class Tokens(numpy.memmap):
    pass
table = numpy.memmap('table', 'i4', 'w+', shape=(2, 3))
table[:] = numpy.arange(6).reshape(2, 3)
tokens, masked = Tokens('table', 'i4', 'r'), numpy.ma.masked_less(numpy.arange(3), 1)
values = [-table, table.sum(), table.sum(0), *divmod(table, 2), tokens * 2, table + masked, table @ table.T]
if numpy.lib.NumpyVersion(numpy.__version__) >= '2.3.0':
    values += [numpy.add(table[0, 0, ...], 1, out=...)]
values += [numpy.add(table, 1, out=table, where=table > 2) is table, numpy.add.at(table, 0, 1), table]
result = [f'{type(each).__name__} {each}' for each in values]
"""
    (worker := job.start())("pass")
    worker.snapshot(0)
    plain = {}
    exec(code.replace("'table'", repr(str(job.folder / "other"))), plain)
    assert worker(code) == plain["result"]


def test_steps_go_back_though_the_state_directory_was_deleted_earlier(job):
    worker = job.start()
    worker("log = open('log', 'a', buffering=1)")
    worker.snapshot(0)
    worker("log.write('one\\n')")
    shutil.rmtree(job.setup.parent)
    snapshot = worker.snapshot(1)
    worker("log.write('two\\n')")
    worker.park()
    worker.restore(snapshot)
    assert job.tree() == {"log": b"one\n"}
    assert job.setup.parent.stat().st_mode & 0o777 == 0o700


def test_a_line_appears_once_though_the_rollback_cannot_be_noted(job):
    worker = job.start()
    worker("log = open('log', 'a', buffering=1)")
    snapshot = worker.snapshot(0)
    worker("log.write('one\\n')")
    (job.setup / "v1/changes/rollbacks").write_text("in the folder's place")
    worker.park()
    worker.restore(snapshot)
    assert job.tree() == {"log": b"one\n"}
    worker("log.write('one\\n'); log.write('two\\n')")
    assert job.tree() == {"log": b"one\ntwo\n"}


def test_a_change_that_could_not_be_noted_at_all_is_named(job):
    worker = job.start()
    worker("Path('old').write_bytes(bytes(20_000)); Path('kept').write_text('as it was')")
    snapshot = worker.snapshot(0)
    worker("""
        import resource
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
        os.unlink('old')
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    """)
    later = worker.snapshot(1)
    worker("Path('kept').write_text('changed')")
    worker.park()
    assert "could not be noted" in worker.roll_back(snapshot)
    worker.restore(later)
    assert job.tree() == {"kept": b"as it was"}


def test_a_log_that_a_step_has_cut_short_comes_back(job):
    worker = job.start()
    worker("log = open('log', 'a', buffering=1); log.write('before\\n')")
    snapshot = worker.snapshot(0)
    worker("log.write('one\\n'); os.truncate('log', 2); log.write('two\\n')")
    worker.park()
    worker.restore(snapshot)
    assert job.tree() == {"log": b"before\n"}


@pytest.mark.parametrize(("first", "again"), [(b"\n", b"t"), (b"t", b"\n")])
def test_binary_records_that_stay_are_not_written_again_whatever_bytes_their_times_have(job, first, again):
    worker, log = job.start(), job.folder / "events"
    worker("log = open('events', 'ab', buffering=0)")
    snapshot = worker.snapshot(0)
    worker(f"log.write({first} + b'\\0\\n step 0')")
    with log.open("ab") as file:
        file.write(b"other")
    worker.park()
    worker.restore(snapshot)
    worker(f"for step in (b'0', b'1'): log.write({again} + b'\\0\\n step ' + step)")
    assert log.read_bytes() == first + b"\0\n step 0other" + again + b"\0\n step 1"


def test_anothers_lines_are_never_cut_away(job):
    worker, log = job.start(), job.folder / "log"
    worker("import time; log = open('log', 'a', buffering=1)")
    snapshot = worker.snapshot(0)
    for job.attempt, steps in enumerate((3, 1, 5)):
        for step in range(steps):
            worker(f"print(time.time(), 'step', {step}, file=log)")
            with log.open("a") as file:
                print("other", file=file)
        if steps < 5:
            worker.park()
            worker.restore(snapshot)
    lines = log.read_text().splitlines()
    assert lines.count("other") == 9
    assert [line.split()[-1] for line in lines if "step" in line] == list("01234")


def test_ranks_that_share_a_log_and_a_checkpoint_go_back_together(job):
    first, second = job.start(rank=0), job.start(rank=1)

    def step(number):
        first(f"os.mkdir('tmp'); print('first', {number}, file=open('log', 'a'))")
        second("Path('tmp/shard').touch()")
        first(f"os.rename('tmp', 'ckpt{number}')")

    first.snapshot(0), second.snapshot(0)
    step(0)
    early = first.snapshot(1)
    first("print('first ahead', file=open('log', 'a'))")
    second("print('second behind', file=open('log', 'a'))")
    late = second.snapshot(1)
    step(1)
    first.park(), second.park()
    second.restore(late), first.restore(early)
    assert not (job.folder / "ckpt1").exists()
    first("print('first ahead', file=open('log', 'a'))")
    step(1)
    assert job.tree() == {
        **dict.fromkeys(["ckpt0", "ckpt1"]),
        **dict.fromkeys(["ckpt0/shard", "ckpt1/shard"], b""),
        "log": b"first 0\nfirst ahead\nsecond behind\nfirst 1\n",
    }


def test_a_background_writers_lines_from_before_the_snapshot_are_not_lost(job):
    worker = job.start()
    worker("""
        from concurrent.futures import ThreadPoolExecutor
        pool, log = ThreadPoolExecutor(1), open('log', 'w', buffering=1)
        say = lambda line: pool.submit(log.write, line + '\\n').result()
        say('header')
    """)
    snapshot = worker.snapshot(1)
    worker("say('step 0, late'); say('step 1')")
    worker.park()
    worker.restore(snapshot)
    worker("say('step 1'); say('step 2')")
    assert job.tree() == {"log": b"header\nstep 0, late\nstep 1\nstep 2\n"}


def test_a_buffer_that_only_standard_output_leads_to_is_flushed(job):
    worker = job.start()
    worker("""
        class Tee:
            def __init__(self): self.file = open('log', 'w')
            def write(self, text): self.file.write(text)
            def flush(self): pass
        sys.stdout = Tee()
        print('step 0')
    """)
    worker.snapshot(1)
    worker.kill()
    assert job.tree() == {"log": b"step 0\n"}


def test_a_checkpoint_that_cannot_come_back_is_named_and_the_new_one_stays(job):
    worker = job.start()
    worker("Path('old').write_bytes(bytes(2 << 20))")
    snapshot = worker.snapshot(0)
    step = """
        os.mkdir('new'); open('new/weights', 'x').write('w')
        os.remove('old'); open('log', 'a').write('saved')
    """
    worker(step)
    shutil.rmtree(job.setup.parent / "files")
    worker.park()
    assert "old cannot be undone" in worker.roll_back(snapshot)
    assert job.tree() == {"new": None, "new/weights": b"w"}
    job.resume()
    (worker := job.start("warm")).restore(snapshot)
    worker(step)
    assert job.tree() == {"new": None, "new/weights": b"w", "log": b"saved"}


def test_a_scripts_note_of_its_failure_stays(job):
    worker = job.start()
    snapshot = worker.snapshot(0)
    worker("os.mkdir('tried'); Path('last.pt').write_text('w'); Path('last.done').touch()")
    for job.attempt in (1, 2):
        worker.park()
        worker.restore(snapshot)
        assert job.tree() == {"tried": None} | ({"failed": b""} if job.attempt == 2 else {})
        worker("Path('last.pt').write_text('w'); Path('failed').touch()")


def test_a_deleted_checkpoint_takes_room_only_while_a_snapshot_needs_it(job):
    worker, trash = job.start(), job.setup.parent / "files/0"
    worker("Path('old').write_bytes(bytes(2 << 20))")
    worker.snapshot(0)
    worker("os.remove('old')")
    assert [bool(worker.snapshot(step) and list(trash.iterdir())) for step in (1, 2, 3)] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize("journal", ["delete", "wal"])
@pytest.mark.parametrize("is_shared", [False, True])
def test_rows_go_back_or_the_database_is_named_if_another_has_added_some(job, journal, is_shared):
    worker = job.start()
    worker(f"""
        import sqlite3
        db = sqlite3.connect('db', isolation_level=None)
        db.execute('pragma journal_mode={journal}'); db.execute('create table loss (step)')
    """)
    snapshot = worker.snapshot(0)
    worker("db.execute('insert into loss values (0)')")
    if is_shared:
        with closing(sqlite3.connect(job.folder / "db", isolation_level=None)) as database:
            database.execute("insert into loss values ('other')")
    worker("db.execute('insert into loss values (1)')")
    worker.park()
    if is_shared:
        assert "db cannot be undone" in worker.roll_back(snapshot)
    else:
        worker.restore(snapshot)
    found = worker("result = [*db.execute('select * from loss'), *db.execute('pragma integrity_check')]")
    assert found == ([[0], ["other"], [1], ["ok"]] if is_shared else [["ok"]])


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_rows_of_ranks_that_share_a_database_go_back_together(job, journal):
    ranks = [job.start(rank=rank) for rank in range(2)]
    for each in ranks:
        each(f"""
            import sqlite3
            db = sqlite3.connect('db', isolation_level=None)
            db.execute('pragma journal_mode={journal}'); db.execute('create table if not exists loss (step)')
        """)
    for step in range(2):
        snapshots = [each.snapshot(step) for each in ranks]
        for each in ranks:
            each(f"db.execute('insert into loss values ({step})')")
    for each in ranks:
        each.park()
    for each, snapshot in zip(ranks, snapshots, strict=True):
        each.restore(snapshot)
    assert ranks[1]("result = [*db.execute('select * from loss')]") == [[0], [0]]


def test_a_rollback_needs_no_more_memory_after_many_others(job):
    (worker := job.start())("import tracemalloc; log = open('log', 'a', buffering=1)")
    peaks = []
    for job.attempt in range(12):
        worker("for n in range(300): print('before', file=log)")
        snapshot = worker.snapshot(job.attempt)
        worker("for n in range(300): print(n, file=log)")
        with (job.folder / "log").open("a") as log:
            log.write("other\n")
        worker.park()
        worker("tracemalloc.start()")
        worker.restore(snapshot)
        peaks.append(worker("result = tracemalloc.get_traced_memory()[1]; tracemalloc.stop()"))
        worker("for n in range(300): print(n, file=log)")
    assert peaks[-1] < 1.2 * peaks[1], peaks


def test_a_pools_task_goes_back_however_old_its_thread_is(job):
    (worker := job.start())("""
        from concurrent.futures import ThreadPoolExecutor
        from torchpass_hpc.writes.starts import Starts
        Starts(lambda work: None).install()
        pool, count = ThreadPoolExecutor(1), Path('count')
        pool.submit(count.write_text, '0').result()
    """)
    snapshot = worker.snapshot(0)
    worker("pool.submit(count.write_text, '1').result()")
    worker.park()
    worker.restore(snapshot)
    assert job.tree() == {"count": b"0"}


@pytest.mark.parametrize(
    ("work", "is_named"),
    [
        ("with open('count', 'r+') as file: file.write('1')", True),
        ("os.rename('count', 'count.1')", True),
        ("Path('count').write_text(Path('count').read_text() + '1')", True),
        ("Path('partial').write_text(Path('count').read_text()); os.replace('partial', 'count')", True),
        ("Path('count').write_text('1')", False),
        ("Path('partial').write_text('1'); os.replace('partial', 'count')", False),
    ],
)
def test_an_older_process_that_would_update_or_rotate_a_file_twice_is_named(job, work, is_named):
    (worker := job.start())("import multiprocessing as m; pool = m.Pool(1); Path('count').write_text('0')")
    snapshot = worker.snapshot(0)
    worker(f"pool.apply(exec, ['import os; from pathlib import Path\\n' + {work!r}, {{}}]); pool.terminate()")
    worker.park()
    assert ("older than the snapshot" in worker.roll_back(snapshot)) == is_named


def test_a_file_that_a_library_keeps_open_is_not_lost_when_a_step_has_replaced_it(job):
    (worker := job.start())("""
        import ctypes
        Path('index').write_text('first')
        ctypes.CDLL(None).open(b'index', os.O_WRONLY)
    """)
    snapshot = worker.snapshot(0)
    worker("Path('index.new').write_text('second'); os.replace('index.new', 'index')")
    worker.park()
    worker.restore(snapshot)

    assert (job.folder / "index").read_text() == "second"


SAVE = """
    os.mkdir('ckpt{n}.tmp'); Path('ckpt{n}.tmp/w').write_bytes(b'{n}' * {size})
    os.rename('ckpt{n}.tmp', 'ckpt{n}')
    Path('latest').write_bytes(b'{n}' * {size})
"""


@pytest.mark.parametrize("size", [3, 1_100_000])
@pytest.mark.parametrize("again", ["requeue", "resume"])
def test_checkpoints_come_back_if_the_job_ends_before_its_replay_and_go_again_on_resume(job, size, again):
    def train(worker, steps):
        for step in steps:
            worker(f"guard.mark((0, 0), None, {step})")
            worker(SAVE.format(n=step, size=size) if step in (2, 4) else "print(file=open('log', 'a'))")

    (worker := job.start())("Path('latest').write_text('none'); Path('log').touch()")
    snapshot, at_snapshot = worker.snapshot(0), job.tree()
    train(worker, range(6))
    furthest = job.tree()
    worker.park()
    worker.restore(snapshot)
    assert job.tree() == at_snapshot

    worker.kill()
    done, folders, lost, [cut] = withdrawn.put_back(job.setup, ("",))
    assert (done, folders, lost) == (3, (), ()) and Path(cut).read_bytes() == furthest["log"]
    assert job.tree() == furthest | {"log": b""}

    getattr(job, again)()
    job.attempt += 1
    (worker := job.start("warm")).restore(snapshot)
    assert job.tree() == at_snapshot
    train(worker, range(8))
    assert job.tree() == furthest | {"log": b"\n" * 6}
    assert not list(job.setup.parents[1].glob("*/withdrawn")) and not list(withdrawn.read(job.setup))


def test_a_file_that_may_be_half_written_stays_in_the_folder_that_is_named(job):
    (worker := job.start())("Path('latest').write_text('whole')")
    snapshot = worker.snapshot(0)
    worker("Path('latest').write_text('ha'); Path('new').write_text('ha')")
    worker.park()
    worker.restore(snapshot)

    done, [folder], *_ = withdrawn.put_back(job.setup, ("",))
    assert (done, job.tree()) == (0, {"latest": b"whole"})
    assert [each.read_text() for each in Path(folder).rglob("latest")] == ["ha"]


def test_a_resumed_job_takes_away_only_what_was_put_back_and_has_not_been_edited(job):
    copy = "shutil.copy2('config', 'copied')"
    (worker := job.start())("Path('config').write_text('c')")
    first = worker.snapshot(0)
    worker(f"{copy}; guard.mark((0, 0), None, 5); Path('later').write_text('5'); guard.mark((0, 0), None, 7)")
    worker.park()
    worker.restore(first)
    worker(copy)
    second = worker.snapshot(1)
    job.requeue()
    assert withdrawn.put_back(job.setup, ("",))[0] == 1
    (job.folder / "later").write_text("edited")

    job.attempt += 1
    job.start("warm").restore(second)
    assert job.tree() == {"config": b"c", "copied": b"c", "later": b"edited"}


def test_after_a_start_from_the_top_no_rollback_takes_away_what_was_put_back(job):
    snapshot = (worker := job.start()).snapshot(0)
    worker("Path('9.pt').write_text('9'); guard.mark((0, 0), None, 12); Path('12.pt').write_text('1')")
    worker.park()
    worker.restore(snapshot)
    worker.kill()
    done, [folder], *_ = withdrawn.put_back(job.setup, ("",))

    job.attempt += 1
    snapshot = (worker := job.start()).snapshot(0)
    worker("Path('new').write_text('n')")
    worker.park()
    worker.restore(snapshot)
    assert (done, job.tree()) == (1, {"9.pt": b"9"})
    assert [each.read_text() for each in Path(folder).rglob("12.pt")] == ["1"]


@pytest.mark.parametrize("ending", ["guard.drop_changes()", "pass"], ids=["turned_down", "killed"])
def test_a_trial_that_fails_leaves_the_notes_that_a_resumed_job_needs(job, ending):
    (worker := job.start())("Path('log').touch()")
    snapshot = worker.snapshot(0)
    worker("print(1, file=open('log', 'a'))")
    worker.kill()
    (trial := job.start(TORCHPASS_TRIAL="1"))(ending)
    trial.kill()

    job.resume()
    job.start("warm").restore(snapshot)
    assert job.tree() == {"log": b""}


def test_after_a_trial_has_passed_no_rollback_undoes_the_earlier_steps(job):
    (worker := job.start()).snapshot(0)
    worker("Path('last.pt').write_text('5')")
    worker.kill()
    snapshot = (trial := job.start(TORCHPASS_TRIAL="1")).snapshot(0)
    trial("guard.keep_changes(); Path('new').write_text('n')")
    trial.park()
    trial.restore(snapshot)
    assert job.tree() == {"last.pt": b"5"}
