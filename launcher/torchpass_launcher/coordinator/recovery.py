"""After a failure that gave no warning: halt, see what is left, and go down the ladder as needed."""

import signal
from collections.abc import Collection
from dataclasses import dataclass

from torchpass_hpc.wire import messages as m
from torchpass_launcher import wording
from torchpass_launcher.coordinator import (
    budget,
    describe,
    donation,
    fetching,
    persist,
    queue_spares,
    workers,
)
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator.concerns import RetryBudget
from torchpass_launcher.coordinator.inventory import Inventory, list_snapshots
from torchpass_launcher.coordinator.job import Failure, Fault, Job, Phase
from torchpass_launcher.coordinator.procedure import (
    Attempt,
    AttemptFailed,
    Interrupted,
    PhaseTimer,
    Procedure,
    wait_for_claims,
)
from torchpass_launcher.coordinator.speculation import Speculation
from torchpass_launcher.protocol import messages as p

_TIME_TO_END = 3.0
"""For the other ranks of an unprotected script, which does not say when its loop is over."""

_NOT_LOADED = "its set-up has loaded no checkpoint that this job wrote"
_HOW_TO_ALLOW = "--max-restarts N, or recovery.cold_restart: always, would start it again"


@dataclass
class _HaltedJob:
    """The job once everything in it has come to rest."""

    inventory: Inventory
    parked: dict[int, m.Parked]
    """In the order of the ranks."""
    mark: m.SnapshotId | None


class Recovery:
    """One recovery from a failure: it tries a live swap, then a warm restart, then the slower ways.

    It owns what the failed tries have shown. `run` is a procedure of the coordinator's state machine.
    """

    def __init__(self, job: Job, speculation: Speculation | None = None) -> None:
        self._job = job
        self._speculation = speculation
        self._limits = job.settings.move
        self._phases = PhaseTimer(job)
        self._causes: list[Fault] = []
        self._finished = 0
        self._noticed_at = job.now
        self._first_failed_attempt, job.no_warm_restart = job.no_warm_restart, ""
        self._no_swap = self._no_warm_restart = self._first_failed_attempt
        self._error = ""
        self._overdue: workers.SetupOverdue | None = None
        self._losses = 0
        self._moved: dict[int, str] = {}
        self._spares_due: float | None = None
        self._donated: tuple[m.Boundary, list[int]] | None = None

    def run(self) -> Procedure[p.Outcome | None]:
        """An outcome only if the job cannot go on. A fault on the way starts it over."""
        job = self._job
        while not (job.stop_signal or job.loss or job.mismatch):
            try:
                return (yield from self._attempt())
            except Interrupted:
                continue
            except workers.SetupOverdue as overdue:
                self._overdue, self._no_swap = overdue, str(overdue)
            except AttemptFailed as error:
                self._error = str(error)
        return None

    def stop_for_mismatch(self) -> Procedure[p.Outcome]:
        """No rung is tried, since each would restore the same state, and no node is to blame."""
        job = self._job
        try:
            halted = yield from self._halt(None)
        except Interrupted:
            halted = {}
        inventory = Inventory(job, {name: reply.holdings for name, reply in halted.items()})
        return (yield from persist.store_and_stop(job, inventory, job.mismatch))

    def _attempt(self) -> Procedure[p.Outcome | None]:
        job, speculation, self._speculation = self._job, self._speculation, None
        halted = yield from self._halt(speculation)
        if speculation and not speculation.is_of_use(job):
            halted, speculation = (yield from self._halt(None)), None
        if job.mismatch:
            raise Interrupted(job.mismatch)
        faults, job.faults = job.faults, []
        if self._is_scripts_fault(faults):
            return None
        job.enter(Phase.RECOVERING)
        self._weigh_failed_attempt(faults)
        root_causes = self._find_root_causes(faults, halted)
        finished = (state.finished for state in self._survivors(halted, root_causes).values())
        self._finished = max([self._finished, *finished, *(each.finished for each in halted.values())])
        try:
            inventory = yield from self._complete_from_survivors(halted, root_causes, faults)
        except Interrupted:
            job.faults[:0] = faults  # None has been dealt with yet.
            raise
        job.has_trained |= bool(self._finished or inventory.furthest())
        stopped = _HaltedJob(inventory, self._survivors(halted, root_causes), inventory.latest())
        is_first = not (self._causes or self._first_failed_attempt)
        if is_first and (yield from _is_late(job, root_causes, bool(stopped.mark), self._noticed_at)):
            return (yield from _stop_late(job, inventory, root_causes, stopped.parked))
        self._record(root_causes)
        if job.failure or job.first_finish:
            self._no_swap = self._no_swap or "the failure has ended ranks that were outside tp.step()"
        job.failure = None
        # With no snapshot, --max-restarts is the bound, as under torchrun.
        if (verdict := self._judge(root_causes, stopped.mark)) and (
            stopped.mark or not job.has_restarts_left
        ):
            return (yield from persist.store_and_stop(job, inventory, verdict))
        # Without those of a node that has been set aside.
        stopped.parked = self._survivors(halted, root_causes)
        if not self._fill_slots():
            if job.spec.has_queue:
                yield from self._wait_for_spares()
            return (yield from persist.give_up_allocation(job, inventory, self._cause))
        self._phases.end("halt")
        self._no_swap = self._no_swap or self._obstacle_to_swap(stopped)
        may_load = job.spec.resume and not job.restarts.has_started_over
        if may_load and not (stopped.mark or job.snapshots.stale_slots or self._no_warm_restart):
            stopped = yield from self._fall_back_on_disk(stopped)
        if stopped.mark and not self._no_swap:
            yield from self._swap(stopped, stopped.mark, speculation)
        elif stopped.mark and not self._no_warm_restart:
            yield from self._restart_warm(stopped, stopped.mark)
        else:
            return (yield from self._restart_cold(inventory))
        return None

    def _halt(self, speculation: Speculation | None) -> Procedure[dict[str, p.Halted]]:
        """Nothing interrupts this. It also waits until lost nodes are fenced out.

        Ranks that use NCCL abort their communicators only once no rank anywhere can still train.
        """
        job, nodes = self._job, self._job.present()
        budget.interrupt(job)
        number = speculation.halt_number if speculation else job.begin_attempt()
        deadline = job.now + self._limits.pause_timeout
        is_hang = any(fault.kind in ("hang", "frozen") for fault in job.faults) and not any(
            fault.kind in ("killed", "lost", "device") for fault in job.faults
        )
        spared = [speculation.spare] if speculation else []
        job.send(spared, p.ListSnapshots(number))
        order = m.Abort(number, is_hang, is_culprit_known=any(fault.is_certain for fault in job.faults))
        job.send((node for node in nodes if node not in spared), order)
        pending, ready, halted = {node.name for node in nodes}, set[str](), {}
        while pending or job.open_claims:
            if ready and _may_abort(job, pending, ready):
                job.send((job.nodes[name] for name in sorted(ready)), m.AbortCommunicators(number))
                ready = set()
            event = yield
            if isinstance(event, e.Heard):
                reply = event.message
                if isinstance(reply, m.ReadyToAbort) and reply.attempt == number:
                    ready.add(event.node)
                if isinstance(reply, p.SnapshotsListed):
                    reply = p.Halted(reply.attempt, {}, (), reply.holdings)
                if isinstance(reply, p.Halted) and reply.attempt == number:
                    halted[event.node] = reply
                    pending.discard(event.node)
                continue
            pending = {name for name in pending if not job.nodes[name].is_gone}
            if job.stop_signal and not job.mismatch:
                raise Interrupted("the job is stopping")
            if pending and job.now > deadline:
                late = wording.names(sorted(pending - ready or pending))
                job.loss = f"{late} did not halt within {self._limits.pause_timeout:g} s"
                raise Interrupted(job.loss)
        return halted

    def _complete_from_survivors(
        self, halted: dict[str, p.Halted], root_causes: list[Fault], faults: list[Fault]
    ) -> Procedure[Inventory]:
        """What the nodes hold, with a small snapshot made whole if that can be done."""
        job, holdings = self._job, {name: reply.holdings for name, reply in halted.items()}
        inventory, parked = Inventory(job, holdings), self._survivors(halted, root_causes)
        if job.first.has_budget and not job.budget.complete:  # The next generation is to keep one.
            job.budget.complete = inventory.oldest()
        if not (donation.is_trusted(job, faults) and (chosen := donation.choose(inventory, parked))):
            return inventory
        self._donated, halt_number = chosen, next(iter(halted.values())).attempt
        self._phases.end("halt")
        holdings |= yield from donation.collect(job, halt_number, *chosen)
        self._phases.end("transfer")
        return Inventory(job, holdings)

    def _is_scripts_fault(self, faults: list[Fault]) -> bool:
        """A rank that ends by itself makes its peers' collectives fail too."""
        job = self._job
        if self._causes or any(fault.kind == "lost" for fault in faults):
            return False
        if job.failure:
            return not job.failure.is_secondary
        if job.first_finish and faults and not any(fault.is_certain for fault in faults):
            job.failure = Failure(faults[0].node, None)
        return job.failure is not None

    def _weigh_failed_attempt(self, faults: list[Fault]) -> None:
        """It rules out the rung that was tried, unless it was only the first sign of another failure."""
        error, self._error = self._error, ""
        losses, self._losses = self._losses, len(self._job.lost)
        if not error or self._losses > losses or any(fault.is_certain for fault in faults):
            return
        if self._no_swap:
            self._no_warm_restart = error
        else:
            self._no_swap = error

    def _survivors(self, halted: dict[str, p.Halted], root_causes: list[Fault]) -> dict[int, m.Parked]:
        survivors: dict[int, m.Parked] = {}
        for node in self._job.training():
            parked, own = halted[node.name].parked, node.slot.ranks if node.slot else ()
            survivors.update({rank: parked[rank] for rank in own if rank in parked})
        for fault in root_causes:
            survivors.pop(fault.rank, None)
        return survivors

    def _fall_back_on_disk(self, stopped: _HaltedJob) -> Procedure[_HaltedJob]:
        """Until a resumed job has copied a snapshot to second nodes, the stored one is still its latest."""
        mark = yield from persist.load(self._job)
        if mark is None or self._job.doubt(mark.boundary):
            return stopped
        has_trained_on = mark.finished + 1 < max(self._finished, stopped.inventory.furthest())
        if has_trained_on and not (
            self._job.first.has_budget and stopped.inventory.has_part_of(mark.boundary)
        ):
            return stopped
        self._no_swap = "only the stored snapshot is complete"
        return _HaltedJob((yield from list_snapshots(Attempt(self._job))), {}, mark)

    def _find_root_causes(self, faults: list[Fault], halted: dict[str, p.Halted]) -> list[Fault]:
        """Most errors only echo a failure. If nothing else has failed, the first to complain is replaced."""
        root_causes = [fault for fault in faults if fault.is_certain]
        if faults and not root_causes:
            hung = [
                Fault(
                    name,
                    rank,
                    "frozen",
                    f"it hangs outside the collective that rank {faults[0].rank} waits in",
                )
                for name, reply in halted.items()
                for rank in reply.hung
            ]
            root_causes = hung or faults[:1]
        return root_causes

    def _record(self, root_causes: list[Fault]) -> None:
        for fault in root_causes:
            if fault.kind != "lost":
                self._job.warn(
                    "worker_fault", describe.fault(fault), node=fault.node, rank=fault.rank, kind=fault.kind
                )
        self._causes += root_causes

    def _judge(self, root_causes: list[Fault], mark: m.SnapshotId | None) -> str:
        """Sets aside a node on which a rank keeps failing. Returns why the job must end, if it must."""
        job, (finished, reached) = self._job, (mark.finished, self._finished) if mark else (0, 0)
        for fault in {fault.rank: fault for fault in root_causes if fault.kind != "lost"}.values():
            node = job.nodes[fault.node]
            judgement = job.restarts.retry_budget.judge(fault.rank, finished, job.now, reached)
            if judgement == "give up":
                return f"{describe.fault(fault)}, as on its previous node: the program is at fault"
            if judgement == "move" and node.slot:
                if len(job.spares(node)) <= len(job.vacant()) and not job.asks_on_demand:
                    return f"{describe.fault(fault)}, again and again, and there is no spare to try it on"
                job.warn("node_set_aside", f"rank {fault.rank} keeps failing on {node.name}", node=node.name)
                node.slot, node.has_left, node.is_quarantined = None, True, True
                job.answer(node, 1, f"{node.name} has lost its ranks first: {describe.fault(fault)}")
        if root_causes and job.restarts.retry_budget.is_going_nowhere(finished, job.now, reached):
            cause = describe.fault(root_causes[0])
            return f"the job keeps failing at one step ({cause}): the program is at fault"
        return ""

    def _fill_slots(self) -> bool:
        if (spares := self._job.fill_vacancies()) is None:
            return False
        for slot, spare in spares.items():
            spare.slot, spare.has_left = slot, False
            self._moved[slot.index] = spare.name
        return True

    def _wait_for_spares(self) -> Procedure[None]:
        """Returns only if none comes. Otherwise the recovery starts over, with the newcomer in it."""
        if self._spares_due is None:
            self._spares_due = queue_spares.deadline_of_wait(self._job, self._cause)
        has_changed = yield from queue_spares.wait_for_spares(self._job, self._spares_due)
        self._phases.end("queue")
        if has_changed:
            raise Interrupted("the job's nodes have changed")

    def _obstacle_to_swap(self, stopped: _HaltedJob) -> str:
        if self._job.setup.not_alone:
            return self._job.setup.not_alone
        for node in self._job.training():
            if node.agent_status.protection.level == "restart":
                return node.agent_status.protection.reason
        if not stopped.parked:
            return "no rank has survived"
        for rank, state in stopped.parked.items():
            if not stopped.mark or not state.earliest or state.earliest > stopped.mark.boundary:
                return f"rank {rank} cannot go back: {state.reason}"
        replaced = [rank for ranks in self._replaced(stopped).values() for rank in ranks]
        return "a set-up record is lost" if stopped.inventory.lacking(None, replaced) else ""

    def _replaced(self, stopped: _HaltedJob) -> dict[str, list[int]]:
        by_node = self._job.ranks_by_node().items()
        ranks = {name: [rank for rank in own if rank not in stopped.parked] for name, own in by_node}
        return {name: missing for name, missing in ranks.items() if missing}

    def _swap(
        self, stopped: _HaltedJob, mark: m.SnapshotId, speculation: Speculation | None
    ) -> Procedure[None]:
        job = self._job
        training, replaced = job.training(), self._replaced(stopped)
        if speculation:
            attempt, store = speculation.attempt, speculation.store
            unstarted = {name: ranks for name, ranks in replaced.items() if name != speculation.spare.name}
        else:
            attempt, unstarted = Attempt(job), replaced
            store = yield from workers.open_store(attempt, training[0])
        wants = self._snapshots(mark)
        for name, ranks in replaced.items():
            wants[name] += [p.BlobKey(rank, None) for rank in ranks]
        inventory = stopped.inventory
        at_once, bulk = fetching.split_off_bulk(job, inventory, inventory.sources(wants), replaced)
        fetched = [*(yield from fetching.fetch(attempt, at_once)).values()]
        self._phases.end("transfer")
        workers.start(attempt, unstarted, store, "live")
        if not fetching.waits_for_fabric(attempt, inventory, bulk):
            fetched += (yield from fetching.fetch(attempt, bulk)).values()
            self._phases.end("transfer")
            bulk = {}
        newcomers = [job.nodes[name] for name in replaced if job.nodes[name].prepared_in != attempt.number]
        yield from workers.wait_until_prepared(attempt, newcomers, is_training=False)
        self._phases.end("prepare")
        fetched += (yield from fetching.fetch(attempt, bulk, store)).values()
        self._phases.end("transfer")
        connect = m.Connect(attempt.number, store, "all")
        yield from workers.swap_in(attempt, mark, self._phases, training, training, connect)
        workers.commit(attempt, mark.boundary)
        yield from self._confirm(attempt)
        self._report(
            "live_swap", mark, "", sorted(rank for ranks in replaced.values() for rank in ranks), fetched
        )

    def _restart_warm(self, stopped: _HaltedJob, mark: m.SnapshotId) -> Procedure[None]:
        job = self._job
        sources = stopped.inventory.sources(self._snapshots(mark))
        fetched = [*(yield from fetching.fetch(Attempt(job), sources)).values()]
        self._phases.end("transfer")
        yield from workers.stop_all(job, signal.SIGKILL)
        attempt = yield from workers.restart_warm(job, mark, self._phases, self._overdue)
        yield from self._confirm(attempt)
        self._report("warm_restart", mark, self._no_swap, list(range(job.slots[0].world_size)), fetched)

    def _restart_cold(self, inventory: Inventory) -> Procedure[p.Outcome | None]:
        job = self._job
        why = self._no_warm_restart = self._no_warm_restart or inventory.why_none()
        cause = why if why == self._cause else f"{self._cause}, and no snapshot can be used ({why})"
        try:
            result = yield from _run_cold_restart(job, inventory, cause)
        except Interrupted:
            raise
        except AttemptFailed as error:
            job.loss = str(error)
            return None
        if isinstance(result, p.Outcome):
            return result
        self._phases.end("prepare")
        if self._first_failed_attempt and not self._causes:
            job.warn("restart", f"{why}; {result}", rung="cold_restart")
        else:
            self._report("cold_restart", result, why, list(range(job.slots[0].world_size)), [])
        return None

    def _snapshots(self, mark: m.SnapshotId) -> dict[str, list[p.BlobKey]]:
        by_node = self._job.ranks_by_node().items()
        return {name: [p.BlobKey(rank, mark.boundary) for rank in ranks] for name, ranks in by_node}

    def _confirm(self, attempt: Attempt) -> Procedure[None]:
        without_slot = [node for node in self._job.present() if node.has_workers and not node.slot]
        workers.order_stop(self._job, without_slot, signal.SIGKILL)
        yield from workers.confirm(attempt, self._phases)

    @property
    def _cause(self) -> str:
        if self._causes:
            return describe.fault(self._causes[0])
        return self._first_failed_attempt or "the coordinator was lost"

    def _report(
        self, rung: str, start: m.SnapshotId | str, why: str, ranks: list[int], fetched: list[p.Fetched]
    ) -> None:
        """`start` is the snapshot, or else says where the script goes on from."""
        job, seconds = self._job, self._phases.total
        mark = start if isinstance(start, m.SnapshotId) else None
        redone = max(0, self._finished - mark.finished) if mark else None
        moves = [
            f"{describe.ranks(job.slots[index])} on {name}" for index, name in sorted(self._moved.items())
        ]
        carried, transfer = fetching.summarise(fetched)
        donors = len(self._donated[1]) if mark and self._donated and self._donated[0] == mark.boundary else 0
        steps = wording.count(redone, "step") if redone else "no step"
        parts = [
            f"recovered by a {rung.replace('_', ' ')}" + (f" at step {mark.step}" if mark else ""),
            *([f"now {', '.join(moves)}"] if moves else []),
            f"took {seconds:.2f} s",
            *carried,
            *([f"weights from {wording.count(donors, 'survivor')}"] if donors else []),
            start if isinstance(start, str) else f"{steps} redone",
            f"{wording.count(len(job.spares()), 'spare')} left",
        ]
        (job.log if mark else job.warn)(
            "recovery_finished",
            "; ".join(parts) + (f" ({why})" if why else ""),
            rung=rung,
            cause=self._cause,
            faults=[{"node": fault.node, "kind": fault.kind} for fault in self._causes],
            generation=job.generation,
            step=mark.step if mark else None,
            steps_redone=redone,
            donors=donors,
            ranks=ranks,
            to=sorted(self._moved.values()),
            pause_seconds=round(seconds, 4),
            phases=self._phases.seconds,
            **transfer,
        )


def _may_abort(job: Job, unhalted: set[str], ready: set[str]) -> bool:
    return unhalted <= ready and not job.open_claims


def _is_late(job: Job, root_causes: list[Fault], has_snapshot: bool, noticed_at: float) -> Procedure[bool]:
    """Whether training had finished. Leaving a step loop proves little, since another may follow."""
    if job.restarts.is_on_trial or not root_causes:
        return False
    if job.has_trained and all(_ending(job, fault) for fault in root_causes):
        return True
    agent_statuses = _agent_statuses(job, root_causes)
    levels = {agent_status.protection.level for agent_status in agent_statuses}
    if "starting" in levels or any(agent_status.is_in_loop for agent_status in agent_statuses):
        return False
    if levels == {"over"} and job.uses_library:
        return bool(job.first_finish) or (
            not has_snapshot and all(each.node in job.nodes for each in root_causes)
        )
    # An exit with status 0 that follows the failure may come from a script that catches every error.
    if job.is_cold_restart_allowed:
        return bool(job.has_trained and job.first_finish and job.first_finish[1] < noticed_at)
    while job.has_trained and levels == {"absent"} and not (job.first_finish or job.is_troubled):
        is_ending = any(node.agent_status.endings for node in job.training())
        if job.now > noticed_at + (job.first.grace if is_ending else _TIME_TO_END):
            break
        yield
    return bool(job.first_finish)


def _stop_late(
    job: Job, inventory: Inventory, root_causes: list[Fault], survivors: Collection[int]
) -> Procedure[p.Outcome]:
    """A failure that comes after training has finished ends the job, and nothing runs again."""
    cause = describe.fault(root_causes[0])
    job.note("worker_failed", cause, node=root_causes[0].node)
    # Ranks that use the library have had their time while the job halted. The others may still be saving.
    deadline = job.now + job.first.grace if job.protection().level == "absent" else 0.0
    while job.now < deadline and not (job.stop_signal or _have_exited(job, survivors)):
        yield
    is_known = job.protection().level == "over" or _ending(job, root_causes[0]) or not job.first_finish
    proof = "Training had finished" if is_known else "Another rank has exited with status 0"
    cause += f". {proof}, so nothing runs again"
    is_in_loop = any(agent_status.is_in_loop for agent_status in _agent_statuses(job, root_causes))
    has_more_to_do = is_in_loop or any(_ending(job, fault) != "returned" for fault in root_causes)
    if has_more_to_do and inventory.to_store():
        return (yield from persist.store_and_stop(job, inventory, cause))
    yield from workers.stop_all(job)
    yield from persist.save_pinned(job)
    return p.Outcome(1, cause)


def _ending(job: Job, fault: Fault) -> str:
    agent_status = job.nodes[fault.node].agent_status if fault.node in job.nodes else p.AgentStatus()
    if fault.kind == "lost" and agent_status.slot and len(agent_status.endings) < agent_status.slot.nproc:
        return ""
    return agent_status.endings.get(fault.rank, "")


def _agent_statuses(job: Job, root_causes: list[Fault]) -> list[p.AgentStatus]:
    """A lost node's last one counts too, if this coordinator has met it."""
    struck = (job.nodes[fault.node] for fault in root_causes if fault.node in job.nodes)
    return [node.agent_status for node in (*job.training(), *struck)]


def _have_exited(job: Job, ranks: Collection[int]) -> bool:
    return {each.rank for node in job.training() for each in node.agent_status.exits}.issuperset(ranks)


def _run_cold_restart(job: Job, inventory: Inventory, cause: str) -> Procedure[p.Outcome | str]:
    """All ranks run the script from its first line. Returns where it goes on from, or how the job ends.

    Unless the user has allowed that, it begins as a trial: the workers change no file and print nothing until
    one of them is seen to have loaded a checkpoint that this job wrote.
    """
    if obstacle := job.obstacle_to_cold_restart():
        return (yield from persist.store_and_stop(job, inventory, f"{cause}; {obstacle}"))
    yield from persist.store_best(job, inventory, "the job cannot go on from memory")
    yield from workers.stop_all(job)
    if job.is_troubled:
        raise Interrupted("something has failed")
    if permission := _use_permission(job):
        yield from workers.start_afresh(job)
        return f"the script starts again from its first line, {permission}"
    attempt = yield from workers.start_afresh(job, is_trial=True)
    try:
        tried = yield from _watch_trial(attempt)
    except Interrupted:
        raise
    except AttemptFailed as error:
        job.send(job.training(), m.Leave(attempt.number))
        yield from workers.stop_all(job, signum=0)
        return persist.stopped(
            job, f"{cause}. The script is not started over, since {error} ({_HOW_TO_ALLOW})"
        )
    yield from _admit(attempt, tried)
    return f"the script goes on from its checkpoint {tried.checkpoint}"


def _use_permission(job: Job) -> str:
    """Counts the restart, and says what allows it. Empty if only a trial can."""
    if job.is_before_first_start:
        return "since it has not run yet"
    if job.has_restarts_left and not job.is_untrained:
        job.restarts.count += 1
        return f"as --max-restarts allows ({job.restarts.count} of {job.first.max_restarts})"
    job.restarts.uncounted += 1
    if job.is_untrained:
        return "since it had not begun to train"
    return "as recovery.cold_restart allows" if job.is_cold_restart_allowed else ""


def _watch_trial(attempt: Attempt) -> Procedure[m.Tried]:
    """One rank that has loaded a checkpoint is enough, since it may hand the weights to the others."""
    job, without = attempt.job, set[int]()
    timeout = job.settings.move.prepare_timeout
    deadline = job.now + timeout
    while len(without) < job.slots[0].world_size and job.unfinished and job.now <= deadline:
        try:
            heard = yield from attempt.next_reply()
        except Interrupted:
            _blame_script(job)
            raise
        if heard and isinstance(tried := heard[1], m.Tried):
            if tried.checkpoint:
                return tried
            without.add(tried.rank)
        if without or job.first_finish:  # The others may be waiting for that rank, and never report.
            deadline = min(deadline, job.now + workers.setup_timeout(job))
    is_late = job.unfinished and not (without or job.first_finish)
    raise AttemptFailed(f"it has not begun to train within {timeout:g} s" if is_late else _NOT_LOADED)


def _blame_script(job: Job) -> None:
    """Raises AttemptFailed, unless the trial has been cut short from outside and deserves another."""
    if job.stop_signal or job.loss or any(fault.kind == "lost" for fault in job.faults):
        return
    certain = [fault for fault in job.faults if fault.is_certain]
    if job.failure and job.failure.exit and not certain:
        raise AttemptFailed(f"it has failed in its set-up: {describe.ending(job.failure.exit)}")
    if faults := certain or job.faults:
        raise AttemptFailed(f"it has failed in its set-up: {describe.fault(faults[0])}")


def _admit(attempt: Attempt, tried: m.Tried) -> Procedure[None]:
    job = attempt.job
    if tried.written_at > job.restarts.checkpoint_written_at:  # Progress, in a script that may show no steps.
        job.restarts.checkpoint_written_at, job.restarts.retry_budget = tried.written_at, RetryBudget()
    job.restarts.is_on_trial, job.snapshots.stored = False, None
    job.renew_claim(job.next_claim(job.host))
    yield from wait_for_claims(job)
    job.send(job.training(), m.Admit(attempt.number))
