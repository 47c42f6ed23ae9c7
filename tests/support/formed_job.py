"""A coordinator's view of a job that trains, with no agents behind it."""

from torchpass_hpc.wire import messages as m
from torchpass_launcher.coordinator.job import Job, Plan
from torchpass_launcher.coordinator.node import Node
from torchpass_launcher.protocol import messages as p


def job_with(level="live", seats=2, spares=1, **plan):
    names = tuple(f"n{number + 1}" for number in range(seats + spares))
    job = Job(Plan("811", seats, names, **plan), p.Claim(0, "n1", ()), 0.0)
    job.seats = tuple(p.Seat(index, index, 1, seats, seats) for index in range(seats))
    for index, name in enumerate(names):
        standing = p.Standing(coverage=m.Coverage(level, "its reason"))
        node = job.nodes[name] = Node(name, p.Hello(name, p.Contact("", 0, "")), "", standing, 0.0)
        if index < seats:
            node.seat, job.homes[index] = job.seats[index], node
    return job
