"""Work that a step hands to an older thread or process leaves no second mark."""

import pytest

WORK = """
import logging, mmap, os, time
from pathlib import Path

kept = None

def save(step):
    Path(f'save{len(list(Path().glob("save*")))}').write_text(str(step))
    Path('count').write_text(Path('count').read_text() + '+')
    with open('lines', 'a') as file:
        print(time.time(), step, file=file)

def log(step):
    logging.error('%s %s', time.time(), step)

def keep(step):
    global kept
    if not kept:
        print('header', file=(kept := open('kept', 'w')))
    print(step, file=kept)

def add(step):
    table[0] += 1

def serve(items, write, batch):
    while True:
        for each in [items.get() for _ in range(batch)]:
            write(each)
"""
SETUP = """
    import concurrent.futures, logging.handlers, multiprocessing, queue, threading, time
    from torchpass_hpc.writes import queues, starts
    sys.path.insert(0, os.environ['TMPDIR']); import work
    flying = []
    (followed := starts.Starts(flying.append)).install(); queues.follow(followed, flying.append)
    Path('count').write_text(''); Path('table').write_bytes(bytes(8))
    logging.basicConfig(filename='log', format='%(message)s')
    work.table = work.mmap.mmap(os.open('table', os.O_RDWR), 0)

    def serve(write, batch=1):
        threading.Thread(target=work.serve, args=(items := queue.Queue(), write, batch), daemon=True).start()
        while not items.not_empty._waiters: time.sleep(0.001)
        flying.clear()
        return items
"""
POOL = "pool = multiprocessing.Pool(1)"
WAYS = {
    "apply": (POOL, "pool.apply(work.save, [{n}])"),
    "map_async": (POOL, "pool.map_async(func=work.save, iterable=[{n}])"),
    "imap": (POOL, "list(pool.imap(work.save, [{n}]))"),
    "callback": (POOL, "pool.apply_async(abs, [{n}], callback=work.save)"),
    "spawned": ("pool = multiprocessing.get_context('spawn').Pool(1)", "pool.map(work.save, [{n}])"),
    "executor": ("pool = concurrent.futures.ProcessPoolExecutor(1)", "pool.map(work.save, [{n}])"),
    "threads": ("import multiprocessing.dummy as d; pool = d.Pool(1)", "pool.map(work.save, [{n}])"),
    "queue": ("items = serve(work.save)", "items.put({n})"),
}


def trained(job, setup, step, first_repeated):
    """Three steps, of which the later ones run twice. Returns the last word of each line, by file."""
    (job.temporary / "work.py").write_text(WORK)
    (worker := job.start())(SETUP)
    worker(setup)

    def run(n):
        worker(f"{step.format(n=n)}\nwhile not all(each.is_done() for each in flying): time.sleep(0.001)")

    snapshots = []
    for n in range(3):
        snapshots.append(worker.snapshot(n))
        run(n)
    worker.park()
    worker.restore(snapshots[first_repeated])
    for n in range(first_repeated, 3):
        run(n)
        worker.snapshot(n + 1)
    worker("with globals().get('pool', open(os.devnull)): pass")
    return {name: [line.split()[-1] for line in text.splitlines()] for name, text in job.tree().items()}


@pytest.mark.parametrize(("setup", "step"), WAYS.values(), ids=WAYS)
def test_its_files_and_lines_go_back(job, setup, step):
    tree = trained(job, setup, step, 1)
    assert tree["lines"] == [b"0", b"1", b"2"] and tree["count"] == [b"+++"]
    assert sorted(each for each in tree if "save" in each) == ["save0", "save1", "save2"]


@pytest.mark.parametrize("first_repeated", [0, 1])
@pytest.mark.parametrize(
    ("work", "name", "expected"),
    [("log", "log", b"0 1 2"), ("keep", "kept", b"header 0 1 2"), ("add", "table", b"\3" + bytes(7))],
)
def test_so_does_what_a_pools_process_keeps_open(job, work, name, expected, first_repeated):
    assert trained(job, POOL, f"pool.apply(work.{work}, [{{n}}])", first_repeated)[name] == expected.split()


def test_so_does_the_first_line_of_a_process_that_has_had_earlier_tasks(job):
    assert trained(job, POOL, "pool.apply(work.log if {n} else abs, [{n}])", 1)["log"] == [b"1", b"2"]


def test_so_do_the_lines_of_a_queue_handler(job):
    setup = "handler = logging.handlers.QueueHandler(serve(lambda record: work.log(record.msg)))"
    step = "handler.handle(logging.makeLogRecord(dict(msg='{n}')))"
    assert trained(job, setup, step, 1)["log"] == [b"0", b"1", b"2"]


def test_a_thread_that_gathers_items_loses_none_from_before_the_snapshot(job):
    setup = "items = serve(lambda n: print(n, file=open('lines', 'a')), batch=3)"
    assert trained(job, setup, "items.put({n})", 1)["lines"] == [b"0", b"1", b"2"]
