"""Runs the real state machine, and carries out its actions. See agent/leader/host.py."""

from collections import deque

from simulation.model.network import HANG_UP
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.coordinator.election import addressed
from torchpass_launcher.coordinator.machine import Coordinator
from torchpass_launcher.protocol import messages as p


class Role:
    def __init__(self, world, claim):
        self.name = claim.node
        self.since = claim.since
        self.machine = Coordinator(world.spec, claim, 0.0)
        self.is_over = False
        self.tickets = set()
        self._world = world
        self._began = world.now
        self._links = {}
        self._taints = {}
        self._newcomer = None
        self._claims = deque()
        self._poll_at = 0.0
        self._final_message = None

    def tick(self):
        if self._world.now >= self._poll_at:
            self._poll_at = self._world.now + self._world.settings.slurm.poll_interval
            self._ask(e.Poll())
        self.handle(e.Tick())

    def receive(self, link, message):
        if isinstance(message, p.Hello):
            self._greet(link, message)
        elif self._links.get(link.name) is link:
            if (
                isinstance(message, p.Health)
                and message.taint
                and message.taint != self._taints.get(link.name)
            ):
                self._taints[link.name] = message.taint
                self._world.invariants.on_taint_told(self, message.taint.trusted)
            self.handle(e.Disconnected(link.name) if message is HANG_UP else e.Heard(link.name, message))

    def close(self):
        self.is_over = True
        for link in self._links.values():
            link.down.send(self._final_message_to(link.name))
        self._links = {}

    def handle(self, event):
        world = self._world
        if self.is_over:
            return
        for action in self.machine.handle(event, world.now - self._began):
            if isinstance(action, e.Send) and isinstance(action.message, p.Heartbeat):
                world.agents[action.node].take_echo(action.message)
            else:
                world.transcript.add(self.name, action)
                world.invariants.on_action(self, action)
                self._carry_out(action)

    def _final_message_to(self, name):
        return (
            addressed(self._final_message, name) if isinstance(self._final_message, p.HandOver) else HANG_UP
        )

    def _greet(self, link, hello):
        nodes = self.machine.job.nodes
        is_known, self._newcomer = hello.node in nodes, link
        self.handle(e.Joined(hello))
        self._newcomer = None
        if self.is_over or is_known or hello.node not in nodes:
            link.down.send(self._final_message_to(hello.node))
        else:
            self._links[hello.node] = link
            self.handle(e.Heard(hello.node, p.Heartbeat(self._world.now)))

    def _carry_out(self, action):
        world = self._world
        match action:
            case e.Send(node, message):
                is_newcomer = self._newcomer and self._newcomer.name == node
                if link := self._newcomer if is_newcomer else self._links.get(node):
                    link.down.send(message)
            case e.Poll() | e.Release() | e.QueryJob() | e.ArrangeSpares() | e.Requeue():
                self._ask(action)
            case e.Claim(claim):
                self._claims.append(claim)
                world.after(world.delay(world.shape.disk_delay), self._publish)
            case e.Answer(ticket):
                self.tickets.remove(ticket)
            case e.Resign(order):
                self._final_message = order if world.claim(order.claim) else None
                self.close()
            case e.StepDown():
                self.close()
            case e.Finish(outcome):
                world.ending = outcome
                self.close()

    def _publish(self):
        if self._world.agents[self.name].is_alive:
            self.handle(e.Claimed(self._world.claim(self._claims.popleft())))

    def _ask(self, call):
        def answer():
            if not self.is_over:
                self.handle(self._world.scheduler.answer(call, self))

        self._world.after(self._world.delay(0.2), answer)
