"""Takes a picture of a script's variables."""

import os
import re

from torchpass_hpc.state.reader import Reader
from torchpass_hpc.state.writer import Writer


def module_paths_in(stored):
    """Any of these would break the snapshot when its file moves. The public functions stay where they are."""
    return set(re.findall(rb"torchpass_hpc\.(?!stored|api)[\w.]+", stored))


def snapshot(program):
    """Through an archive, as in a move."""
    assert program.prepare(), program.obstacle
    writer = Writer()
    writer.add("tree", program.capture())
    writer.finish()
    program.release()
    assert not module_paths_in(os.pread(writer.head.descriptor, writer.head.size, 0))
    return lambda: Reader([writer.head.descriptor]).load("tree")
