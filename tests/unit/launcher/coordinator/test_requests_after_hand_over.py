"""A request may reach a new coordinator before the agents do, and a failure may miss the old one."""

from torchpass_hpc.wire import messages as m
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator.job import JobSpec
from torchpass_launcher.coordinator.machine import Coordinator
from torchpass_launcher.protocol import messages as p

PLAN = JobSpec("job", 1, ("n1", "n2"))
SLOT = p.Slot(0, 0, 1, 1, 1)
CLAIM = p.Claim(1, "n2", (), 1, ("n1", "n2"), (SLOT,), ("n2",))


def rejoin(node, slot=None):
    agent_status = p.AgentStatus(slot, generation=2, is_settled=True)
    return e.Joined(p.Hello(node, p.Contact("host", 1, "host"), agent_status=agent_status, is_rejoining=True))


def answers_to(coordinator, now, *events):
    actions = [action for event in events for action in coordinator.handle(event, now)]
    return [action.outcome for action in actions if isinstance(action, e.Answer)]


def test_a_request_waits_for_its_node_and_for_the_spare():
    coordinator = Coordinator(PLAN, CLAIM, 0.0)
    request = e.Requested(0, p.Migrate("n2", "n1"))

    events = (request, e.Tick(), rejoin("n2", SLOT), e.Tick(), rejoin("n1"), e.Tick())

    assert answers_to(coordinator, 0.0, *events) == []
    assert coordinator.job.nodes["n2"].request == request


def test_a_bad_request_is_refused_once_the_agents_have_had_their_time():
    claim = p.Claim(1, "n2", (), 1, ("n1", "n2", "n3"), (SLOT,), ("n2",))
    coordinator = Coordinator(JobSpec("job", 1, claim.members), claim, 0.0)
    answers_to(coordinator, 0.0, e.Requested(0, p.Migrate("n9", None)), rejoin("n2", SLOT), rejoin("n3"))

    answers = answers_to(coordinator, PLAN.settings.heartbeat.timeout, e.Tick(), e.Claimed(True), e.Tick())

    assert answers == [p.Outcome(2, "n9 holds no ranks of job job. Name one of n2.")]


def test_a_failure_during_the_hand_over_is_taken_for_what_it_is():
    coordinator, settled = Coordinator(PLAN, CLAIM, 0.0), p.AgentStatus(SLOT, generation=2, is_settled=True)
    status = p.AgentStatus(SLOT, generation=2, faults=settled.faults_with(m.Fault(0, "killed", "by SIGKILL")))
    failed = e.Joined(p.Hello("n2", p.Contact("host", 1, "host"), agent_status=status, is_rejoining=True))

    answers_to(coordinator, 0.0, failed, rejoin("n1"), e.Tick())

    assert [(each.node, each.kind) for each in coordinator.job.faults] == [("n2", "killed")]
