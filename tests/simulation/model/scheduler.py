"""Slurm, as far as the coordinator sees it."""

from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator.job import Phase
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.scheduler import JobFacts

_SILENCE = "slurmctld does not answer"


class Scheduler:
    def __init__(self, world):
        self.flags = {}
        self.down_until = 0.0
        self._world = world

    def answer(self, call, role):
        world = self._world
        is_down = world.now < self.down_until
        match call:
            case e.Poll():
                if not (is_down or role.machine.job.phase is Phase.REJOINING):
                    world.invariants.on_flags_told(role, self.flags)
                return e.Polled(None, _SILENCE) if is_down else e.Polled(dict(self.flags))
            case e.QueryJob():
                left = world.shape.time_limit - world.now if world.shape.time_limit else None
                return e.JobQueried(None if is_down else JobFacts(left, False, world.shape.can_requeue, None))
            case e.ArrangeSpares(demand):
                return e.SparesArranged(None, _SILENCE) if is_down else world.queue.arrange(demand)
            case e.Release(nodes):
                for name in () if is_down else nodes:
                    world.agents[name].exit()
                return e.Released(nodes, dict.fromkeys(nodes, _SILENCE) if is_down else {})
        if not is_down:
            world.ending = p.Outcome(75, "Slurm has requeued the job")
        return e.Requeued(_SILENCE if is_down else "")
