"""The table of the job's phases."""

import itertools

import pytest

from torchpass_launcher.coordinator.job import TRANSITIONS, Job, JobSpec, Phase
from torchpass_launcher.protocol import messages as p

FIRST = {Phase.FORMING, Phase.REJOINING}


def new_job(slots=()):
    return Job(JobSpec("job", 1, ("n1",)), p.Claim(0, "n1", (), slots=slots), 0.0)


def test_only_a_successor_begins_by_rejoining():
    assert new_job().phase is Phase.FORMING
    assert new_job((p.Slot(0, 0, 1, 1, 1),)).phase is Phase.REJOINING


def test_every_later_phase_can_be_entered_and_no_first_one():
    assert set().union(*TRANSITIONS.values()) == set(Phase) - FIRST
    assert {phase for phase in Phase if not phase.knows_holders} == FIRST


@pytest.mark.parametrize("phase", sorted(set(Phase) - FIRST, key=str))
def test_a_commit_a_fault_or_a_failed_script_may_come_in_any_later_phase(phase):
    assert TRANSITIONS[phase] >= {Phase.RUNNING, Phase.RECOVERING, Phase.STARTING}
    assert phase.needs_start == (phase is not Phase.RUNNING)


def test_only_a_running_job_is_restarted_by_announcement():
    assert [phase for phase in Phase if Phase.RESTARTING in TRANSITIONS[phase]] == [Phase.RUNNING]


def test_a_job_takes_the_transitions_in_the_table_and_no_others():
    for before, after in itertools.product(Phase, repeat=2):
        job = new_job()
        job.phase = before
        if after in TRANSITIONS[before]:
            job.enter(after)
            assert job.phase is after
        else:
            with pytest.raises(AssertionError, match=f"from {before.name} to {after.name}"):
                job.enter(after)
