"""A coordinator whose node has stood still, or been cut off, may have been replaced meanwhile."""

import pytest

from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator.job import JobSpec
from torchpass_launcher.coordinator.machine import Coordinator
from torchpass_launcher.protocol import messages as p

NODES = ("n1", "n2", "n3")
SLOT = p.Slot(0, 0, 1, 1, 1)


@pytest.fixture
def handle():
    """Feeds events to the coordinator on n1, in term 1, whose clock stands at `now`."""
    coordinator = Coordinator(JobSpec("job", 1, NODES), p.Claim(1, "n1", (), 1, NODES, (SLOT,), ("n1",)), 0.0)

    def handle(*events, now=0.0, slept=0.0):
        return [action for event in events for action in coordinator.handle(event, now, slept)]

    for node in NODES:
        agent_status = p.AgentStatus(SLOT if node == "n1" else None, generation=2, is_settled=True)
        handle(
            e.Joined(
                p.Hello(node, p.Contact("host", 1, "host"), agent_status=agent_status, is_rejoining=True)
            )
        )
    handle(e.Tick(), heartbeat(0.0))
    return handle


def heartbeat(sent_at):
    return e.Heard("n1", p.Heartbeat(sent_at))


def terms(actions):
    return [action.claim.term for action in actions if isinstance(action, e.Claim)]


def leases(actions):
    return [action.message.lease for action in actions if isinstance(action, e.Send)]


def test_its_workers_get_no_lease_until_it_has_won_another_term(handle):
    assert leases(handle(heartbeat(1.0))) == [9.0]
    woken = handle(heartbeat(60.0), heartbeat(61.0))
    assert (terms(woken), leases(woken)) == ([2], [0.0, 0.0])
    handle(e.Claimed(True))
    assert leases(handle(heartbeat(62.0))) == [9.0]


def test_it_claims_a_term_only_once_the_one_before_is_its_own(handle):
    assert terms(handle(heartbeat(60.0), e.Disconnected("n2"), e.Disconnected("n3"))) == [2]
    assert terms(handle(e.Claimed(True))) == [3]
    assert handle(e.Claimed(False)) == [e.StepDown()]


def beats_of_all(echoed_at):
    return [e.Heard(node, p.Heartbeat(1.0, echoed_at=echoed_at)) for node in NODES]


@pytest.mark.parametrize(("now", "slept"), [(8.5, 0.0), (1.0, 7.5)], ids=["echoes lost", "stalled"])
def test_its_own_lease_runs_from_the_last_echo_that_a_majority_has_got(handle, now, slept):
    handle(*beats_of_all(echoed_at=0.0), e.Tick(), now=now, slept=slept)
    assert leases(handle(heartbeat(2.0), now=now, slept=slept)) == [0.5]
    handle(*beats_of_all(echoed_at=8.5), e.Tick(), now=now, slept=slept)
    assert leases(handle(heartbeat(2.0), now=now, slept=slept)) == [9.0]


def test_one_that_has_just_stalled_leaves_a_hang_up_to_the_election(handle):
    assert handle(e.Disconnected("n3"), now=1.0, slept=8.4) == [e.StepDown()]


@pytest.mark.parametrize(("now", "stands_down"), [(9.9, True), (15.0, False)])
def test_so_does_one_that_was_cut_off_until_it_has_been_back_for_a_while(handle, now, stands_down):
    handle(*beats_of_all(echoed_at=0.0), e.Tick(), now=9.5)
    handle(*beats_of_all(echoed_at=9.5)[:2], e.Tick(), now=9.8)
    actions = handle(e.Disconnected("n3"), now=now)
    assert (actions == [e.StepDown()], terms(actions)) == (stands_down, [] if stands_down else [2])


def test_a_node_that_has_had_an_echo_since_has_not_left_for_an_election(handle):
    handle(e.Tick(), now=8.0)
    handle(*beats_of_all(echoed_at=8.0), now=8.5)
    assert terms(handle(e.Disconnected("n3"), now=9.5)) == [2]
