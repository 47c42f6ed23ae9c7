"""A disk fills at any point while a snapshot is stored."""

import asyncio
import os

import pytest
from msgspec.structs import replace

from support.disks import Disk
from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire import shared_memory
from torchpass_launcher.agent.snapshots.disk import DiskSnapshots
from torchpass_launcher.config import command_line
from torchpass_launcher.network.transfer import SharedBuffer
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.statedir import stored_snapshot as stored
from torchpass_launcher.statedir.launch_dir import Identity
from unit.launcher.agent.leader.test_scheduler_link import ASSIGNMENT

PAGE = os.sysconf("SC_PAGESIZE")
SIZE = 2 * PAGE
RANKS = (0, 1, 2)


class Node:
    """Holds a snapshot in which every byte is the number of the step."""

    def __init__(self, state_dir, mocker):
        self._block = shared_memory.create()
        memory = mocker.Mock(find=lambda _: SharedBuffer(os.dup(self._block), SIZE), warm_ups={})
        assignment = replace(ASSIGNMENT, state_dir=str(state_dir), launch="abc")
        self._storage = DiskSnapshots(assignment, command_line.parse(["train.py"], {}), memory, print)
        self._storage._launch = mocker.Mock(identity=Identity("train.py", "abc"), supersedes=())

    def obey(self, order):
        return asyncio.run(self._storage.obey(order))

    def open_folder(self, step):
        os.pwrite(self._block, bytes([step]) * SIZE, 0)
        return self.obey(p.OpenFolder(1, SIZE * len(RANKS)))

    def store(self, step, meanwhile=lambda: None):
        """The last reply."""
        folder, mark = self.open_folder(step).path, m.SnapshotId((0, step), step, 0)
        meanwhile()
        written = self.obey(p.Write(1, folder, mark.boundary, RANKS, ()))
        return (
            written
            if isinstance(written, m.Refused)
            else self.obey(p.Publish(1, folder, mark, written.parts))
        )


@pytest.fixture
def disk(tmp_path):
    with Disk(tmp_path / "disk", size=64 * PAGE) as mounted:
        yield mounted


def stored_step(state_dir):
    manifest = stored.read_manifest(state_dir, "abc")
    for rank in RANKS:
        with open(stored.read_part(state_dir, manifest, rank)[0], "rb") as memory:
            assert memory.read() == bytes([manifest.step]) * SIZE
    return manifest.step


@pytest.mark.parametrize("free_pages", range(7), ids=lambda pages: f"{pages} of 7 pages")
def test_the_earlier_snapshot_stays_whole_and_nothing_else_is_left(disk, mocker, free_pages):
    node = Node(disk.path, mocker)
    node.store(4)
    before = set(disk.path.rglob("*"))

    refused = node.store(8, lambda: disk.fill(leave=free_pages * PAGE))

    assert "No space left on device" in refused.reason and "snapshot of step 4 is still in" in refused.reason
    assert stored_step(disk.path) == 4
    disk.make_room()
    assert set(disk.path.rglob("*")) == before
    assert node.store(12) == p.Published(1) and stored_step(disk.path) == 12


def test_the_parts_of_a_killed_attempt_make_room_for_the_next_and_the_snapshot_does_not(disk, mocker):
    node = Node(disk.path, mocker)
    node.store(4)
    disk.fill()
    assert "are free" in node.open_folder(6).reason and stored_step(disk.path) == 4
    disk.make_room()
    node.obey(p.Write(1, node.open_folder(8).path, (0, 8), RANKS, ()))
    disk.fill(leave=PAGE)

    assert node.store(12) == p.Published(1) and stored_step(disk.path) == 12
