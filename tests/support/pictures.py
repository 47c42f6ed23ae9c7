"""Takes a picture of a script's variables."""

import os
import re

from torchpass_hpc.snapshot.reader import SnapshotReader
from torchpass_hpc.snapshot.writer import SnapshotWriter


def module_paths_in(stored):
    """Any of these would break the snapshot when its file moves. The public functions stay where they are."""
    return set(re.findall(rb"torchpass_hpc\.(?!stored|api)[\w.]+", stored))


def snapshot(program):
    """Through an archive, as in a move."""
    assert program.prepare(), program.obstacle
    writer = SnapshotWriter()
    writer.add("tree", program.capture())
    writer.finish()
    program.release()
    assert not module_paths_in(os.pread(writer.local.descriptor, writer.local.size, 0))
    return lambda: SnapshotReader([writer.local.descriptor]).load("tree")
