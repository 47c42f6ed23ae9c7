"""A return to an old snapshot, across many checkpoints and later snapshots."""

import pytest

from torchpass_hpc.wire import leftovers

SETUP = """
    from torchpass_hpc.guard import journal, trash
    journal._SEGMENT_SECONDS = journal._KEPT_SECONDS = trash._SPARE_BYTES = 0
    def save(step):
        os.mkdir('partial'); Path('partial/weights').write_bytes(bytes([step]) * (2 << 20))
        os.rename('partial', f'ckpt{step}')
        shutil.rmtree(f'ckpt{step - 1}', ignore_errors=True)
        Path('last').write_bytes(bytes([step]) * (2 << 20))
        print(step, file=open('log', 'a'))
"""


@pytest.mark.parametrize("every", [1, 4, 100])
def test_the_oldest_snapshot_stays_reachable_and_few_deleted_checkpoints_are_kept(job, every):
    (worker := job.start())(SETUP)
    worker("save(0)")
    oldest, before, latest, most = worker.snapshot(1), job.tree(), 1, 0
    for step in range(1, 25):
        if step % every == 0:
            latest = worker.snapshot(step, oldest)[0]
        worker(f"guard.mark((0, {latest}), (0, 1), {step}); save({step})")
        most = max(most, len(list(leftovers.trash(job.setup).glob("0/*"))))
    assert most <= {1: 16, 4: 12, 100: 2}[every]
    worker.kill()
    job.start("live").restore(oldest)
    assert job.tree() == before


def test_notes_go_once_no_snapshot_needs_them_and_a_stored_one_that_did_is_named(job):
    (worker := job.start())(SETUP)
    stored = latest = worker.snapshot(0)
    for step in range(1, 12):
        worker(f"print({step}, file=open('log', 'a'))")
        latest = worker.snapshot(step, latest)
    assert len(list(job.setup.glob("v1/changes/0/*-*"))) <= 4
    job.requeue()
    assert "older than the notes" in job.start("warm").roll_back(stored)
    job.resume()
    job.start("warm").restore(stored)


def test_a_file_that_each_step_rewrites_is_noted_once(job):
    (worker := job.start())("Path('results').write_bytes(bytes(100_000))")
    snapshot = worker.snapshot(0)
    worker("for step in range(50): Path('results').write_bytes(b'x' * 100_000)")
    assert sum(each.stat().st_size for each in job.setup.glob("v1/changes/0/*")) < 150_000
    for job.attempt in (1, 2):
        worker.park()
        worker.restore(snapshot)
        assert job.tree() == {"results": bytes(100_000)}
        worker("Path('results').write_bytes(b'y' * 100_000)")


@pytest.mark.parametrize("fails_again", [False, True])
def test_lines_that_stay_appear_once_though_the_replay_takes_a_snapshot_sooner(job, fails_again):
    (worker := job.start())("log = open('log', 'a', buffering=1)")

    def train(snapshot, end):
        for step in range(snapshot[0], end):
            worker(f"guard.mark((0, {snapshot[0]}), None, {step}); print('step', {step}, file=log)")
            with open(job.folder / "log", "a") as file:
                print("other", file=file)

    train(first := worker.snapshot(0), 8)
    worker.park()
    worker.restore(first)
    train(first, 2)
    second = worker.snapshot(2)
    if fails_again:
        train(second, 4)
        job.attempt += 1
        worker.kill()
        (worker := job.start("live"))("log = open('log', 'a', buffering=1)")
        worker.restore(second)
    train(second, 10)
    lines = job.tree()["log"].decode().splitlines()
    assert [each for each in lines if each != "other"] == [f"step {step}" for step in range(10)]


def test_a_set_up_sees_a_checkpoint_that_was_finished_since_the_snapshot(job):
    (worker := job.start())(f"{SETUP}\n    journal._SEGMENT_SECONDS = 60")
    worker("save(0)")
    worker.snapshot(0)
    worker("guard.mark((0, 0), None, 1); save(1); guard.mark((0, 0), None, 2); open('torn', 'w').write('')")
    code = "result = sorted(os.listdir()), Path('last').read_bytes()[0]"
    assert job.start("live")(code) == [["ckpt1", "last", "log"], 1]


@pytest.mark.parametrize("is_there", [False, True])
def test_a_table_that_is_added_to_and_rewritten_with_new_columns_goes_back(job, is_there):
    (worker := job.start())("""
        def add(row): print(row, file=open('table.csv', 'a'))
        def rewrite(*rows): print(*rows, sep='\\n', file=open('table.csv', 'w'))
    """)
    worker.snapshot(0)
    worker("rewrite('a'); add(0)" if is_there else "")
    snapshot, before = worker.snapshot(1), job.tree()
    worker("rewrite('a,b', '0,'); add('1,1'); rewrite('a,b,c', '0,,', '1,1,'); add('2,2,2'); rewrite('d')")
    worker.park()
    worker.restore(snapshot)
    assert job.tree() == before
