"""A coordinator's view of a job that trains, with no agents behind it."""

from torchpass_hpc.wire import messages as m
from torchpass_launcher.coordinator.job import Job, JobSpec, Phase
from torchpass_launcher.coordinator.node import Node
from torchpass_launcher.protocol import messages as p


def job_with(level="live", slots=2, spares=1, **spec):
    names = tuple(f"n{number + 1}" for number in range(slots + spares))
    job = Job(JobSpec("811", slots, names, **spec), p.Claim(0, "n1", ()), 0.0)
    job.phase = Phase.RUNNING
    job.slots = tuple(p.Slot(index, index, 1, slots, slots) for index in range(slots))
    for index, name in enumerate(names):
        agent_status = p.AgentStatus(protection=m.ProtectionReport(level, "its reason"))
        node = job.nodes[name] = Node(name, p.Hello(name, p.Contact("", 0, "")), "", agent_status, 0.0)
        if index < slots:
            node.slot, job.last_nodes[index] = job.slots[index], node
    return job
