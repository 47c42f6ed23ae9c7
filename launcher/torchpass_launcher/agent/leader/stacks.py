"""Collects the stacks of all nodes for `torchpass stacks`. The state machine takes no part."""

import asyncio
from contextlib import closing

from torchpass_launcher import background
from torchpass_launcher.coordinator.job import Job
from torchpass_launcher.coordinator.node import Node
from torchpass_launcher.network.connection import Connection, dial
from torchpass_launcher.protocol.stacks import NODE_TIMEOUT, AskStacks, NodeStacks, RankStacks, StacksDone

_AT_ONCE = 256
"""More would hold up the heartbeats of a large job."""


async def collect(connection: Connection, job: Job, secret: bytes) -> None:
    turns, silent = asyncio.Semaphore(_AT_ONCE), []

    async def ask(node: Node) -> NodeStacks:
        with closing(await dial(node.addresses, secret)) as own:
            own.send(AskStacks(of_job=False))
            answer: NodeStacks = await own.receive(NodeStacks)
            return answer

    async def pass_on(node: Node) -> None:
        async with turns:
            if not (answer := await background.within(NODE_TIMEOUT, ask(node))):
                silent.append(node.name)
                note, pids = "its node does not answer", node.agent_status.pids
                ranks = node.slot.ranks if node.slot else ()
                answer = NodeStacks(node.name, "", tuple(RankStacks(r, pids.get(r, 0), note) for r in ranks))
            await connection.flush(NODE_TIMEOUT)
            connection.send(answer)

    await asyncio.gather(*(pass_on(node) for node in job.present() if node.slot or node.has_workers))
    connection.send(StacksDone(tuple(silent)))
