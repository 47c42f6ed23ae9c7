"""Replicated state: how ranks share its copying, which copies a backup peer takes, and who guards whom."""

import asyncio
import os
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from support.loopback import server
from torchpass_hpc.snapshot.layout import LiveTensors, SlicePlan
from torchpass_hpc.snapshot.reader import SnapshotReader
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.values import fingerprints
from torchpass_hpc.values.replicas import replicas
from torchpass_hpc.wire import messages as m
from torchpass_launcher.agent.snapshots.cache import BlobInfo, SnapshotCache, take_inventory
from torchpass_launcher.agent.snapshots.replica_checker import ReplicaChecker
from torchpass_launcher.coordinator import backup_peers, membership
from torchpass_launcher.coordinator.concerns import Snapshots
from torchpass_launcher.coordinator.inventory import Inventory
from torchpass_launcher.coordinator.job import Job, JobSpec
from torchpass_launcher.coordinator.node import Node
from torchpass_launcher.network import transfer
from torchpass_launcher.network.transfer import SharedBuffer
from torchpass_launcher.protocol import messages as p


def model(seed=0):
    torch.manual_seed(seed)
    net = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(5)))
    net[4].weight = net[0].weight
    return net


def live_tensors(net, world=4):
    parameters = dict(net.named_parameters())
    return LiveTensors(
        parameters, {}, {id(each): replicas(tuple(range(world))) for each in parameters.values()}
    )


def keep(memory, rank, net, turn=0, is_copy=False, vetoed=()):
    """Two ranks a node. Returns what is held, with the shares that a copy would be offered."""
    first = rank - rank % 2
    with closing(SnapshotWriter(SlicePlan(rank, range(first, first + 2), set(vetoed)))) as writer:
        writer.live_tensors = live_tensors(net)
        writer.add("model", net.state_dict())
        replica_slices = {
            key: SharedBuffer(os.dup(buffer.descriptor), buffer.size)
            for key, buffer in writer.finish().items()
        }
        local = SharedBuffer(os.dup(writer.local.descriptor), writer.local.size)
    held = memory.keep(rank, m.SnapshotId((0, turn), turn, turn), local, is_copy)
    held.slices.update({} if is_copy else replica_slices)
    return held, replica_slices


def load(memory, rank, into=None):
    with closing(SnapshotReader([*map(os.dup, memory.descriptors(p.BlobKey(rank, (0, 0))))])) as reader:
        return reader.load("model", into)


def test_two_ranks_copy_half_each_and_either_is_restored_in_place_with_its_ties():
    memory, net = SnapshotCache(b""), model()
    sizes = [piece.size for rank in (0, 1) for piece in keep(memory, rank, net)[1].values()]
    assert sizes == [2 * 64 * 64 * 4] * 2
    other = model(1)
    state = load(memory, 1, live_tensors(other))
    torch.testing.assert_close(other.state_dict(), net.state_dict(), rtol=0, atol=0)
    assert (
        state["4.weight"] is state["0.weight"] and state["0.weight"].data_ptr() == other[0].weight.data_ptr()
    )


def test_a_neighbours_slice_that_differs_is_never_used_and_vetoes_the_sharing():
    memory, nets = SnapshotCache(b""), [model(), model()]
    nets[1][1].weight.data[5, 5] += 1e-6
    replica_checker = ReplicaChecker(memory)
    replica_checker.ranks = [0, 1]
    for rank, net in enumerate(nets):
        keep(memory, rank, net)
        vetoed = replica_checker.take_own(rank, "", (0, 0))
    with pytest.raises(OSError, match="rank 0 is not all on its node"):
        load(memory, 0)
    keep(memory, 0, nets[0], vetoed=vetoed)
    torch.testing.assert_close(load(memory, 0), nets[0].state_dict(), rtol=0, atol=0)


def test_a_backup_peer_takes_a_share_only_once_its_own_has_differed():
    memory = SnapshotCache(b"")
    replica_checker = ReplicaChecker(memory)
    replica_checker.ranks = [0, 1]
    taken = []
    for turn, seed in enumerate((0, 1, 1)):
        copy, offered = keep(memory, 2, model(seed), turn, is_copy=True)
        if turn == 0:
            keep(memory, 0, model()), keep(memory, 1, model())
        taken.append(len(replica_checker.choose(2, copy, list(offered))))
        keep(memory, 0, model(), turn), keep(memory, 1, model(), turn)
    assert taken == [0, 0, 1]


@pytest.mark.parametrize("offset", range(4))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.bool])
@pytest.mark.parametrize("sample", [fingerprints.sample, fingerprints.weighted_sums])
def test_a_fingerprint_sees_any_one_value_and_a_change_of_places(sample, dtype, offset):
    values = (torch.arange(5003) % 2).to(dtype)[offset:]
    before = sample([values]).clone()
    for place in (0, 2500, -1):
        original = values[place].clone()
        values[place] = not original
        assert not torch.equal(sample([values]), before)
        values[place] = original
    values[[0, 801]] = values[[801, 0]]
    assert not torch.equal(sample([values]), before)


@pytest.mark.parametrize("sample", [fingerprints.sample, fingerprints.weighted_sums])
@pytest.mark.parametrize("columns", [127, 254, 4096])
def test_a_fingerprint_sees_rows_change_places_and_changes_that_cancel(sample, columns):
    values = torch.arange(1.0, 100 * columns + 1).view(100, columns)
    moved, negated = values.clone(), values.clone()
    moved[0, 0] += 1
    moved[1, 0] -= 1
    negated[:2, 1] *= -1
    others = [values, values.flip(0), moved, negated]
    assert len({tuple(sample([each]).tolist()) for each in others}) == len(others)


def inventory(**holdings):
    nodes = {name: SimpleNamespace(name=name, is_gone=False) for name in holdings}
    job = SimpleNamespace(
        nodes=nodes, slots=[p.Slot(0, 0, 1, 3, 3)], snapshots=Snapshots(), doubt=lambda _: ""
    )
    job.protection = lambda: m.ProtectionReport("live")
    return Inventory(job, {name: take_inventory(held) for name, held in holdings.items()})


def test_a_snapshot_is_whole_with_any_replica_and_the_log_names_what_is_lost():
    mark, key = m.SnapshotId((0, 4), 4, 4), "moments-cpu-0-1:0of1#ab"
    heads = [BlobInfo(rank, mark, 10, (key,) if rank < 2 else ()) for rank in range(3)]
    assert inventory(n3=heads).latest() is None
    assert inventory(n3=heads).why_none() == "the moments of rank 0, 1 are lost together with their replicas"
    whole = inventory(n3=heads, n1=[BlobInfo(0, mark, 10, (key,), {key: 500})])
    assert whole.latest() == mark
    assert whole.holder(p.BlobKey(1, (0, 4), key)).name == "n1"
    assert whole.size(whole.pieces(p.BlobKey(rank, (0, 4)) for rank in range(3))) == 530


def test_a_snapshot_is_whole_though_one_nodes_ranks_number_their_steps_differently():
    heads = [BlobInfo(rank, m.SnapshotId((0, 4), 12 + rank, 4), 10, ()) for rank in range(3)]
    assert inventory(n1=heads).lacking((0, 4)) == []


@pytest.mark.parametrize(
    ("switches", "replica_signatures", "spares", "expected"),
    [
        ("aaaa", "    ", "a", [1, 2, 3, 0]),
        ("aabb", "    ", "", [2, 3, 0, 1]),
        ("abcaab", "      ", "", [1, 0, 4, 5, 2, 3]),
        ("aaab", "    ", "ab", [3, 5, 1, 2]),
        ("aabb", "xyxy", "", [2, 3, 0, 1]),
        ("aaaa", "xyxz", "", [2, 3, 0, 1]),
        ("aabb", "xxyy", "", [2, 3, 0, 1]),
        ("aaa", "xxy", "", [1, 0, 0]),
        ("a", "x", "ab", [2]),
        ("a", "x", "", [None]),
    ],
)
def test_backup_peers_are_kin_or_under_another_switch(switches, replica_signatures, spares, expected):
    nodes = [
        Node("", p.Hello("", p.Contact("", 0, ""), switches=(switch,)), "", p.AgentStatus(), 0)
        for switch in switches + spares
    ]
    training = dict(zip(nodes[: len(switches)], map(str.strip, replica_signatures), strict=True))
    chosen = backup_peers.choose(training, nodes[len(switches) :])
    assert [chosen[node] and nodes.index(chosen[node]) for node in nodes[: len(switches)]] == expected


def test_backup_peers_change_only_once_all_replica_signatures_are_known_and_a_replacement_has_its_slots():
    job = Job(JobSpec("1", 4, None), p.Claim(0, "n0", ()), 0.0)
    job.slots = [p.Slot(index, index, 1, 4, 4) for index in range(4)]

    def slot(name, index):
        hello = p.Hello(name, p.Contact(name, 1, name))
        job.nodes[name] = Node(name, hello, name, p.AgentStatus(), 0, slot=job.slots[index])

    def backup_peers_after(**replica_signatures):
        for name, replica_signature in replica_signatures.items():
            node = job.nodes[name]
            membership.take_agent_status(
                job, node, p.AgentStatus(slot=node.slot, replica_signature=replica_signature)
            )
        backup_peers.assign(job)
        return [node.backup_peer[0].host for node in job.training()]

    for index in range(4):
        slot(f"n{index}", index)
    assert backup_peers_after() == backup_peers_after(n0="x", n2="x") == ["n1", "n2", "n3", "n0"]
    assert backup_peers_after(n1="y", n3="y") == ["n2", "n3", "n0", "n1"]
    del job.nodes["n2"]
    slot("spare", 2)
    assert backup_peers_after(spare=None) == ["spare", "n3", "n0", "n1"]


def test_a_spare_has_touched_the_memory_that_the_state_then_arrives_in():
    leaver, spare, net = SnapshotCache(b"k"), SnapshotCache(b"k"), model()
    for rank in (0, 1):
        keep(leaver, rank, net)
        leaver.keep_record(rank, leaver.find(p.BlobKey(rank, (0, 0))))

    async def answer(connection):
        await transfer.send(connection, leaver.find(await connection.receive(p.BlobKey)))

    async def fetch(mark, is_move=True):
        async with server(answer, b"k") as address:
            ways = (address,)
            sources = [p.Source(p.BlobKey(rank, mark and mark.boundary), mark, ways) for rank in (0, 1)]
            assert isinstance(await spare.fetch(p.Fetch(1, tuple(sources), is_move)), p.Fetched)

    asyncio.run(fetch(None, is_move=False))
    assert not spare._reserve  # After a failure the set-up would wait for this.
    asyncio.run(fetch(None))
    reserved = list(spare._reserve.values())
    assert all(512 * os.fstat(piece.descriptor).st_blocks >= piece.size for piece in reserved)
    asyncio.run(fetch(m.SnapshotId((0, 0), 0, 0)))
    used = {descriptor for rank in (0, 1) for descriptor in spare.descriptors(p.BlobKey(rank, (0, 0)))}
    assert used == {piece.descriptor for piece in reserved}
    torch.testing.assert_close(load(spare, 1), net.state_dict(), rtol=0, atol=0)
