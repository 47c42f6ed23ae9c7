"""A node's part in `--snapshot-every auto`. The workers' part and the coordinator's are the real ones."""

from simulation.model.worker import Phase
from torchpass_hpc.wire import messages as m
from torchpass_launcher.agent.snapshots.rounds import RoundReplies

_RETRY = 0.5
_COPY_PATIENCE = 40.0


class NodeRounds:
    def __init__(self, world, supervisor):
        self._world, self._supervisor = world, supervisor
        self._cpu_time = 0.0
        self._replies = RoundReplies(1, lambda: self._cpu_time)

    def obey(self, order):
        if isinstance(order, m.PlanSnapshot) and order.keep:
            self._supervisor.memory.complete = order.keep[1]
            self._world.invariants.on_complete(order.keep[1])
        self._replies.begin(order)
        for worker in self._supervisor.running():
            worker.post(order)

    def hear(self, worker, message):
        if isinstance(message, m.SnapshotEvicted):
            self._supervisor.memory.forget(worker.rank, message.boundary[1])
        elif whole := self._replies.add(worker.rank, message, worker.start.slot.nproc):
            self._supervisor.report(whole)

    def take(self, worker):
        world, memory = self._world, self._supervisor.memory
        memory.keep(worker.rank, worker.step, worker.origin)
        world.invariants.on_snapshot(worker, memory)
        self._cpu_time += (world.shape.budget - 0.5) * world.settings.snapshots.overhead / world.shape.nproc
        self.send_copy(worker, worker.step)

    def send_copy(self, worker, step):
        if worker.rounds:
            since, generation = self._world.now, worker.group
            self._world.after(self._world.delay(), self._begin_copy, worker, step, generation, since)

    def _begin_copy(self, worker, step, generation, since):
        """The peer makes room first, and has the copy only once all of it has come."""
        if peer := self._peer(generation):
            peer.memory.drop_unneeded(worker.rank, self._supervisor.memory) if self._has(
                worker, step
            ) else None
        crossing = self._world.delay(self._world.shape.crossing)
        self._world.after(crossing, self._end_copy, worker, step, generation, since, peer)

    def _end_copy(self, worker, step, generation, since, peer):
        world, supervisor = self._world, self._supervisor
        if supervisor.generation != generation or not world.agents[supervisor.name].is_alive:
            return
        if supervisor.backup_peer and self._has(worker, step) and world.now < since + _COPY_PATIENCE:
            if peer is None or peer is not self._peer(generation):
                world.after(_RETRY, self._begin_copy, worker, step, generation, since)
                return
            peer.memory.take_copy(worker.rank, step, supervisor.memory)
            peer.memory.records.add(worker.rank)
        if worker.phase is not Phase.DEAD:
            worker.post(m.SnapshotReplicated((0, step)))

    def _has(self, worker, step):
        return step in self._supervisor.memory.snapshots.get(worker.rank, ())

    def _peer(self, generation):
        supervisor = self._supervisor
        agent = self._world.agents[supervisor.backup_peer[0].host] if supervisor.backup_peer else None
        is_open = agent and supervisor.reaches(agent) and agent.supervisor.generation == generation
        return agent.supervisor if is_open and supervisor.generation == generation else None
