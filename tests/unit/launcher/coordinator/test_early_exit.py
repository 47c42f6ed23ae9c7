"""A rank's connections close before its process ends, so its peers may be heard to fail first."""

import pytest

from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator.job import JobSpec
from torchpass_launcher.coordinator.machine import Coordinator
from torchpass_launcher.protocol import messages as p

NODES = ("n1", "n2")


def exit_of(rank, status):
    return e.Heard(NODES[rank], p.AgentStatus(exits=(p.Exit(rank, status),)))


@pytest.fixture
def coordinator():
    coordinator = Coordinator(JobSpec("job", 2, NODES), p.Claim(0, "n1", ()), 0.0)
    for node in NODES:
        coordinator.handle(e.Joined(p.Hello(node, p.Contact("host", 1, "host"))), 0.0)
    coordinator.handle(e.Heard("n1", p.StoreOpened(coordinator.job.attempt, 2)), 0.0)
    return coordinator


def outcome_after(coordinator, now, *events):
    stopped = [e.Heard(node, p.WorkersStopped(0)) for node in NODES]
    actions = [action for event in (*events, *stopped) for action in coordinator.handle(event, now)]
    (finish,) = (action for action in actions if isinstance(action, e.Finish))
    return finish.outcome


@pytest.mark.parametrize("order", [1, -1])
def test_a_rank_that_exits_0_is_named_whichever_exit_is_heard_first(coordinator, order):
    outcome = outcome_after(coordinator, 0.0, *[exit_of(1, 0), exit_of(0, 1)][::order])

    assert outcome.status == 1
    assert outcome.reason.startswith("the script failed: rank 0 exited with status 1 on n1, ")
    assert "rank 1 had exited with status 0" in outcome.reason


def test_a_failure_does_not_wait_long_for_other_exits(coordinator):
    coordinator.handle(exit_of(0, 1), 0.0)

    outcome = outcome_after(coordinator, 2.0, e.Tick(), e.Claimed(True))

    assert outcome == p.Outcome(1, "the script failed: rank 0 exited with status 1 on n1")
