"""What a guarded process does to files under `torchpass verify` is taken back."""

import os
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from support.guarded import Job, Process, tree
from torchpass_hpc.wire.rehearsal import VARIABLE, Folder, Plan
from torchpass_launcher.verify import originals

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
]


def facts(folder):
    times = {
        each: (each.lstat().st_mode, each.is_file() and each.stat().st_mtime_ns) for each in folder.rglob("*")
    }
    return tree(folder), times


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
