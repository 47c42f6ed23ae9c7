"""Slurm, as far as the coordinator sees it."""

from msgspec.structs import replace

from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator.job import Phase
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.scheduler import JobFacts, NodeFlag

_SILENCE = "slurmctld does not answer"


class Scheduler:
    def __init__(self, world):
        self.flags = {}
        self.reservations = {}
        """When each node's starts."""
        self.released = set()
        self.down_until = 0.0
        self._world = world

    def answer(self, call, role):
        world = self._world
        is_down = world.now < self.down_until
        match call:
            case e.Poll():
                flags = self._poll()
                if not (is_down or role.machine.job.phase is Phase.REJOINING):
                    world.invariants.on_flags_told(role, flags)
                return e.Polled(None, _SILENCE) if is_down else e.Polled(flags)
            case e.QueryJob():
                shape = world.shape
                left = shape.time_limit - world.now if shape.time_limit else None
                facts = JobFacts(left, False, shape.can_requeue, shape.batch_host or None)
                return e.JobQueried(None) if is_down else e.JobQueried(facts, not shape.no_kill)
            case e.ArrangeSpares(demand):
                return e.SparesArranged(None, _SILENCE) if is_down else world.queue.arrange(demand)
            case e.Release(nodes):
                if is_down:
                    return e.Released(nodes, dict.fromkeys(nodes, _SILENCE))
                kept = {name: "it is the batch host" for name in nodes if name == world.shape.batch_host}
                not_held = tuple(name for name in nodes if name in self.released)
                for name in (name for name in nodes if name not in kept):
                    self.released.add(name)
                    world.agents[name].exit()
                return e.Released(nodes, kept, not_held)
        if not is_down:
            world.ending = p.Outcome(75, "Slurm has requeued the job")
        return e.Requeued(_SILENCE if is_down else "")

    def _poll(self):
        """See scheduler/slurm.py."""
        flags, host = dict(self.flags), self._world.shape.batch_host
        for name, start in self.reservations.items():
            left = start - self._world.now
            flag = flags.get(name, NodeFlag("maintenance", "firmware", left > 0))
            flags[name] = replace(flag, starts_in=left)
        if host in flags and flags[host].kind in ("reboot", "maintenance"):
            flags[host] = replace(flags[host], is_on_batch_host=True)
        return flags
