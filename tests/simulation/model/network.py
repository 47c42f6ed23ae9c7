"""Connections that behave like TCP's: in order, late at times, and held up while the way is cut."""

from collections import deque

HANG_UP = "hang-up"


class Network:
    def __init__(self, world):
        self.sides = {}
        self.down = set()
        self.slow_until = {}
        self.stalled = []
        self._world = world

    def reaches(self, one, other):
        if one in self.down or other in self.down:
            return False
        return self.sides.get(one) == self.sides.get(other)

    def split_off(self, nodes, side):
        """An earlier cut may have run between them."""
        self.sides.update(dict.fromkeys(nodes, side))
        self._resume()

    def heal(self, nodes):
        for name in nodes:
            self.sides.pop(name, None)
        self._resume()

    def _resume(self):
        stalled, self.stalled = self.stalled, []
        for pipe in stalled:
            self._world.after(self._world.delay(), pipe.deliver)


class Pipe:
    def __init__(self, world, source, target, receive):
        self.is_open = True
        self._world = world
        self._source = source
        self._target = target
        self._receive = receive
        self._queue = deque()

    def send(self, message):
        world = self._world
        is_slow = world.network.slow_until.get(self._source, 0) > world.now
        self._queue.append(message)
        world.after(world.delay(2.0 if is_slow else 0.02), self.deliver)

    def deliver(self):
        if not self._world.network.reaches(self._source, self._target):
            self._world.network.stalled.append(self)
        elif self.is_open:
            message = self._queue.popleft()
            self._receive(message)
            self._world.trip(message)


class Link:
    """Between an agent and a coordinator."""

    def __init__(self, world, agent, role):
        self.role = role
        self.up = Pipe(world, agent.name, role.name, lambda message: role.receive(self, message))
        self.down = Pipe(world, role.name, agent.name, agent.receive)
        self.name = agent.name
