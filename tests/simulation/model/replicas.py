"""A node's small snapshots and donations. See agent/snapshots/small.py and donations.py."""

from collections import deque

from torchpass_hpc.wire import messages as m
from torchpass_launcher.agent.snapshots.cache import take_inventory
from torchpass_launcher.agent.snapshots.donations import share_out
from torchpass_launcher.coordinator import replica_votes
from torchpass_launcher.protocol import messages as p

_KEPT = 2
_COST = 0.25
"""Of the budget."""


class NodeReplicas:
    def __init__(self, world, supervisor):
        self._world, self._supervisor = world, supervisor
        self._generation = None
        self._small = {}
        self._order = None
        self._awaited, self._slices, self._fingerprints = set(), {}, []

    def begin(self, generation):
        self._generation, self._small = generation, {}

    def take(self, worker, key):
        world, supervisor = self._world, self._supervisor
        small = (worker.step, worker.origin, key, worker.weights.bits)
        self._keep(self._generation, worker.rank, small)
        if supervisor.backup_peer:
            peer = world.agents[supervisor.backup_peer[0].host]
            world.after(world.delay(), self._arrive, peer, self._generation, worker.rank, small)
        supervisor.report(m.SmallReport(_COST * world.settings.snapshots.overhead, 1.0))

    def enter(self):
        memory, held, self._small = self._supervisor.memory, self._small, {}
        for rank, each in held.items():
            for step, origin, key, bits in each:
                if not memory.has(p.BlobKey(rank, (0, step))):
                    memory.keep(rank, step, origin, (key, bits))

    def collect(self, order):
        memory, workers = self._supervisor.memory, self._supervisor.workers
        needs = {rank: [memory.needs[rank, order.boundary[1]][0]] for rank in order.donors}
        self._order, self._awaited, self._slices, self._fingerprints = order, set(needs), {}, []
        for rank, keys in share_out(needs, dict.fromkeys(needs, ())).items():
            self._world.after(self._world.delay(0.3), self._donate, order, workers[rank], keys)
        self._answer()

    def settle(self, order):
        memory = self._supervisor.memory
        if order.is_accepted and self._order and self._order.attempt == order.attempt:
            memory.slices |= {(self._order.boundary[1], key): bits for key, bits in self._slices.items()}
        self.drop()
        self._supervisor.report(p.SnapshotsListed(order.attempt, take_inventory(memory.holdings())))

    def drop(self):
        self._order = None

    def _donate(self, order, worker, keys):
        if self._order is not order or worker.status is not None:
            return
        if worker.dies_in == "donation":
            worker.die()
            return
        worker.rounds.make_room()
        self._awaited.remove(worker.rank)
        if not self._supervisor.takes_refusal():
            self._slices |= dict.fromkeys(keys, worker.weights.bits)
            self._fingerprints.append({str(worker.weights.shard): {str(worker.weights.bits): [worker.rank]}})
        self._answer()

    def _answer(self):
        if not self._awaited:
            self._supervisor.report(p.Donated(self._order.attempt, replica_votes.merge(self._fingerprints)))

    def _arrive(self, peer, generation, rank, small):
        if self._supervisor.reaches(peer):
            peer.supervisor.replicas._keep(generation, rank, small)

    def _keep(self, generation, rank, small):
        if generation == self._generation:
            self._small.setdefault(rank, deque(maxlen=_KEPT)).append(small)
