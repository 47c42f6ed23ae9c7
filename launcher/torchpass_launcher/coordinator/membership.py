"""Who is in the job: joining, heartbeats, losing a node, and the claims that fence a lost one out.

Each change is a new term, claimed by an exclusive create in the state directory. Of two sides of a broken
network only one can make that claim, and a node that is left out of it stops for good.
"""

from torchpass_hpc.wire import messages as m
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator import health, rendezvous, retention
from torchpass_launcher.coordinator.job import Failure, Fault, Job, Phase
from torchpass_launcher.coordinator.node import Node
from torchpass_launcher.protocol import messages as p

BEATS_PER_TIMEOUT = 10
LEASE = 0.9
"""In heartbeat timeouts, like the next: an agent that is out of contact this long freezes its workers."""
_IN_CONTACT = 0.5
_NEARLY_OVER = 0.2


def join(job: Job, hello: p.Hello) -> bool:
    agent_status = hello.agent_status
    if hello.is_rejoining and (hello.node in job.nodes or hello.node not in job.leadership.members):
        job.actions.append(e.Send(hello.node, p.Fence()))
        return False
    is_stranger = job.spec.nodes is not None and hello.node not in job.places and not hello.spare_job
    is_late = job.phase is not Phase.FORMING and not hello.is_rejoining
    problem = (hello.problem or rendezvous.rank_clash(job, hello)) if is_late else ""
    if is_stranger or hello.node in job.nodes or problem:
        reason = f"{hello.node} cannot join: {problem or 'the job does not expect it'}"
        job.warn("node_refused", reason)
        job.actions.append(e.Send(hello.node, p.End(2, reason)))
        return False
    node = job.nodes[hello.node] = Node(hello.node, hello, hello.contact.host, agent_status, job.now)
    node.answered_at = job.leadership.real_time
    node.has_workers, node.has_left = agent_status.has_workers, agent_status.has_left
    node.is_quarantined = agent_status.is_quarantined
    node.terminated = (hello.leaving_on, job.now) if hello.leaving_on else None
    health.take_report(job, node, hello.health)
    job.problem = job.problem or hello.problem
    job.attempt = max(job.attempt, agent_status.attempt)
    job.generation = max(job.generation, agent_status.generation)
    job.restarts.count = max(job.restarts.count, agent_status.restarts)
    if is_late:
        job.welcome(node)
    if is_late and hello.spare_job:
        reason = f"{node.name} has joined as a spare, in job {hello.spare_job.id}"
        log = f"{job.spec.state_dir}/{node.name}.log"
        job.log(
            "spare_joined", f"{reason}; its output is in {log}", node=node.name, spare_job=hello.spare_job.id
        )
    elif is_late:
        job.log("spare_joined", f"{node.name} has joined as a spare", node=node.name)
    # Any of its own addresses takes a node to itself. Only another node shows which one is of use.
    if node.name != job.host:
        job.host_address = hello.contact.dialled
    if job.host in job.nodes and job.host_address:
        job.nodes[job.host].host = job.host_address
    return True


def take_agent_status(job: Job, node: Node, agent_status: p.AgentStatus) -> None:
    node.agent_status = agent_status
    job.has_trained |= agent_status.has_trained
    job.uses_library |= agent_status.protection.level != "absent" and not agent_status.protection.is_guess
    if agent_status.pin != node.pin:
        node.pin = agent_status.pin
        retention.take_pin(job, node, agent_status.pin)
    if agent_status.retains != node.retains:
        retention.take_retained(job, node)
    # A predecessor's order may be carried out after the hello.
    node.is_quarantined |= agent_status.is_quarantined
    if (fault := agent_status.mismatch) and not job.mismatch:
        job.mismatch = (
            f"rank {fault.rank} on {node.name} did not come out as before the recovery: {fault.text}"
        )
        job.faults.append(Fault(node.name, fault.rank, fault.kind, fault.text))
        if job.phase is not Phase.REJOINING:
            job.renew_claim(job.next_claim(job.host))
    if not node.slot:
        return
    if agent_status.setup_seconds is not None:
        _note_set_up(job, node.slot, agent_status.setup_seconds)
    if agent_status.protection.level == "refused":
        job.is_news("refused")
        job.warn_once("unprotected", f"not protected: {agent_status.protection.reason}")
    if agent_status.snapshots_are_stale:
        job.snapshots.stale_slots.add(node.slot.index)
    else:
        job.snapshots.stale_slots.discard(node.slot.index)
    if agent_status.replica_signature is not None and agent_status.slot == node.slot:
        signatures = job.snapshots.replica_signatures
        earlier, signatures[node.slot.index] = signatures.get(node.slot.index), agent_status.replica_signature
        if earlier not in (None, agent_status.replica_signature) and earlier not in signatures.values():
            job.snapshots.have_groups_changed = True
    for ended in agent_status.exits:
        if not ended.status:
            job.first_finish = job.first_finish or (None if job.failure else (ended.rank, job.now))
        elif not job.failure:
            job.failure = Failure(
                node.name, ended, is_secondary=any(fault.is_certain for fault in job.faults)
            )
    if len(agent_status.exits) == node.slot.nproc:
        job.unfinished.discard(node.name)


def _note_set_up(job: Job, slot: p.Slot, seconds: float) -> None:
    job.setup.seconds = max(job.setup.seconds, seconds)
    job.setup.complete_slots.add(slot.index)
    if len(job.setup.complete_slots) == len(job.slots) and not job.setup.is_complete:
        job.setup.is_complete = True
        job.actions.append(e.RecordSetUp())


def take_heartbeat(job: Job, node: Node, heartbeat: p.Heartbeat) -> None:
    """`job.now` leaves out the time in which the coordinator did not run. Its own node's beats show it."""
    gap = heartbeat.sent_at - node.heartbeat.sent_at if node.heartbeat and node.name == job.host else 0.0
    if gap > LEASE * job.settings.heartbeat.timeout and job.phase.knows_holders:
        job.leadership.was_suspended = True
        job.renew_claim(job.next_claim(job.host))
    node.heartbeat, node.answered_at = heartbeat, max(node.answered_at, heartbeat.echoed_at)
    job.echo(node)


def note_loop_end(job: Job, node: Node, loop: int) -> None:
    arrived = job.loop_ends.setdefault(loop, set())
    arrived.add(node.name)
    if len(arrived) == job.spec.slots:
        job.loop_ends.clear()
        job.send(job.training(), m.LoopEnded(loop))


def check_silence(job: Job) -> None:
    """A coordinator that hears no majority may be the one that is cut off, so it gives up nobody."""
    timeout, present = job.settings.heartbeat.timeout, job.present()
    silences = sorted(job.now - node.heard_at for node in present)
    of_majority = silences[len(silences) // 2] if silences and job.phase is not Phase.FORMING else 0.0
    job.leadership.lease = max(0.0, LEASE * timeout - of_majority)
    for node in present:
        if job.now - node.heard_at > timeout:
            if of_majority > _IN_CONTACT * timeout:
                job.leadership.is_lost = True
                return
            lose(job, node, f"it has been silent for {timeout:g} s")


def renew_own_lease(job: Job) -> None:
    """To hear a majority is not enough for the coordinator's own node: they leave if they do not hear it."""
    _note_doubt(job)
    answers = sorted((node.answered_at for node in job.present()), reverse=True)
    has_members = answers and job.phase is not Phase.FORMING
    of_majority = answers[len(answers) // 2] if has_members else job.leadership.real_time
    job.leadership.own_lease_ends = of_majority + LEASE * job.settings.heartbeat.timeout


def take_hang_up(job: Job, node: Node) -> None:
    """After the coordinator's own silence that node may live, and have left for an election."""
    leadership, timeout = job.leadership, job.settings.heartbeat.timeout
    _note_doubt(job)
    is_in_doubt = node.answered_at + LEASE * timeout <= leadership.real_time < leadership.doubted_until
    if is_in_doubt and not (node.is_gone or node.is_being_released):
        leadership.is_lost = True
    else:
        lose(job, node, "its agent has gone")


def _note_doubt(job: Job) -> None:
    leadership, timeout = job.leadership, job.settings.heartbeat.timeout
    is_nearly_over = leadership.real_time > leadership.own_lease_ends - _NEARLY_OVER * timeout
    if is_nearly_over and job.phase is not Phase.FORMING:
        leadership.doubted_until = leadership.real_time + _IN_CONTACT * timeout


def out_of_contact(job: Job) -> list[Node]:
    since = job.now - _IN_CONTACT * job.settings.heartbeat.timeout
    return [node for node in job.nodes.values() if node.heard_at < since and not node.is_gone]


def lose(job: Job, node: Node, cause: str) -> None:
    if node.is_gone:
        return
    job.send([node], p.Fence())
    node.is_gone, node.heard_at = True, job.now
    # A successor names the holders of empty slots once it has heard from all that are left.
    if not (node.is_being_released or (job.phase is Phase.REJOINING and node.agent_status.slot)):
        job.lose_slot(node.name, node.slot, cause)
    node.slot = None
    job.answer(node, 1, f"{node.name} is lost: {cause}")


def renew_claim(job: Job) -> None:
    if not job.phase.knows_holders:
        return
    members = {node.name for node in job.present()}
    if members != job.leadership.members or job.slot_holders() != job.leadership.holders:
        job.renew_claim(job.next_claim(job.host))
