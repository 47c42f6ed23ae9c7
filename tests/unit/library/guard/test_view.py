"""What a replacement's set-up finds, and what it does to the files that the job has written."""

import os
import sqlite3
import subprocess
from contextlib import closing, contextmanager

import pytest

from support.guarded import tree
from torchpass_hpc.wire import leftovers

SPOILERS = {
    "open": "open('out/log', 'w').close()",
    "append": "open('out/log', 'a').write('new')",
    "update": "open('out/log', 'r+').write('new')",
    "unlink": "os.remove('out/log'); assert not os.path.exists('out/log') and 'log' not in os.listdir('out')",
    "truncate": "os.truncate('out/log', 0); assert not os.path.getsize('out/log')",
    "mode": "os.chmod('out/log', 0)",
    "tree": "shutil.rmtree('out'); os.mkdir('out'); assert not os.listdir('out')",
    "move away": "shutil.move('out', 'bak'); os.mkdir('out'); assert open('bak/log').read() == 'old\\n'",
    "move and write": "os.rename('out/log', 'out/log.1'); open('out/log.1', 'w').close()",
    "copy over": "shutil.copy2('/etc/passwd', 'out/log')",
    "rename over": "Path('new').write_text('new'); os.replace('new', 'out/log')\n"
    "assert open('out/log').read() == 'new'",
    "by a link": "open('latest/log', 'w').close(); os.remove('latest'); os.symlink('out/deep', 'latest')",
    "hard link": "os.link('out/log', 'twin'); open('twin', 'w').close(); os.remove('twin')",
    "by a folder's descriptor": "os.unlink('log', dir_fd=os.open('out/deep/..', os.O_RDONLY))",
    "mapping": "import mmap; f = open('out/log', 'r+b'); mmap.mmap(f.fileno(), 0)[:3] = b'new'",
    "stdio": "import ctypes; assert ctypes.CDLL(None).fopen(b'out/log', b'w')",
    "shell": "assert not os.system('rm -rf out/* && mkdir -p out && echo new >out/log')",
    "bash": "subprocess.run(['bash', '-ec', 'echo new >>out/log; mv out/log out/deep/file'], check=True)",
    "find": "subprocess.run(['find', 'out', '-type', 'f', '-delete'], check=True)",
    "sed": "subprocess.run(['sed', '-i', 's/old/new/', 'out/log'], check=True)",
    "bare environment": "subprocess.run(['/bin/rm', '-r', 'out'], env={}, check=True)",
    "pool": "import multiprocessing as m; p = m.Pool(1); p.map(os.remove, ['out/log']); p.terminate()",
}


def trained(job, setup="", training=""):
    original = job.start()
    original(setup)
    snapshot = original.snapshot(0)
    original(training)
    return original, original.snapshot(1) if training else snapshot


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
def test_what_the_job_has_written_stays(job, spoil):
    _, snapshot = trained(
        job,
        training="os.makedirs('out/deep'); os.symlink('out', 'latest')\n"
        "Path('out/log').write_text('old\\n'); Path('out/deep/file').write_text('deep')",
    )
    before, mode = job.tree(), (job.folder / "out/log").stat().st_mode
    replacement = job.start("live")
    replacement(spoil)
    assert before.items() <= job.tree().items()
    replacement.restore(snapshot)
    assert job.tree() == before and (job.folder / "out/log").stat().st_mode == mode
    assert not list(job.temporary.glob("torchpass-view-*"))


def test_a_set_up_finds_what_the_originals_found(job):
    setup = """
        assert not os.path.exists('out')
        os.mkdir('out')
        assert not os.listdir('out')
        assert not os.path.exists('out/last.pt')
        open('out/config', 'x').write('config')
        assert open('out/config').read() == 'config'
    """
    _, snapshot = trained(job, setup, "Path('out/last.pt').write_text('weights')")
    replacement = job.start("live")
    replacement(setup)
    replacement.restore(snapshot)
    assert replacement("result = sorted(os.listdir('out')), open('out/last.pt').read()") == [
        ["config", "last.pt"],
        "weights",
    ]


def test_a_cache_variable_that_names_the_jobs_own_folder_leaves_it_guarded(job):
    trained(job, training="Path('last.pt').write_text('weights')")
    job.start("live", TRITON_CACHE_DIR=str(job.folder))("os.remove('last.pt')")
    assert job.tree() == {"last.pt": b"weights"}


@pytest.mark.parametrize("looks", [1, 100])
def test_a_file_that_the_set_up_waits_for_arrives(job, looks):
    original = job.start()
    original(f"assert not any(os.path.exists('ready') for _ in range({looks}))")
    (job.folder / "ready").touch()
    original("assert os.path.exists('ready')")
    original.snapshot(0)
    assert job.start("live")("result = [os.path.exists('ready') for _ in range(2)]") == [False, True]


def test_a_script_that_knows_itself_a_replacement_finds_what_the_original_made(job):
    trained(
        job, "shutil.rmtree('out', ignore_errors=True); os.mkdir('out'); Path('out/data').write_text('x')"
    )
    code = "guard.show_products(); result = os.path.isdir('out'), open('out/data', 'a+').seek(0, 2)"
    assert job.start("live")(code) == [True, 1]


def test_data_is_really_copied_to_a_disk_that_lacks_it(job):
    (job.folder / "data").mkdir()
    (job.folder / "data/shard").write_text("rows")
    setup = "if not os.path.exists('local'): shutil.copytree('data', 'part'); os.rename('part', 'local')"
    _, snapshot = trained(job, setup)
    before = job.tree()
    subprocess.run(["rm", "-r", job.folder / "local"], check=True)
    replacement = job.start("live")
    replacement(setup)
    assert job.tree() == before
    replacement.restore(snapshot)
    assert job.tree() == before


@pytest.mark.skipif(os.geteuid() != 0, reason="mounts file systems")
def test_another_nodes_disk_gets_the_data_whatever_it_holds(job, tmp_path):
    """Each tmpfs stands for one node's disk. The job's log on the first is guarded as any file is."""
    disk = tmp_path / "disk"
    disk.mkdir()
    setup = f"""
        Path('{disk}/index').write_text('index'); open('{disk}/log', 'w')
        if not os.path.exists('{disk}/data'):
            os.mkdir('{disk}/data'); Path('{disk}/data/rows').write_text('rows')
    """

    def replace(snapshot):
        (replacement := job.start("live", SLURM_JOB_ID="1"))(setup)
        replacement.restore(snapshot)
        return tree(disk)

    with mounted(disk):
        _, snapshot = trained(job, setup, f"Path('{disk}/log').write_text('step')")
        whole = tree(disk)
        assert replace(snapshot) == whole
        with mounted(disk):
            (disk / "index").write_text("another job's")
            (cancelled := job.start("live", SLURM_JOB_ID="1"))(f"os.mkdir('{disk}/data')")
            cancelled.kill()
            assert replace(snapshot) == whole | {"log": b""}


@contextmanager
def mounted(folder):
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_large_cache_is_not_made_again(job):
    setup = """
        if result := not os.path.exists('cache.done'):
            os.mkdir('cache'); open('cache/rows', 'w').truncate(300 << 20); Path('cache.done').touch()
    """
    trained(job, setup)
    assert not job.start("live")(setup)


def test_restarted_ranks_can_signal_to_each_other_through_a_file(job):
    trained(job, "Path('ready').touch(); os.remove('ready')")
    job.start("warm")("Path('ready').touch()")
    assert job.start("warm", rank=1)("result = os.path.exists('ready')")


@pytest.mark.parametrize("origin", ["live", "warm"])
def test_what_the_job_has_deleted_does_not_come_back(job, origin):
    setup = "os.mkdir('step0'); Path('step0/weights').touch(); Path('first.pt').touch()"
    _, snapshot = trained(job, setup, "shutil.rmtree('step0'); os.remove('first.pt')")
    replacement = job.start(origin)
    replacement(setup)
    replacement.restore(snapshot)
    assert job.tree() == {}


@pytest.mark.parametrize("size", [10, 2 << 20])
def test_resume_code_meets_no_half_written_checkpoint(job, size):
    (job.folder / "last.pt").write_text("a" * size)
    original, _ = trained(job, "open('last.pt').read()")
    original("open('last.pt', 'w').write('torn'); open('next.pt', 'w').write('torn')")
    original.kill()
    assert job.start("live")("result = os.listdir(), open('last.pt').read()") == [["last.pt"], "a" * size]


@pytest.mark.parametrize(
    "opening",
    [
        "log = open('log', 'w')",
        "log = open('log', 'a')",
        "log = open(os.dup(os.open('log', os.O_WRONLY | os.O_CREAT | os.O_TRUNC)), 'w')",
    ],
)
def test_an_open_log_goes_on_where_the_job_has_got_to(job, opening):
    setup = f"{opening}; log.write('header\\n')"
    original, _ = trained(job, setup)
    replacement = job.start("live")
    replacement(setup)
    original("log.write('meanwhile\\n')")
    replacement.restore(original.snapshot(1))
    replacement("log.write('next\\n'); log.close()")
    assert job.tree() == {"log": b"header\nmeanwhile\nnext\n"}


def test_what_is_named_after_the_host_or_the_process_goes_on_but_a_shard_stays(job):
    setup = """
        import socket
        socket.gethostname = lambda: os.environ['HOST']
        os.mkdir(folder := f'run-{socket.gethostname()}')
        logs = [open(name, 'w', buffering=1) for name in (f'{folder}/log', f'log_{os.getpid()}')]
        Path('shard' + str(len(os.environ['HOST'])) * 4).write_text(os.environ['HOST'])
    """
    (original := job.start(HOST="n9"))(setup)
    snapshot = original.snapshot(0)
    (replacement := job.start("live", HOST="n10"))(setup)
    replacement.restore(snapshot)
    replacement("for log in logs: print('step', file=log)")
    leftovers.delete(job.setup)
    logs = dict.fromkeys(["run-n9/log", f"log_{original.process.pid}"], b"step\n")
    assert job.tree() == logs | {"run-n9": None, "shard2222": b"n9", "shard3333": b"n10"}


@pytest.mark.parametrize("inner", ["", "/rows"])
@pytest.mark.parametrize("sides", [("north", "south"), ("c0ffee12", "decade34")])
def test_other_content_under_a_similar_name_stays(job, inner, sides):
    setup = f"""
        (path := Path(os.environ['SIDE'] + '.bin{inner}')).parent.mkdir(exist_ok=True)
        path.write_text(os.environ['SIDE'])
    """
    (original := job.start(SIDE=sides[0]))(setup)
    snapshot = original.snapshot(0)
    (replacement := job.start("live", SIDE=sides[1]))(setup)
    replacement.restore(snapshot)
    assert tuple(job.tree()[f"{side}.bin{inner}"].decode() for side in sides) == sides


@pytest.mark.parametrize(
    ("name", "header"), [("secrets.token_urlsafe(9)", "os.getpid()"), ("os.urandom(12).hex()", "'same'")]
)
def test_a_folder_with_a_random_name_goes_on_if_it_is_known_to_be_a_repeat(job, name, header):
    setup = f"""
        import secrets
        os.mkdir(run := 'run-' + {name}); print({header}, file=(log := open(run + '/log', 'w', 1)))
    """
    original, snapshot = trained(job, setup)
    expected = job.tree()
    (replacement := job.start("live"))(setup)
    replacement.restore(snapshot)
    replacement("print('step', file=log)")
    leftovers.delete(job.setup)
    expected[original("result = run") + "/log"] += b"step\n"
    assert job.tree() == expected


@pytest.mark.parametrize("order", [1, -1])
def test_a_hosts_folder_goes_on_whichever_rank_makes_it_and_keeps_anothers_file(job, order):
    setup = """
        import socket
        socket.gethostname = lambda: os.environ['HOST']
        os.makedirs(folder := f'run-{socket.gethostname()}', exist_ok=True)
        print(os.getpid(), file=(log := open(f'{folder}/log' + os.environ['RANK'], 'w', 1)))
    """

    def start(origin, host, ranks):
        found = {n: job.start(origin, n, HOST=host, LOCAL_RANK=str(n), LOCAL_WORLD_SIZE="2") for n in ranks}
        for each in found.values():
            each(setup)
        return found

    snapshots = {rank: each.snapshot(0) for rank, each in start("fresh", "n9", (0, 1)).items()}
    expected = {name: text and text + b"step\n" for name, text in job.tree().items()}
    replacements = start("live", "n10", (1, 0))
    (job.folder / "run-n10/other").write_text("another job's")
    for rank in (0, 1)[::order]:
        replacements[rank].roll_back(snapshots[rank])
        replacements[rank]("guard.go_on({})")
    for each in replacements.values():
        each("guard.mark((0, 0)); print('step', file=log)")
    leftovers.delete(job.setup)
    assert job.tree() == expected | {"run-n9/other": b"another job's"}


def test_caches_with_random_names_and_a_temporary_folder_stay_each_processs_own(job):
    setup = """
        import secrets, tempfile
        names = [f'cache-{secrets.token_hex(8)}' for _ in range(2)] + [tempfile.mkdtemp(dir='.') + '/copy']
        for number, name in enumerate(names): Path(name).write_text(f'{number} {os.getpid()}')
    """
    (original := job.start())(setup)
    snapshot = original.snapshot(0)
    (replacement := job.start("live"))(setup)
    replacement.restore(snapshot)
    replacement("Path('read').write_text(str([Path(name).read_text() for name in names]))")
    assert job.tree()["read"].decode() == str([f"{number} {replacement.process.pid}" for number in range(3)])


def test_a_childs_log_goes_on_too(job):
    setup = """
        tee = subprocess.Popen(['tee', 'log'], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        def say(line):
            tee.stdin.write(line); tee.stdout.read(len(line))
            while not open(f'/proc/{tee.pid}/fd/3', 'rb').read().endswith(line): pass
        say(b'header\\n')
    """
    _, snapshot = trained(job, setup, "say(b'step 0\\n')")
    replacement = job.start("live")
    replacement(setup)
    replacement.restore(snapshot)
    replacement("say(b'step 1\\n')")
    assert job.tree() == {"log": b"header\nstep 0\nstep 1\n"}


@pytest.mark.parametrize(("mode", "size"), [("w+b", 4096), ("r+b", 4096), ("r+b", 100 << 20)])
def test_a_mapping_shows_the_jobs_file_after_the_takeover(job, mode, size):
    with open(job.folder / "scores", "wb") as file:
        file.truncate(size)
    setup = f"""
        import mmap
        with open('scores', '{mode}') as file:
            if 'w' in '{mode}': file.truncate({size})
            scores = mmap.mmap(file.fileno(), 0)
        scores[:3] = b'---'
    """
    _, snapshot = trained(job, setup, "scores[0:1] = b'a'")
    replacement = job.start("live")
    replacement(setup)
    replacement.restore(snapshot)
    replacement("scores[1:2] = b'b'")
    with open(job.folder / "scores", "rb") as file:
        assert file.read(3) == b"ab-"


@pytest.mark.parametrize("journal", ["delete", "wal"])
@pytest.mark.parametrize("is_new", [True, False])
def test_an_open_database_goes_on(job, journal, is_new):
    if not is_new:
        with closing(sqlite3.connect(job.folder / "db")) as database:
            database.execute("create table loss (old)")
    setup = f"""
        import sqlite3
        db = sqlite3.connect('db', isolation_level=None)
        db.execute('pragma journal_mode={journal}')
        {"" if is_new else "db.execute('drop table loss')"}
        db.execute('create table loss (step)')
    """
    original, snapshot = trained(job, setup, "db.execute('insert into loss values (0)')")
    original("db.execute('insert into loss values (1)')")
    original.kill()
    replacement = job.start("live")
    replacement(setup)
    replacement.restore(snapshot)
    replacement("db.execute('insert into loss values (1)'); db.close()")
    with closing(sqlite3.connect(job.folder / "db")) as database:
        assert database.execute("select * from loss").fetchall() == [(0,), (1,)]
        assert database.execute("pragma integrity_check").fetchall() == [("ok",)]


def test_a_trials_changes_reach_the_files_only_when_they_are_kept(job, calm):
    setup = """
        open('last.pt').read()
        log = open('log', 'a'); log.write('resumed\\n')
        os.rename('config', 'config.old'); Path('config').write_text('new')
        shutil.rmtree('samples')
    """
    for each in (job, calm):
        (each.folder / "samples").mkdir()
        for name in ("last.pt", "log", "config", "samples/one"):
            (each.folder / name).write_text(name)
    before = job.tree()
    trial, plain = job.start(TORCHPASS_TRIAL="1"), calm.start()
    trial(setup)
    assert job.tree() == before
    assert str(job.folder / "last.pt") in trial("result = guard.files_read()")
    trial("guard.keep_changes(); log.write('next'); log.close()")
    plain(setup)
    plain("log.write('next'); log.close()")
    assert job.tree() == calm.tree()


def test_a_failed_trial_leaves_nothing_of_its_own(job):
    (job.folder / "last.pt").write_text("weights")
    before, trial = job.tree(), job.start(TORCHPASS_TRIAL="1")
    trial("""
        os.makedirs('runs/2/samples'); Path('runs/2/samples/0').touch(); Path('log.2').touch()
        os.rename('last.pt', 'runs/2/old.pt'); os.mkdir('shared')
    """)
    (job.folder / "shared/other").write_text("another job's")
    trial("guard.drop_changes()")
    assert job.tree() == before | {"shared": None, "shared/other": b"another job's"}
    assert not list(job.temporary.iterdir())


def test_a_static_program_in_the_set_up_is_named(job, tmp_path):
    (tmp_path / "tool.c").write_text("int main(void) { return 0; }")
    subprocess.run(["cc", "-static", "-o", tmp_path / "tool", tmp_path / "tool.c"], check=True)
    for program, is_refused in (("/bin/true", False), (tmp_path / "tool", True)):
        original, _ = trained(job, f"os.system('{program}')")
        assert (str(program) in original("result = guard.obstacle_to_setup()")) == is_refused


def test_the_script_sees_none_of_the_guards_variables(job):
    assert not {"LD_PRELOAD", "TORCHPASS_GUARD"} & set(job.start()("result = list(os.environ)"))


@pytest.mark.parametrize(
    ("setup", "training", "named"),
    [
        ("import tempfile; os.makedirs('out'); tempfile.TemporaryFile(); open(os.devnull, 'w')", "", None),
        ("", "open('last.pt', 'w')", None),
        ("open('log', 'w')", "", "the set-up writes to"),
        ("os.system('true')", "", "the set-up runs"),
        ("import sqlite3; sqlite3.connect('db')", "", "the set-up writes to"),
        ("import multiprocessing as m; m.Pool(1).apply(os.system, ['true'])", "", "the set-up runs"),
        ("", "open('log', 'a')", "training writes to"),
        ("", "log = open('log', 'w')", "training keeps"),
        ("", "open('count', 'w'); open('count', 'r+')", "training writes to"),
        ("import torch", "torch.save(b'\\0', 'draft'); os.replace('draft', 'last.pt')", None),
        (
            "from concurrent.futures import ThreadPoolExecutor; run = ThreadPoolExecutor(1).submit",
            "file = run(open, 'draft', 'w').result(); guard.obstacle_to_steps()\n"
            "file.close(); os.replace('draft', 'last')",
            None,
        ),
        ("", "open('once', 'x')", "training writes to"),
        ("", "os.system('echo >>log')", "training runs"),
        ("", "open('draft', 'w'); os.replace('draft', 'last.pt'); import tempfile; tempfile.mkstemp()", None),
        ("", "open('log', 'w'); guard.obstacle_to_steps(); os.rename('log', 'log.1')", "training renames"),
    ],
)
def test_without_the_library_what_would_happen_twice_is_named(job, setup, training, named):
    original = job.start(LD_PRELOAD="")
    original(setup)
    original.snapshot(0)
    original(training)
    obstacle = original("result = guard.obstacle_to_setup() + guard.obstacle_to_steps()")
    assert obstacle.startswith(named) and "C compiler" in obstacle if named else not obstacle
