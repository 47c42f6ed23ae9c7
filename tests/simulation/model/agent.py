"""Follows one coordinator after another. See agent/agent.py, heartbeat.py and election.py."""

from collections import deque

from simulation.model.health import Watcher
from simulation.model.network import HANG_UP, Link
from simulation.model.role import Role
from simulation.model.supervisor import WorkerSupervisor
from torchpass_hpc.wire import messages as m
from torchpass_launcher.coordinator import election, membership
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.protocol import messages as p

_DIAL_TIME = 3.0
_STOP_SIGNALS = (15,)


class Agent:
    def __init__(self, world, name, spare_job=None):
        self.name = name
        self.spare_job = spare_job
        self.supervisor = WorkerSupervisor(world, name, self.report)
        self.watcher = Watcher(world, self.supervisor, self.report)
        self.role = None
        self.is_alive = True
        self.is_fenced = False
        self.replies = deque(maxlen=8)
        self._world = world
        self._timeout = world.settings.heartbeat.timeout
        self._claim = None
        self._link = None
        self._dialling_since = None
        self._election = None
        self._has_joined = False
        self._leaving_on = 0
        self._unsent = []
        self._unanswered = 0
        self._echoed_at = 0.0
        self._heard_at = world.now
        self._lease_ends = world.now + membership.LEASE * self._timeout

    def follow(self, claim):
        if self._claim and claim.since != self._claim.since:
            self._heard_at = self._world.now
        self._claim, self._election, self._dialling_since = claim, None, self._world.now
        if claim.node == self.name and not (self.role and not self.role.is_over):
            self.role = Role(self._world, claim)
        self._dial()

    def pulse(self):
        """Once a heartbeat."""
        if not self.is_alive or self.is_fenced:
            return
        world, supervisor = self._world, self.supervisor
        world.after(self._timeout / membership.BEATS_PER_TIMEOUT, self.pulse)
        supervisor.is_frozen = supervisor.is_frozen or world.now > self._lease_ends
        if self._link:
            self._heartbeat()
        elif self._election:
            self._count_votes()
        else:
            self._dial()
        if self.role and not self.role.is_over:
            self.role.tick()
        if not supervisor.is_frozen:
            for worker in supervisor.running():
                worker.turn()

    def report(self, message):
        if isinstance(message, m.Reply):
            self.replies.append(message)
        if self._link:
            self._link.up.send(message)
        elif not isinstance(message, (p.AgentStatus, p.Health)):
            self._unsent.append(message)

    def take_signal(self, signum):
        if self.spare_job and signum in _STOP_SIGNALS:
            self.exit()
            return
        self._leaving_on = signum if signum in _STOP_SIGNALS else self._leaving_on
        self.report(p.Signalled(signum))

    def receive(self, message):
        if message is HANG_UP:
            self._hang_up()
            self._elect()
        elif isinstance(message, p.HandOver):
            self._hang_up()
            self.follow(message.claim)
        elif isinstance(message, p.Fence):
            self._stay_fenced()
        elif isinstance(message, p.End):
            self.exit()
        elif isinstance(message, (p.ConfirmFinding, p.CheckGpus)):
            self.watcher.take(message)
        else:
            self.supervisor.take(message)

    def take_echo(self, heartbeat):
        self._heard_at, self._unanswered = self._world.now, 0
        self._echoed_at = heartbeat.echoed_at
        self._lease_ends = max(self._lease_ends, heartbeat.sent_at + heartbeat.lease)
        self.supervisor.is_frozen = self.supervisor.is_frozen and self._lease_ends <= self._world.now

    def exit(self):
        self.is_alive = False
        self._hang_up()
        self.supervisor.kill_all()
        if self.role:
            self.role.close()

    def _heartbeat(self):
        role = self._link.role
        self._unanswered += 1
        if self._unanswered >= membership.BEATS_PER_TIMEOUT:
            self.receive(HANG_UP)
        elif self._world.network.reaches(self.name, role.name):
            role.handle(e.Heard(self.name, p.Heartbeat(self._world.now, echoed_at=self._echoed_at)))

    def _hang_up(self):
        if self._link:
            self._link.up.send(HANG_UP)
            self._link.down.is_open, self._link = False, None

    def _stay_fenced(self):
        self.is_fenced = True
        self._hang_up()
        self.supervisor.kill_all()

    def _probe(self, name):
        if not self._world.network.reaches(self.name, name):
            return "silent"
        return "reached" if self._world.agents[name].is_alive else "gone"

    def _dial(self):
        host, waited = self._world.agents[self._claim.node], self._world.now - self._dialling_since
        probe = self._probe(host.name)
        if probe == "reached" and host.role and not host.role.is_over:
            self._link, self._unanswered, self._echoed_at = Link(self._world, self, host.role), 0, 0.0
            switch = self._world.shape.switches[int(self.name[1:]) - 1 :][:1]
            hello = p.Hello(
                self.name,
                p.Contact(self.name, 1, host.name),
                nproc=self._world.shape.nproc,
                max_restarts=self._world.shape.max_restarts,
                stop_signals=_STOP_SIGNALS,
                agent_status=self.supervisor.agent_status,
                is_rejoining=self._has_joined,
                leaving_on=self._leaving_on,
                switches=("top", switch),
                block=switch if self._world.shape.has_blocks else "",
                health=self.watcher.latest,
                spare_job=self.spare_job,
                has_budget=bool(self._world.shape.budget),
            )
            for message in (hello, *self._unsent):
                self._link.up.send(message)
            self._has_joined, self._unsent = True, []
        elif probe == "gone" or (waited >= _DIAL_TIME and self._world.now > self._heard_at + self._timeout):
            self._elect()

    def _elect(self):
        world = self._world
        latest = world.claims[-1]
        if self.name not in latest.members and latest.slots:
            self._stay_fenced()
        elif latest.since != self._claim.since:
            self.follow(latest)
        elif not latest.slots:
            self.exit()
        else:
            self._election = (latest, world.now, {latest.node: self._probe(latest.node)})
            self._count_votes()

    def _count_votes(self):
        world, (last, began, probes) = self._world, self._election
        term = last.term + 1
        if len(world.claims) == term:
            votes = world.votes.setdefault(term, {})
            if votes.get(self.name) in probes and round(world.now - began + 1) % self._timeout == 0:
                probes[votes[self.name]] = self._probe(votes[self.name])
            lower = [name for name in last.members[: last.members.index(self.name)] if name in votes]
            reached = (name for name in lower if probes.setdefault(name, self._probe(name)) == "reached")
            votes[self.name] = next(reached, self.name)
            silence, is_dead = world.now - self._heard_at, probes[last.node] == "gone"
            vote_count = election.VoteCount(last, votes, world.now - began, silence, is_dead, self._timeout)
            if not (members := election.decide(vote_count, self.name)):
                return
            world.claim(election.next_term(last, self.name, (), members))
        if self.name in world.claims[term].members:
            self.follow(world.claims[term])
        else:
            self._stay_fenced()
