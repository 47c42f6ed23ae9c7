"""Takes a picture of a script's variables."""

from torchpass_hpc.state.reader import Reader
from torchpass_hpc.state.writer import Writer


def snapshot(program):
    """Through an archive, as in a move."""
    assert program.prepare(), program.obstacle
    writer = Writer()
    writer.add("tree", program.capture())
    writer.finish()
    program.release()
    return lambda: Reader([writer.head.descriptor]).load("tree")
