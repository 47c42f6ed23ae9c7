"""A spare job's agent that has lost the coordinator finds out whether the job itself is over."""

import asyncio
from types import SimpleNamespace

from torchpass_launcher.config.settings import Settings, SlurmSettings
from torchpass_launcher.protocol.scheduler import SpareJob
from torchpass_launcher.scheduler import spare_jobs

ASSIGNMENT = SimpleNamespace(
    spare_job=SpareJob("7", "n9"), settings=Settings(slurm=SlurmSettings(poll_interval=0.01))
)


def slurm_says(monkeypatch, *stages):
    left = list(stages)
    scheduler = SimpleNamespace(facts=lambda: SimpleNamespace(stage=left.pop(0) if left else stages[-1]))
    monkeypatch.setattr(spare_jobs, "choose_scheduler", lambda _: scheduler)
    return left


def test_an_election_is_given_up_when_slurm_learns_of_the_jobs_end_late(monkeypatch):
    unsaid = slurm_says(monkeypatch, "running", "running", "cancelled")
    assert asyncio.run(spare_jobs.unless_left_behind(ASSIGNMENT, asyncio.Event().wait())) is None
    assert not unsaid


def test_an_election_of_a_running_job_is_seen_through(monkeypatch):
    slurm_says(monkeypatch, "running")
    assert asyncio.run(spare_jobs.unless_left_behind(ASSIGNMENT, asyncio.sleep(0.05, "won"))) == "won"
