"""All simulated nodes, in a process of their own. Each has the agent's real uplink, over loopback."""

import asyncio
import ipaddress
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection as Pipe
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.scale.node import NPROC, Node
from torchpass_hpc.wire import framing
from torchpass_hpc.wire import messages as m
from torchpass_launcher.agent.election import Election
from torchpass_launcher.agent.health_link import PaceReport
from torchpass_launcher.agent.heartbeat import CoordinatorClient
from torchpass_launcher.assignment import Assignment
from torchpass_launcher.network.addresses import LOOPBACK
from torchpass_launcher.network.connection import Connection, dial
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.statedir.run_dir import RunDir

_NODES_ON_A_SWITCH = 32
_DIALS_AT_ONCE = 128
_PASSES_TO_READ = 8
"""Of the event loop, from a readable socket to its counted message."""


@dataclass
class Traffic:
    """To and from the coordinator."""

    messages: int = 0
    bytes: int = 0
    routine: int = 0
    """Heartbeats, paces and the rounds that agree on snapshots, which the other two leave out."""
    claim_bytes: int = 0
    """What the agents read of claims in the state directory, in an election."""

    def add(self, message: msgspec.Struct) -> None:
        if isinstance(message, p.Heartbeat | m.ComputeTime | m.RoundOrder | m.RoundReply):
            self.routine += 1
        else:
            self.messages += 1
            self.bytes += len(framing.frame(message))


class _CountingRunDir(RunDir):
    """Decodes each claim once, where real agents would each do so on a core of their own."""

    def __init__(self, state_dir: Path, key: str) -> None:
        super().__init__(state_dir, key)
        self.sizes: list[int] = []
        self._claims: dict[int, p.Claim] = {}

    def claim_of(self, term: int) -> p.Claim | None:
        if claim := self._claims.get(term) or super().claim_of(term):
            self._claims[term] = claim
            self.sizes.append((self.path / f"coordinator.{term}").stat().st_size)
        return claim


class Fleet:
    """Its public methods are the commands that come down the pipe."""

    def __init__(self, assignment: Assignment, first: m.Address, elected: m.Address) -> None:
        """Whichever node wins an election is found at `elected`."""
        self._assignment = assignment
        self._address = first
        self._elected = elected
        self._run = _CountingRunDir(Path(assignment.state_dir), assignment.run_key)
        self._traffic = Traffic()
        self._nodes: dict[str, Node] = {}
        self._by_host: dict[str, Node] = {}
        self._paces: dict[Node, PaceReport] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._winner: p.Claim
        self._successor: asyncio.Future[m.Address] = asyncio.get_running_loop().create_future()
        self._dialling = asyncio.Semaphore(_DIALS_AT_ONCE)

    async def join(self) -> None:
        for number, name in enumerate(self._assignment.nodes or ()):
            self._tasks[name] = asyncio.create_task(self._live(name, number))

    async def train(self, steps_a_second: float, seconds: float) -> None:
        began = time.monotonic()
        for step in range(round(steps_a_second * seconds)):
            for node, paces in self._paces.items():
                node.take_step(1 / steps_a_second)
                if slot := node.agent_status.slot:
                    paces.note(slot.first_rank, 0.5 / steps_a_second)
            await asyncio.sleep(began + (step + 1) / steps_a_second - time.monotonic())

    async def kill_worker(self, name: str) -> None:
        self._nodes[name].kill_worker()

    async def kill_agent(self, name: str) -> None:
        self._tasks[name].cancel()

    async def hold_election(self) -> None:
        """Apart from what follows, since one process takes long for what real agents do side by side."""

        async def vote(name: str) -> p.Claim | p.Outcome:
            last = self._run.latest_claim()
            secret, timeout = self._assignment.secret, self._assignment.settings.heartbeat.timeout
            return await Election(self._run, name, (self._elected,), secret, timeout).hold(last, 0.0)

        members = set(self._run.latest_claim().members)
        self._run.sizes.clear()
        voters = [name for name, task in self._tasks.items() if name in members and not task.done()]
        (self._winner,) = set(await asyncio.gather(*map(vote, voters)))

    async def follow_winner(self) -> None:
        self._traffic.claim_bytes = sum(self._run.sizes)
        self._successor.set_result(self._winner.addresses[0])

    async def take_traffic(self) -> Traffic:
        """With what the coordinator has sent by now, some of which may still lie in the sockets."""
        seen = None
        while seen != (seen := self._traffic.messages):
            for _ in range(_PASSES_TO_READ):
                await asyncio.sleep(0)
        traffic, self._traffic = self._traffic, Traffic()
        return traffic

    async def _live(self, name: str, number: int) -> None:
        settings, secret = self._assignment.settings, self._assignment.secret
        coordinator_client = CoordinatorClient(name, secret, settings.heartbeat.timeout, lambda _: None)
        host = str(ipaddress.ip_address(LOOPBACK) + number + 1)  # Only a label: no state is sent there.
        node = self._nodes[name] = self._by_host[host] = Node(name, coordinator_client.report)
        self._paces[node] = PaceReport(settings.health.interval, coordinator_client.report)
        contact = p.Contact(LOOPBACK, self._address.port, LOOPBACK, host)
        switches = ("top", f"leaf{number // _NODES_ON_A_SWITCH}")
        address, has_joined = self._address, False
        beating = asyncio.create_task(
            self._heartbeat(coordinator_client, number / len(self._assignment.nodes or ()))
        )
        try:
            while True:
                async with self._dialling:
                    connection = self._counted(await dial([address], secret))
                hello = p.Hello(
                    name,
                    contact,
                    nproc=NPROC,
                    agent_status=node.agent_status,
                    is_rejoining=has_joined,
                    switches=switches,
                    has_budget=True,
                )
                try:
                    ending = await coordinator_client.follow(
                        connection, hello, lambda order: self._obey(node, order)
                    )
                finally:
                    connection.close()
                has_joined = True
                if ending is None:
                    address = await self._successor
                elif not isinstance(ending, p.HandOver):
                    return
        finally:
            beating.cancel()

    async def _heartbeat(self, coordinator_client: CoordinatorClient, phase: float) -> None:
        """Spread evenly, which costs the coordinator the most wake-ups."""
        due = (
            time.monotonic() // coordinator_client.interval * coordinator_client.interval
            + phase * coordinator_client.interval
        )
        while True:
            await asyncio.sleep((due - time.monotonic()) % coordinator_client.interval)
            coordinator_client.heartbeat()
            await asyncio.sleep(coordinator_client.interval / 2)

    def _obey(self, node: Node, order: p.ToNode) -> None:
        if isinstance(order, p.SetBackupPeer) and order.addresses:
            self._by_host[order.addresses[0].host].source = node
        node.obey(order)

    def _counted(self, connection: Connection) -> Connection:
        send, receive = connection.send, connection.receive

        def send_counted(message: msgspec.Struct) -> None:
            self._traffic.add(message)
            send(message)

        async def receive_counted(kinds: Any) -> Any:
            self._traffic.add(message := await receive(kinds))
            return message

        vars(connection).update(send=send_counted, receive=receive_counted)
        return connection


def run(assignment: Assignment, first: m.Address, elected: m.Address, pipe: Pipe) -> None:
    async def obey() -> None:
        fleet = Fleet(assignment, first, elected)
        while command := await asyncio.to_thread(pipe.recv):
            pipe.send(await getattr(fleet, command[0])(*command[1:]))

    asyncio.run(obey())
