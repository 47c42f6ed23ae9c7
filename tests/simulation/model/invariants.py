"""What must hold whatever happens. It is judged by the world's own facts, not the coordinator's picture."""

from collections import Counter

from simulation.model.worker import ACTIVE, Phase
from torchpass_hpc.wire import messages as m
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.protocol import messages as p

_HARMLESS = {"delay", "echo", "slurmctld_down", "flap", "warn", "equip", "heal", "report_pace"}
_ANNOUNCED = {"drain", "migrate", "reboot", "reserve", "snapshot"}
_DEATHS = {"kill", "kill_in_optimizer", "kill_donor", "kill_sender", "device_error"}
_SURVIVABLE = {"kill", "kill_in_optimizer", "device_error", "crash", "kill_agent", "partition"}
_EXCUSES_FOR_FAILING = {"fail_script", "curse", "terminate", "cancel", "mismatch"}


class Invariants:
    def __init__(self, world):
        self.rungs = Counter()
        self.donations = self.fabric_uses = 0
        self._world = world
        self._files_at = None
        """The step to which a rank has taken the job's files back, until training goes on."""
        self._history = [0] * (world.shape.resume_from + 1)
        """For each boundary, the generation that has computed its state."""
        self._runners = {}
        self._flagged, self._unfit = {}, {}
        self._judged = None
        self._has_stepped = False
        self._newest_step = 0
        self._complete = None
        """With a budget: the latest snapshot that the ranks have been told all of them have."""
        self._doubts = {}
        """For each coordinator, the snapshots that it has been told are in doubt: (step, generation)."""

    def on_taint_told(self, role, trusted):
        first = trusted[1] + 1 if trusted else self._world.shape.resume_from + 1
        self._doubts.setdefault(role, set()).update(list(enumerate(self._history))[first:])

    def on_complete(self, step):
        self._complete = max(step, self._complete or 0)

    def on_snapshot(self, worker, memory):
        """A third is kept for a signal, or while a coordinator does not know yet which is needed."""
        held, role = memory.snapshots[worker.rank].keys() - {memory.pinned}, self._world.role
        is_known = role and role.machine.job.budget.complete and len(self._world.claims) < 3
        assert len(held) <= (2 if is_known else 3), "a rank holds too many snapshots"

    def on_restore(self, worker):
        if not worker.is_tentative or worker.start.origin == "warm":
            assert self._files_at is None or worker.step <= self._files_at, "the files have gone back further"
            self._files_at = worker.step

    def on_run(self, worker):
        other, self._runners[worker.rank] = self._runners.get(worker.rank, worker), worker
        assert other is worker or not other.is_active, (
            f"rank {worker.rank} runs on both {other.supervisor.name} and {worker.supervisor.name}"
        )

    def on_abort(self, worker):
        peers = self._world.groups.get(worker.group, ()) if worker.has_communicators else ()
        assert not any(each.is_active for each in peers), "a rank that is not fenced is given garbage"

    def on_step(self, worker):
        history, self._has_stepped, self._files_at = self._history, True, None
        if history[worker.step : worker.step + 1] != [worker.group]:
            assert worker.group >= history[-1], "an older generation trains on"
            history[worker.step :], self._newest_step = [worker.group], worker.step

    def on_flags_told(self, role, flags):
        spares = {
            node.name for node in role.machine.job.present() if not node.slot and role.machine.job.slots
        }
        drained = {name for name, flag in flags.items() if flag.kind == "drain"}
        holders = {node.name for node in role.machine.job.last_nodes.values()}
        is_common = 2 * len(drained & holders) > self._world.shape.slots
        self._flagged[role] = spares & flags.keys()
        self._unfit[role] = set() if is_common else spares & drained

    def on_action(self, role, action):
        world = self._world
        is_ruling = isinstance(action, (e.Log, e.Finish, e.Requeue, e.Release)) or (
            isinstance(action, e.Send) and isinstance(action.message, (m.Commit, p.Start))
        )
        if isinstance(action, e.Send) and isinstance(action.message, m.Commit):
            # To a newcomer it only names the generation that is under way.
            is_ruling = action.message.is_member or not world.agents[action.node].spare_job
        assert not is_ruling or world.claims[-1].since == role.since, f"{role.name} acts after its term"
        match action:
            case e.Send(name, p.Start() as order):
                self._check_start(role, name, order)
            case e.Send(_, m.Commit(is_member=True) as order) if self._judged != (role, order.attempt):
                self._judged = (role, order.attempt)
                self._check_fenced(role)
                self._check_commit(role, order)
            case e.Send(name, p.Fetch() as order) if order.store:
                self._check_fabric(name, order)
            case e.Send(_, p.Publish() as order):
                step = order.mark.boundary[1]
                self._check_trusted(step, self._history[step : step + 1])
            case e.Send(_, m.Admit()):
                assert world.shape.resumes, "a script that has loaded no checkpoint is let train"
            case e.Log():
                self._check_log(action)
            case e.Release(names, are_lost=True):
                assert set(names).isdisjoint(world.claims[-1].members), "a member is handed back as lost"
            case e.Requeue():
                self._check_fenced(role)
            case e.Resign() | e.Finish():
                assert not role.tickets, "a migrate request is left unanswered"
                if isinstance(action, e.Finish) and action.outcome.status:
                    self._check_fenced(role)

    def on_end(self):
        world, shape = self._world, self._world.shape
        faults = [kind for kind in world.faults if kind not in _HARMLESS]
        if not world.ending:
            members = [world.agents[name] for name in world.claims[-1].members]
            assert not any(agent.is_alive for agent in members), "living members have let the job die"
            return
        status, reason = world.ending.status, world.ending.reason
        assert reason, "the ending has no reason"
        if status == 0:
            ranks = {rank for rank, worker in self._runners.items() if worker.status == 0}
            assert len(ranks) == shape.slots * shape.nproc and len(self._history) > shape.steps, (
                "exit 0, although not every rank has finished"
            )
        elif status == 1 and shape.script != "unprotected" and self._is_blame(reason):
            is_repeated = sum(kind in _DEATHS for kind in faults) > 2
            assert is_repeated or _EXCUSES_FOR_FAILING & set(faults), "the script is blamed for no reason"
        if world.faults.count("flap") < 2 and len(world.claims) > 1:
            self._check_cost([kind for kind in faults if kind not in _ANNOUNCED], faults, status)

    def _is_blame(self, reason):
        return "the script failed" in reason or "is at fault" in reason or "stopped by" in reason

    def _may_stop(self):
        """Before any step is safe, or after the last, a failure leaves nothing to go on from or with."""
        shape, reason = self._world.shape, self._world.ending.reason
        if "so nothing runs again" in reason:
            assert len(self._history) > shape.steps, "the job stops as finished, in the middle of training"
            return True
        is_early = not self._has_stepped or (shape.budget and self._complete is None)
        return is_early and "No snapshot is stored" in reason

    def check_resumable(self, step, origins, pinned=None):
        assert set(origins) == set(self._history[step : step + 1]), f"step {step} is of a voided timeline"
        is_from_disk = step and step == self._world.shape.resume_from
        is_excused = is_from_disk or step == pinned or "corrupt" in self._world.faults
        if self._world.shape.budget:
            is_alone = len([each for each in self._world.faults if each not in _HARMLESS | _ANNOUNCED]) < 2
            assert step >= (self._complete or 0) or is_excused or not is_alone, "a complete snapshot is lost"
            return
        assert step >= self._newest_step - 1 or is_excused, f"step {step} is more than one step behind"

    def _check_trusted(self, step, origins):
        doubts = self._doubts.get(self._world.role, ())
        assert not any((step, origin) in doubts for origin in origins), f"step {step} is in doubt"

    def _check_cost(self, failures, faults, status):
        shape = self._world.shape
        is_queue_quick = 0 < shape.queue_time < 20 and "slurmctld_down" not in self._world.faults
        has_spare = shape.spares or (is_queue_quick and not shape.time_limit)
        # A flap can cost a node during an election. Of two nodes, the one that is cut off can win the tie.
        is_election_unlucky = (
            "flap" in self._world.faults and len(self._world.claims[-1].members) < shape.slots
        ) or (faults == ["partition"] and shape.slots == 2 and not shape.spares)
        may_stop = self._may_stop()
        if not (failures or shape.stored):
            is_planned = "reserve" in faults or "snapshot" in faults or shape.chain
            is_over = status == 0 or (is_planned and self.rungs["requeue"])
            assert is_over and not self.rungs["cold_restart"], "a job without failures has suffered"
        elif len(faults) == 1 and faults[0] in _SURVIVABLE and has_spare and shape.script != "unprotected":
            assert status == 0 or is_election_unlucky or may_stop, (
                "one failure has ended a job that had a spare"
            )

    def _check_start(self, role, name, order):
        world, shape = self._world, self._world.shape
        slot, agent_status = order.slot, world.agents[name].supervisor.agent_status
        expected = p.Slot(
            slot.index, slot.index * shape.nproc, shape.nproc, shape.slots, shape.slots * shape.nproc
        )
        assert slot == expected and set(order.ranks) <= set(slot.ranks), "a slot has changed"
        assert not agent_status.is_quarantined, f"{name} is condemned"
        node = role.machine.job.nodes[name]
        is_newcomer = node.slot is None
        assert not (is_newcomer and node.worst_finding), f"{name} is sick"
        assert name not in self._unfit.get(role, ()), f"{name} is draining"
        assert not (is_newcomer and name in self._flagged.get(role, ())), f"{name} is draining or reserved"
        if set(world.faults) <= {"fail_script"} and not shape.has_blocks:
            assert name == f"n{slot.index + 1}", "a script's failure has used a spare"
        if order.origin == "fresh":
            self._check_fenced(role)
            self._newest_step, self._complete = 0, None
            is_asked = shape.cold_restart == "always" or (shape.cold_restart == "auto" and order.restarts)
            is_tried = shape.cold_restart == "auto" and order.is_trial
            assert is_asked or is_tried or len(self._history) <= shape.resume_from + 2, (
                "it starts over unasked"
            )
            is_excused = self._has_stepped or {"refuse", "fail_script", "corrupt"} & set(world.faults)
            is_excused = is_excused or shape.stored
            assert not shape.resume_from or is_excused, "the stored snapshot is passed over"

    def _check_fabric(self, name, order):
        agents = self._world.agents
        new = [each for each in agents[name].supervisor.running() if each.is_tentative]
        assert all(each.phase is not Phase.SETUP for each in new), "a receiver is still in its set-up"
        for source in order.sources:
            senders = agents[source.addresses[0].host].supervisor.running()
            assert not any(each.phase in ACTIVE for each in senders), "a sender is still training"

    def _check_fenced(self, role):
        present = {node.name for node in role.machine.job.present()}
        for name in self._world.claims[-1].members:
            supervisor = self._world.agents[name].supervisor
            assert name in present or not supervisor.running(), f"{name} is given up, but not fenced out"

    def _check_commit(self, role, order):
        world, training = self._world, role.machine.job.training()
        assert [node.slot.index for node in training] == list(range(world.shape.slots)), "a slot is empty"
        if order.boundary:
            workers = [each for node in training for each in world.agents[node.name].supervisor.running()]
            held = [worker for worker in workers if worker.phase is not Phase.BROKEN]
            assert all(each.phase is Phase.HELD and (0, each.step) == order.boundary for each in held), (
                "not all ranks are at the committed boundary"
            )
            if held:
                origins = [worker.origin for worker in held]
                self.check_resumable(order.boundary[1], origins)
                self._check_trusted(order.boundary[1], origins)

    def _check_log(self, log):
        assert log.reason, "an event has no reason"
        # Nothing in the model is silent without being lost, so a wait that runs out has hidden a deadlock.
        assert " within " not in log.reason or "training nodes joined" in log.reason, "a wait has run out"
        if "rung" in log.details:
            self.rungs[log.details["rung"]] += 1
        self.donations += bool(log.details.get("donors"))
        self.fabric_uses += bool(log.details.get("fabric"))
