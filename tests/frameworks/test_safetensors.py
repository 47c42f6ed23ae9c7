"""The write guard sees the files that safetensors saves, though it renames them without the C library."""

from contextlib import closing

import pytest

from support.guarded import Job
from torchpass_hpc.wire.rehearsal import VARIABLE, Folder, Plan
from torchpass_launcher.verify import originals

IMPORTS = """
import numpy
from safetensors.numpy import load_file, save_file
def save(number, name): save_file({"a": numpy.array([number])}, name, metadata={"format": "np"})
"""


IN_A_PROGRAM = f"""
import subprocess, sys
from safetensors.numpy import load_file
def save(*given): subprocess.run([sys.executable, "-IXdev", "-c", {IMPORTS!r} + f"save{{given}}"], check=True)
"""
everywhere = pytest.mark.parametrize("imports", [IMPORTS, IN_A_PROGRAM], ids=["worker", "program"])


@pytest.fixture
def job(tmp_path):
    with closing(Job(tmp_path)) as made:
        yield made


def test_verify_puts_back_the_weights_that_a_run_has_overwritten(tmp_path):
    (folder := Folder(tmp_path / "rehearsal")).create(Plan(1))
    with closing(Job(tmp_path, folder.path)) as job:
        (job.folder / "model").write_text("mine")
        process = job.start(**{VARIABLE: str(folder.path)})
        process(f"{IMPORTS}save(1, 'model'); os.mkdir('new'); save(2, Path('new/model'))")
        assert job.tree().keys() == {"model", "new", "new/model"} and job.tree()["model"] != b"mine"
    assert originals.restore(originals.read(folder.originals)) == []
    assert job.tree() == {"model": b"mine"}


@everywhere
def test_a_rollback_takes_a_save_back(job, imports):
    (process := job.start())(f"{imports}save(1, 'model')")
    before, snapshot = job.tree(), process.snapshot(1)
    process("save(2, 'model'); save(3, 'best')")
    process.park()
    process.restore(snapshot)
    assert {name: each for name, each in job.tree().items() if name[0] != "."} == before


@everywhere
def test_a_replacements_set_up_sees_its_own_save_and_leaves_the_jobs_file(job, imports):
    set_up = f"{imports}save(1, 'model'); result = int(load_file('model')['a'][0])"
    (process := job.start())(set_up)
    process.snapshot(1)
    process("save(2, 'model')")
    before = job.tree()
    assert job.start("live")(set_up) == 1
    assert job.tree() == before
