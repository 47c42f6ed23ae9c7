"""Chooses the node to which each training node sends copies of its snapshots.

A backup peer with the same replicated state need not be sent that. So the nodes of a replica group back each
other up, unless they are all under one switch of several. Where the nodes can be paired so, a backup peer is
under another switch. No node backs up two others, unless one of them is alone in its replica group.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from torchpass_launcher.coordinator.job import Job
from torchpass_launcher.coordinator.node import Node
from torchpass_launcher.protocol import messages as p


def assign(job: Job) -> None:
    job.snapshots.have_groups_changed = False
    # A lone node is better guarded by a spare that may not train than by none.
    unfit = [node for node in job.present() if not (node.slot or node.is_being_released)]
    spares = job.spares() or (unfit if len(job.slots) == 1 else [])
    # Nodes that have only spoken first would pair off, and send their whole state elsewhere a moment later.
    known = (
        job.snapshots.replica_signatures if len(job.snapshots.replica_signatures) == len(job.slots) else {}
    )
    training = {node: known.get(node.slot.index, "") for node in job.training() if node.slot}
    # This runs at every tick, and the choice is dear.
    full = [node for node in training if not node.agent_status.holds_copies]
    basis = (list(training.items()), spares, job.host_address, full)
    if basis == job.snapshots.backup_basis:
        return
    job.snapshots.backup_basis = basis
    for node, backup_peer in choose(training, spares).items():
        addresses = backup_peer.addresses if backup_peer and backup_peer not in full else ()
        if addresses != node.backup_peer:
            node.backup_peer = addresses
            job.send([node], p.SetBackupPeer(addresses))


def choose(training: Mapping[Node, str], spares: list[Node]) -> dict[Node, Node | None]:
    """`training` gives each node's replica signature."""
    replica_groups: dict[str, list[Node]] = {}
    for node, replica_signature in training.items():
        replica_groups.setdefault(replica_signature, []).append(node)
    rings: dict[str, list[Node]] = {}
    least_switches = min(2, _count_switches(training))
    for replica_signature, nodes in replica_groups.items():
        is_ring = len(nodes) > 1 and _count_switches(nodes) >= least_switches
        rings.setdefault(replica_signature if is_ring else "", []).extend(nodes)
    chosen: dict[Node, Node | None] = {}
    for ring in rings.values():
        chosen |= _across_switches(ring)
    unused = list(spares)
    for node in rings.get("", ()):
        backup_peer = chosen[node]
        if backup_peer is node:
            others = [other for other in (*training, *unused) if other is not node]
            chosen[node] = min(others, key=lambda other: _share_switch(node, other), default=None)
        elif backup_peer and _share_switch(node, backup_peer):
            chosen[node] = next((spare for spare in unused if not _share_switch(node, spare)), backup_peer)
            unused = [spare for spare in unused if spare is not chosen[node]]
    return chosen


def _across_switches(ring: list[Node]) -> dict[Node, Node]:
    """With each switch's nodes side by side, skipping as many as the largest has leads to another."""
    sizes = Counter(node.hello.switches for node in ring)
    ordered = sorted(ring, key=lambda node: (-sizes[node.hello.switches], node.hello.switches))
    skip = max(sizes.values()) % len(ring) or 1
    return {node: ordered[(number + skip) % len(ring)] for number, node in enumerate(ordered)}


def _count_switches(nodes: Iterable[Node]) -> int:
    return len({node.hello.switches for node in nodes})


def _share_switch(node: Node, other: Node) -> bool:
    return node.hello.switches == other.hello.switches
