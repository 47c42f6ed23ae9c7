"""Carries out orders on a node's workers. See agent/workers and agent/snapshots."""

import signal
from collections import deque

from msgspec.structs import replace

from simulation.model.memory import SnapshotCache
from simulation.model.replicas import NodeReplicas
from simulation.model.rounds import NodeRounds
from simulation.model.worker import Phase, Worker, mark
from torchpass_hpc.wire import messages as m
from torchpass_launcher.agent.snapshots.cache import take_inventory
from torchpass_launcher.agent.workers.server import ReplyAggregator
from torchpass_launcher.coordinator.node import weakest
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.messages import Part

_FAULT_STATUSES = (-signal.SIGKILL, -signal.SIGSEGV)
_COPY_PATIENCE = 40.0
_DIAL_TIME = 5.0


class WorkerSupervisor:
    def __init__(self, world, name, report):
        self.name = name
        self.agent_status = p.AgentStatus()
        self.memory = SnapshotCache(follows_source=bool(world.shape.budget))
        self.rounds = NodeRounds(world, self)
        self.replicas = NodeReplicas(world, self)
        self.workers = {}
        self.is_frozen = False
        self.generation = None
        """The one whose copies it sends and takes."""
        self.refusals = 0
        self.after_order = lambda order: None
        self._world = world
        self.report = report
        self._orders = deque()
        self._is_busy = False
        self._has_fault = False
        self.backup_peer = ()
        self._copy_fails_since = None
        self._aggregator = ReplyAggregator()
        self._task = self._fenced_in = None

    def running(self):
        return [each for each in self.workers.values() if each.status is None and not each.is_dismissed]

    def take(self, order):
        self._orders.append(order)
        self._work_off()

    def kill_all(self):
        self._orders.clear()
        self._task = None
        self._stop(list(self.workers.values()))

    def takes_refusal(self):
        refuses, self.refusals = self.refusals > 0, max(0, self.refusals - 1)
        return refuses

    def copy(self, worker):
        """Whether the worker's latest snapshot is acknowledged."""
        world = self._world
        if self.generation is None:
            return False
        if self.backup_peer:
            backup_peer = world.agents[self.backup_peer[0].host]
            if not self.reaches(backup_peer) or backup_peer.supervisor.generation != self.generation:
                self._copy_fails_since = self._copy_fails_since or world.now
                return world.now > self._copy_fails_since + _COPY_PATIENCE
            backup_peer.supervisor.memory.keep(worker.rank, worker.step, worker.origin)
            backup_peer.supervisor.memory.records.add(worker.rank)
        self._copy_fails_since = None
        return True

    def on_exit(self, worker):
        if worker.is_dismissed:
            return
        if worker.status in _FAULT_STATUSES:
            self.fail(worker, "killed", f"it was killed by {signal.Signals(-worker.status).name}")
        elif worker.is_tentative:
            self.report(m.Refused(worker.start.attempt, f"rank {worker.rank} exited before taking over"))
        else:
            self.update()

    def fail(self, worker, kind, text):
        self._has_fault = True
        fault = m.Fault(worker.rank, kind, text)
        self.update(
            faults=self.agent_status.faults_with(fault),
            is_settled=False,
            mismatch=self.agent_status.mismatch or (fault if kind == "mismatch" else None),
        )
        self.report(fault)
        if worker.is_tentative:
            self.report(m.Refused(worker.start.attempt, f"rank {worker.rank} failed before taking over"))

    def on_reply(self, worker, reply):
        is_from_newcomers = isinstance(reply, m.Prepared)
        expected = sum(each.is_tentative or not is_from_newcomers for each in self.workers.values())
        if reply := self._aggregator.add(worker.rank, reply, expected):
            self.report(reply)

    def update(self, force=False, **changes):
        workers = self.workers.values()
        agent_status = replace(
            self.agent_status,
            protection=weakest(worker.protection for worker in workers),
            exits=tuple(
                p.Exit(each.rank, each.status)
                for each in workers
                if not (each.is_dismissed or each.is_tentative or each.status in (None, *_FAULT_STATUSES))
            ),
            has_workers=bool(workers),
            is_in_loop=any(each.protection.level in ("live", "restart") for each in workers),
            **changes,
        )
        if force or agent_status != self.agent_status:
            self.agent_status = agent_status
            self.report(agent_status)

    def _work_off(self):
        while self._orders and not self._is_busy:
            self._obey(order := self._orders.popleft())
            self.after_order(order)

    def _obey(self, order):
        if isinstance(order, m.Order) and order.attempt > self.agent_status.attempt:
            self.agent_status = replace(self.agent_status, attempt=order.attempt)
        match order:
            case p.SetBackupPeer():
                self.backup_peer, self._copy_fails_since = order.addresses, None
            case m.PlanSnapshot() | m.SnapshotAt():
                self.rounds.obey(order)
            case p.CollectSlices():
                self.replicas.collect(order)
            case p.SettleDonation():
                self.replicas.settle(order)
            case p.PutFilesBack():
                self.report(p.FilesPutBack(order.attempt))
            case p.OpenStore():
                self.report(p.StoreOpened(order.attempt, 1))
            case p.Fetch():
                is_near = all(self.reaches(self._donor(source)) for source in order.sources)
                self._run_task(self._fetch, order, 0.0 if is_near else _DIAL_TIME)
            case p.ListSnapshots():
                self.report(p.SnapshotsListed(order.attempt, take_inventory(self.memory.holdings())))
            case p.DropSnapshots():
                self.replicas.begin(None)
                self.memory.keep_only(None, ())
                self.report(p.SnapshotsListed(order.attempt, ()))
            case p.OpenFolder() | p.Write() | p.Publish() | p.Load():
                self._run_task(self._use_disk, order)
            case m.Abort():
                self.generation, self._has_fault = None, False
                self.replicas.drop()
                self.update(is_settled=False, faults=())
                workers = self.workers.values()
                self._stop(
                    [each for each in workers if each.is_tentative or each.is_dismissed or each.is_on_trial]
                )
                self._run_task(self._fence, order)
            case m.AbortCommunicators() if order.attempt == self._fenced_in:
                self._fenced_in = None
                for worker in self.running():
                    self._world.invariants.on_abort(worker)
                    worker.has_communicators = False
                self._run_task(self._halt, order)
            case p.Start():
                self._start(order)
            case m.Pin():
                self.memory.pinned = order.boundary and order.boundary[1]
            case p.Signal() | p.Discard():
                pass
            case p.StopWorkers():
                self._task, self._is_busy = None, True
                for worker in self.workers.values():
                    worker.is_dismissed = True
                    worker.exit(-signal.SIGTERM)
                self._world.after(self._world.delay(1.0), self._finish_stopping, order)
            case m.Restore():
                for worker in self.running():
                    worker.restore(order.attempt, order.boundary)
            case m.Commit():
                self._commit(order)
            case m.Admit():
                for worker in self.workers.values():
                    worker.post(order)
                self.update(is_settled=not self._has_fault)
            case _:
                self._task = None if isinstance(order, m.Cancel) else self._task
                for worker in self.running():
                    worker.post(order)

    def _stop(self, workers):
        for worker in workers:
            worker.is_dismissed = True
            worker.exit(-signal.SIGKILL)
            del self.workers[worker.rank]

    def _finish_stopping(self, order):
        was_member = not all(worker.is_tentative for worker in self.workers.values())
        self._stop(list(self.workers.values()))
        if order.vacate and (self.agent_status.slot or was_member):
            self.update(slot=None, has_left=True, is_quarantined=order.quarantine)
            self.backup_peer = ()
            self.replicas.begin(None)
            self.memory.keep_only(None, ())
        self.update(is_settled=False, faults=())
        self.report(p.WorkersStopped(order.attempt))
        self._is_busy = self._has_fault = False
        self.after_order(order)
        self._work_off()

    def _start(self, order):
        self._stop([self.workers[rank] for rank in order.ranks if rank in self.workers])
        self.agent_status = replace(self.agent_status, restarts=order.restarts, is_settled=False, faults=())
        if order.origin == "fresh":
            self.generation = None
            self.replicas.begin(None)
            self.memory.keep_only(None, ())
        for rank in order.ranks:
            self.workers[rank] = Worker(self._world, self, rank, order)
        assert self.workers.keys() <= set(order.slot.ranks), f"{self.name} has workers of two slots"
        self.update(force=True)

    def _commit(self, order):
        members = list(self.workers.values()) if order.is_member else []
        ranks = [worker.rank for worker in members]
        if order.boundary:
            self.memory.keep_only(order.boundary, ranks, order.keep)
        else:
            self.memory.drop_copies(ranks)
        self._aggregator, self.generation, self._copy_fails_since = ReplyAggregator(), order.attempt, None
        self.replicas.begin(order.attempt)
        for worker in members:
            worker.is_tentative = False
        if members:
            slot, is_settled = members[0].start.slot, not (self._has_fault or members[0].is_on_trial)
            self.update(slot=slot, has_left=False, generation=order.attempt, is_settled=is_settled)
        elif not order.is_member and self.agent_status.slot:
            self.update(slot=None, has_left=True)
        for worker in self.running() if members else ():
            worker.post(order)
            if order.boundary:
                self.rounds.send_copy(worker, order.boundary[1])

    def _run_task(self, work, order, wait=0.0):
        def finish():
            if self._task is order:
                self.report(work(order))

        self._task = order
        self._world.after(wait + self._world.delay(0.2), finish)

    def _fence(self, order):
        self._stop([each for each in self.running() if each.phase is Phase.SETUP and self._is_protected])
        if not any(each.has_communicators for each in self.running()):
            return self._halt(order)
        for worker in self.running():
            worker.phase = Phase.BROKEN
        self._fenced_in = order.attempt
        return m.ReadyToAbort(order.attempt)

    def _halt(self, order):
        parked = {worker.rank: worker.park(order.attempt) for worker in self.running()}
        self.replicas.enter()
        finished = max((each.step for each in self.workers.values() if each.rounds), default=0)
        return p.Halted(order.attempt, parked, (), take_inventory(self.memory.holdings()), finished)

    @property
    def _is_protected(self):
        return self._world.shape.script != "unprotected"

    def _donor(self, source):
        return self._world.agents[source.addresses[0].host]

    def reaches(self, agent):
        return agent.is_alive and self._world.network.reaches(self.name, agent.name)

    def _fetch(self, order):
        fabric = p.FabricUse()
        for source in order.sources:
            donor = self._donor(source)
            if not (self.reaches(donor) and donor.supervisor.memory.has(source.want)):
                return m.Refused(order.attempt, f"the state could not be fetched from {donor.name}")
            if order.store and not fabric.failure:
                fabric = self._carry(source, donor.supervisor, fabric)
            self.memory.take(source.want, donor.supervisor.memory)
        return p.Fetched(order.attempt, 1000 * len(order.sources), 0.1, "ib0", fabric)

    def _carry(self, source, other, fabric):
        """The piece comes over TCP if this fails, since the other agent holds it."""
        senders = [each for each in other.running() if not each.is_tentative]
        if not senders or (2000 if source.want.slice_key else 1000) < self._world.shape.fabric:
            return fabric
        if (sender := senders[source.want.rank % len(senders)]).dies_in == "transfer":
            sender.die()
        if sender.phase not in (Phase.HELD, Phase.PARKED) or other.takes_refusal():
            return replace(fabric, failure=f"rank {sender.rank} cannot send")
        return p.FabricUse("nccl", fabric.size + 1000)

    def _use_disk(self, order):
        world = self._world
        match order:
            case p.OpenFolder():
                return p.FolderOpened(order.attempt, "snapshot")
            case p.Write():
                memories = (each.supervisor.memory for each in world.agents.values())
                slices = {place: bits for each in memories for place, bits in each.slices.items()}
                origins = [self.memory.origin(rank, order.boundary[1], slices) for rank in order.ranks]
                if origins:
                    world.invariants.check_resumable(order.boundary[1], origins, self.memory.pinned)
                return p.Written(order.attempt, tuple(Part(rank, 1000, "") for rank in order.ranks))
            case p.Publish():
                return p.Published(order.attempt)
        match world.shape.stored:
            case "damaged":
                return m.Refused(order.attempt, "rank-0 is damaged")
            case "passed_over":
                return m.Refused(
                    order.attempt, "it leads in circles", passed_over=mark(world.shape.resume_from)
                )
            case "missing":
                return p.Loaded(order.attempt, None)
        for rank in order.slot.ranks:
            self.memory.keep(rank, world.shape.resume_from, 0)
        return p.Loaded(order.attempt, mark(world.shape.resume_from))
