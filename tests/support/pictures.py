"""Takes a picture of a script's variables."""

import os
import re

from torchpass_hpc.search.graph import comparison, naming, packing
from torchpass_hpc.search.graph.encoder import Purpose
from torchpass_hpc.search.incremental import IncrementalWalks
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


def bytes_of_nodes(tree):
    chunks = (chunk for both in tree["chunks"].values() for each in both for chunk in each)
    return sum(memoryview(each).nbytes for each in (tree["nodes"], *tree["earlier"], *chunks))


def settle(program):
    """As after a long time in which nothing has changed: the next walk takes over all that any could.

    Returns whether the last one took over anything.
    """
    program._walks = IncrementalWalks(program._setup)
    for _ in range(3):
        assert program.prepare(), program.obstacle
        has_taken_over = program.unchanged() is not None
        program.release()
    return has_taken_over


def assert_is_as_a_whole_walk(program, tree, context=""):
    saved, whole = packing.unpack(tree), program._look(Purpose.SNAPSHOT).graph
    for one, other in ((saved, whole), (whole, saved)):
        found = comparison.first_difference(one, comparison.checksums(one), other, ())
        differs = naming.Unserializable(f"differs {context}")
        assert not found, naming.explain(one.nodes, found[0], differs, found[1])
    assert set(saved.from_setup.values()) == set(whole.from_setup.values()), context
