"""Spare jobs, which start some time after they are submitted. See scheduler/spare_jobs.py."""

from simulation.model.agent import Agent
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.protocol.scheduler import SpareJob, SparesReport


class Queue:
    def __init__(self, world):
        self.jobs = {}
        """Those that have not been cancelled: the agent of each, or None while it is pending."""
        self.submitted = 0
        self._joined = set()
        self._world = world

    def arrange(self, demand):
        world = self._world
        if world.claims[-1].term > demand.term:
            return e.SparesArranged(None)
        listed = [name for name, agent in self.jobs.items() if not (agent and self._has_ended(agent))]
        coming = [name for name in listed if name not in (*demand.present, *self._joined)][: demand.wanted]
        self._joined.update(demand.present)
        for name in sorted(self.jobs.keys() - {*demand.present, *coming}):
            if agent := self.jobs.pop(name):
                assert not agent.supervisor.running() or agent.name not in world.claims[-1].members, (
                    f"the job of {agent.name} is cancelled under its ranks"
                )
                if world.network.reaches(agent.name, world.claims[-1].node):
                    agent.exit()
        new = ""
        if len(coming) < demand.wanted and demand.may_submit:
            self.submitted += 1
            is_excused = self.submitted <= 2 + 2 * len(world.faults) or "partition" in world.faults
            assert is_excused, "spare jobs are submitted for no reason"
            self.jobs[new := str(self.submitted)] = None
            world.after(world.delay(world.shape.queue_time), self._start, new)
        return e.SparesArranged(SparesReport((*coming, *filter(None, [new])), new))

    def _has_ended(self, agent):
        """Slurm is slow to notice a dead node."""
        return (agent.is_fenced or not agent.is_alive) and agent.name not in self._world.network.down

    def _start(self, job_id):
        world = self._world
        if job_id in self.jobs:
            name = f"n{len(world.agents) + 1}"
            agent = self.jobs[job_id] = world.agents[name] = Agent(world, name, SpareJob(job_id, name))
            agent.follow(world.claims[-1])
            world.after(world.delay(1.0), agent.pulse)
