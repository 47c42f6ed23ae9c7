"""How many spares the coordinator asks the queue for, and when."""

import pytest

from torchpass_hpc.wire import messages as m
from torchpass_launcher.config.settings import Settings, SlurmSettings, SparesSettings
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator.job import JobSpec
from torchpass_launcher.coordinator.machine import Coordinator
from torchpass_launcher.launch import spare_job
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.scheduler import NodeFlag, SchedulerError, SpareJob, SparesReport
from torchpass_launcher.scheduler import commands

DRAIN = NodeFlag("drain")


class Successor:
    """Has just taken over a job that trains on the first `slots` of its nodes, all of which keep beating."""

    def __init__(self, nodes, slots=1, cap=None, model=""):
        names = tuple(f"n{number + 1}" for number in range(nodes))
        self._slots = tuple(p.Slot(index, index, 1, slots, slots) for index in range(slots))
        settings = Settings(SlurmSettings(release_drained=False), SparesSettings(max=cap, partition="spare"))
        claim = p.Claim(1, "n1", (), 1, names, self._slots, names[:slots])
        self.coordinator = Coordinator(JobSpec("1", slots, names, settings, has_queue=True), claim, 0.0)
        self.now, self.actions = 0.0, []
        for index, name in enumerate(names):
            slot = self._slots[index] if index < slots else None
            agent_status = p.AgentStatus(
                slot, generation=2, is_settled=True, protection=m.ProtectionReport("live")
            )
            self.join(name, model, agent_status=agent_status, is_rejoining=True)

    def join(self, name, model="", **fields):
        self.handle(
            e.Joined(p.Hello(name, p.Contact("host", 1, "host"), health=p.Health(model=model), **fields))
        )

    def handle(self, event):
        actions = self.coordinator.handle(event, self.now)
        self.actions += actions
        for action in actions:
            if isinstance(action, e.Claim):
                self.handle(e.Claimed(True))

    def demand(self, seconds_later=0):
        """What the next tick asks for, if anything."""
        self.now, seen = self.now + seconds_later, len(self.actions)
        for node in self.coordinator.job.present():
            self.handle(e.Heard(node.name, p.Heartbeat(0.0)))
        self.handle(e.Tick())
        return next((each.demand for each in self.actions[seen:] if isinstance(each, e.ArrangeSpares)), None)

    def demand_after_poll(self, **flags):
        self.handle(e.Polled(flags))
        return self.demand()

    def logged(self, event):
        return [each.reason for each in self.actions if isinstance(each, e.Log) and each.event == event]


def test_a_successor_does_not_take_a_drained_node_for_a_spare():
    job = Successor(2)
    assert job.demand() is None and e.Poll() in job.actions
    assert job.demand_after_poll(n2=DRAIN).wanted == 1


def test_a_job_keeps_as_many_spares_as_it_began_with_and_at_least_one():
    assert Successor(1).demand_after_poll().wanted == 1
    assert Successor(3).demand_after_poll().wanted == 0
    assert Successor(3).demand_after_poll(n2=DRAIN, n3=DRAIN).wanted == 2


def test_each_leaver_gets_a_spare_within_the_sites_cap():
    flags = dict.fromkeys(["n1", "n2", "n3"], DRAIN)
    assert Successor(3, slots=3).demand_after_poll(**flags).wanted == 3
    assert Successor(3, slots=3, cap=2).demand_after_poll(**flags).wanted == 2


def test_spare_jobs_that_come_to_nothing_are_tried_more_and_more_rarely():
    job, times = Successor(1), []
    demand = job.demand_after_poll()
    while job.now < 400:
        if demand and demand.may_submit:
            times.append(job.now)
        if demand:
            new = str(len(times)) if demand.may_submit else ""
            job.handle(e.SparesArranged(SparesReport(coming=(new,) if new else (), submitted=new)))
        demand = job.demand(10)
    assert times == [0, 10, 50, 130, 290]
    assert len(job.logged("spare_job_failed")) == 5


def test_the_role_is_not_handed_over_while_a_submission_may_be_unrecorded():
    job = Successor(2)
    assert job.demand_after_poll(n2=DRAIN).wanted == 1
    state = job.coordinator.job
    state.host, state.nodes["n2"].has_left = "n2", True
    job.demand()
    assert not job.coordinator.has_ended

    job.handle(e.SparesArranged(SparesReport(("7",), submitted="7")))
    job.demand()

    assert job.logged("spare_requested") and any(isinstance(each, e.Resign) for each in job.actions)


def test_a_spare_with_another_gpu_model_goes_back_and_its_node_is_shunned():
    job = Successor(1, model="H100")
    job.demand_after_poll()
    job.handle(e.SparesArranged(SparesReport(("7",), submitted="7")))
    job.join("n9", "A100", spare_job=SpareJob("7", "n9"))

    assert job.demand() is None  # The new term comes first.
    demand = job.demand()

    assert (demand.present, demand.wanted, demand.quarantined) == ((), 1, ("n9",))
    assert e.Send("n9", p.End(0)) in job.actions


def test_a_spare_job_goes_back_once_the_jobs_own_spare_is_in_service_again():
    job = Successor(2)
    job.demand_after_poll(n2=DRAIN)
    job.handle(e.SparesArranged(SparesReport(("7",), submitted="7")))
    job.join("n9", spare_job=SpareJob("7", "n9"))
    assert job.demand().present == ("7",)
    job.handle(e.SparesArranged(SparesReport(())))

    assert job.demand_after_poll() is None
    demand = job.demand()

    assert (demand.present, demand.wanted, demand.quarantined) == ((), 0, ())
    assert e.Send("n9", p.End(0)) in job.actions


def test_a_request_to_migrate_waits_no_longer_than_a_failure_would():
    job = Successor(1)
    job.demand_after_poll()
    job.handle(e.Requested(0, p.Migrate("n1", None)))

    def answers(seconds_later):
        job.demand(seconds_later)
        return [each.outcome.status for each in job.actions if isinstance(each, e.Answer)]

    assert (answers(299), answers(2)) == ([], [1])


@pytest.mark.parametrize(("error", "is_over"), [("Invalid job id specified", True), ("timed out", False)])
def test_a_job_that_slurm_has_forgotten_is_over_for_its_spares(error, is_over, mocker):
    mocker.patch.object(commands, "table", side_effect=SchedulerError(f"squeue failed: {error}"))
    assert spare_job._is_over(mocker.Mock(outcome=lambda: None), mocker.Mock()) == is_over
