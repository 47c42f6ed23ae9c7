"""What a guarded process does to files under `torchpass verify` is taken back."""

import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from support.guarded import Job, Process, tree
from torchpass_hpc.wire.rehearsal import VARIABLE, Folder, Plan
from torchpass_launcher.errors import UsageError
from torchpass_launcher.verify import claims, originals, other_versions

LARGE = 17 << 20
CHANGES = [
    "open('a', 'w').write('new'); open('log', 'a').write('more'); open('twin', 'r+').write('x')",
    "shutil.rmtree('ckpt'); os.makedirs('ckpt/deep/er'); open('ckpt/weights', 'w').write('new')",
    "os.rename('ckpt', 'old'); open('old/weights', 'w').write('new'); os.rename('a', 'ckpt')",
    "os.link('a', 'b'); open('b', 'w').write('new'); os.unlink('a'); os.replace('log', 'twin')",
    "open('latest/weights', 'w').write('new'); os.unlink('latest'); os.symlink('a', 'latest')",
    "os.mkdir('d'); open('d/weights', 'w'); shutil.rmtree('d'); os.symlink('ckpt', 'd')",
    "os.chmod('a', 0o400); os.utime('log', (1, 1)); os.truncate('twin', 1); os.chmod('ckpt', 0o500)",
    "subprocess.run('echo x >> log; mv ckpt/weights w; mktemp -p .; sed -i s/a/b/ a', shell=True, env={})",
    "import sqlite3; db = sqlite3.connect('db'); db.execute('create table t (x)'); db.commit()",
    "shutil.copy2('a', 'log'); os.system('cp a b; echo x >> a; seq 9999 > c')",
]


def facts(folder):
    times = {
        each: (each.lstat().st_mode, each.is_file() and each.stat().st_mtime_ns) for each in folder.rglob("*")
    }
    return tree(folder), times


def start_afresh(folder):
    """As each run does."""
    shutil.rmtree(folder.originals)
    folder.originals.mkdir()


@pytest.fixture
def folder(tmp_path):
    (made := Folder(tmp_path / "rehearsal")).create(Plan(1))
    return made


@pytest.fixture
def process(tmp_path, folder):
    started = Process(job := Job(tmp_path, folder.path), 0, "fresh", {VARIABLE: str(folder.path)})
    yield started
    started.kill()
    job.close()


@pytest.mark.parametrize("disk", [None, "/dev/shm"], ids=["the same disk", "another"])
def test_every_kind_of_change_is_taken_back(process, folder, tmp_path, disk):
    with tempfile.TemporaryDirectory(dir=disk or tmp_path) as name:
        for number, code in enumerate(CHANGES):
            (place := Path(name, str(number))).mkdir()
            start_afresh(folder)
            (place / "ckpt").mkdir()
            for each in ("a", "log", "ckpt/weights"):
                (place / each).write_text(f"the user's {each}")
            (place / "latest").symlink_to("ckpt")
            os.link(place / "log", place / "twin")
            before = facts(place)
            process(f"os.chdir({str(place)!r}); {code}")
            assert facts(place) != before
            assert originals.restore(originals.read(folder.originals)) == []
            assert facts(place) == before, code
            assert other_versions.entries(folder.originals) == [], code


def test_a_data_set_that_is_opened_for_writing_is_copied_only_once_it_is_written_to(process, folder):
    (data := process.job.folder / "data").write_bytes(bytes(LARGE))
    process("import mmap; file = open('data', 'r+b', 0); mapped = mmap.mmap(file.fileno(), 0); mapped[5] = 1")
    assert list(folder.originals.glob("*.copy")) == []
    process("file.write(b'new')")
    assert data.read_bytes()[:6] == b"new\0\0\0"
    assert originals.restore(originals.read(folder.originals)) == []
    assert data.read_bytes() == bytes(LARGE)


def test_a_change_is_refused_if_its_original_cannot_be_kept(process, folder):
    (file := process.job.folder / "a").write_text("mine")
    folder.originals.rmdir()
    for change in ("open('a', 'w')", "os.unlink('a')", "os.rename('a', 'b')"):
        assert process(f"try: {change}\nexcept OSError: result = 'refused'") == "refused"
    assert file.read_text() == "mine"


def test_the_outputs_are_what_the_run_has_left(process, folder):
    (process.job.folder / "gone").touch()
    process("open('log', 'w').write('a\\nb\\n'); open('t', 'w'); os.unlink('t'); os.unlink('gone')")
    found = {
        Path(path).name: each for path, each in originals.outputs(originals.read(folder.originals)).items()
    }
    assert found.keys() == {"log", "gone"}
    assert (found["log"].lines, found["log"].text, found["gone"].checksum) == (2, "a\nb\n", "deleted")


def test_anothers_file_in_a_new_folder_stays(process, folder):
    process("os.mkdir('new'); open('new/own', 'w')")
    (process.job.folder / "new" / "theirs").touch()
    assert originals.restore(originals.read(folder.originals)) == []
    assert tree(process.job.folder) == {"new": None, "new/theirs": b""}


def test_a_cache_stays_filled_but_not_a_scratch_space_that_is_used_as_one(tmp_path, folder):
    for name in ("scratch", "triton-cache"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a").write_text("old")
    caches = {"HF_DATASETS_CACHE": f"{tmp_path}/scratch", "TRITON_CACHE_DIR": f"{tmp_path}/triton-cache"}
    with closing(Job(tmp_path, folder.path)) as job:
        process = job.start(**caches, **{VARIABLE: str(folder.path)})
        process("Path('../scratch/a').write_text('new'); Path('../triton-cache/a').write_text('new')")
    assert originals.restore(originals.read(folder.originals)) == []
    assert [(tmp_path / name / "a").read_text() for name in ("scratch", "triton-cache")] == ["old", "new"]


def append(path):
    with open(path, "a") as file:
        file.write("theirs")


def replace(path):
    path.with_name("draft").write_text("theirs")
    path.with_name("draft").replace(path)


def kept(folder, target):
    other_versions.move_out(folder.originals, target)
    lines = (target / other_versions.INDEX_NAME).read_text().splitlines()
    return [(Path(path), (target / name).read_text()) for name, path in (each.split("\t") for each in lines)]


@pytest.mark.parametrize("disk", [None, "/dev/shm"], ids=["the same disk", "another"])
def test_what_another_process_writes_meanwhile_is_kept(process, folder, tmp_path, disk):
    afterwards = ["pass", "file.write(b'more')", "open('a', 'w').write('anew')", "os.unlink('a')"]
    befores = ["pass", "open('a', 'w').write('mine')", "open('a', 'w').write('mine'); os.link('a', 'twin')"]
    with tempfile.TemporaryDirectory(dir=disk or tmp_path) as name:
        for number, case in enumerate(itertools.product(befores, (append, replace), afterwards)):
            (place := Path(name, str(number))).mkdir()
            start_afresh(folder)
            subprocess.run([sys.executable, "-ISc", f"import os; {case[0]}"], cwd=place, check=True)
            before = facts(place)
            process(f"os.chdir({str(place)!r}); file = open('a', 'ab', 0); file.write(b'run')")
            case[1](place / "a")
            process(case[2])
            assert originals.restore(originals.read(folder.originals)) == []
            assert facts(place) == before, case
            assert not (place / "twin").exists() or (place / "twin").samefile(place / "a")
            found = kept(folder, tmp_path / f"kept{number}")
            assert any(path.parent == place and "theirs" in text for path, text in found), case
            assert not any(each.exists() for each in folder.originals.glob("*.link") if each.is_symlink())


def test_a_writer_that_keeps_the_file_open_loses_nothing_after_the_restore(process, folder, tmp_path):
    (log := process.job.folder / "log").write_text("mine ")
    with open(log, "ab", 0) as theirs:
        process("open('log', 'a').write('run ')")
        theirs.write(b"during ")
        assert originals.restore(originals.read(folder.originals)) == []
        theirs.write(b"after")
    assert log.read_text() == "mine "
    assert kept(folder, tmp_path / "kept") == [(log, "mine run during after")]


def test_anothers_file_that_the_run_overwrites_in_its_new_folder_is_kept(process, folder, tmp_path):
    process("os.mkdir('new')")
    (file := process.job.folder / "new" / "a").write_text("theirs")
    process("open('new/a', 'w').write('run')")
    assert originals.restore(originals.read(folder.originals)) == []
    assert kept(folder, tmp_path / "kept") == [(file, "theirs")]


def test_two_verifies_share_a_folder_but_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    (out := tmp_path / "out").mkdir()
    runs, processes = [], []
    with ExitStack() as stack:
        for workspace in (tmp_path / "one", tmp_path / "two"):
            workspace.mkdir()
            runs.append(run := Folder(workspace / "run"))
            run.create(Plan(1))
            claims.begin(workspace)
            claims.offer(workspace, run)
            job = stack.enter_context(closing(Job(workspace, run.path)))
            processes.append(process := job.start(**{VARIABLE: str(run.path)}))
            process(f"os.chdir({str(out)!r}); os.chmod('.', 0o700); open({workspace.name!r}, 'w')")
            claims.check(run)
        attempt = "try: result = open('one', 'w').write('x')\nexcept OSError: result = 'refused'"
        assert processes[1](attempt) == "refused"
        with pytest.raises(UsageError, match=f"in {tmp_path / 'one'}, also changes {out / 'one'}"):
            claims.check(runs[1])
        shutil.rmtree(tmp_path / "one")
        assert processes[1](attempt) == 1
    claims.end(tmp_path / "two")
    assert list((tmp_path / "home/torchpass/verify-claims").iterdir()) == []
