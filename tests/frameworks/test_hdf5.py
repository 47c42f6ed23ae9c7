"""The write guard covers HDF5, which writes from C and changes its files in place."""

from contextlib import closing

import h5py

from support.guarded import Job

SET_UP = """
import h5py
with h5py.File('log.h5', 'w') as file:
    file.create_dataset('steps', (0,), int, maxshape=(None,))
def log(step):
    with h5py.File('log.h5', 'a') as file:
        file['steps'].resize(len(file['steps']) + 1, 0)
        file['steps'][-1] = step
"""


def test_a_replacement_neither_empties_the_file_nor_adds_a_row_twice(tmp_path):
    with closing(Job(tmp_path)) as job:
        (original := job.start())(SET_UP)
        original.snapshot(0)
        original("log(0)")
        snapshot = original.snapshot(1)
        original("log(1); log(2)")
        original.kill()
        before = job.tree()

        (replacement := job.start("live"))(SET_UP)
        assert job.tree() == before
        replacement.restore(snapshot)
        replacement("log(1); log(2); log(3)")
    with h5py.File(job.folder / "log.h5") as file:
        assert list(file["steps"]) == [0, 1, 2, 3]
