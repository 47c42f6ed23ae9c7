"""A worker that has been told to stop may have to leave its loop first, for which it needs its agent."""

import asyncio
import signal

from torchpass_hpc.wire import messages as m
from torchpass_launcher.agent.agent import Agent
from torchpass_launcher.agent.resources import Gpus
from torchpass_launcher.agent.workers.supervisor import WorkerSupervisor


def test_the_end_of_a_loop_overtakes_other_orders_only_while_workers_are_stopping(lone_node, mocker):
    assignment, command = lone_node

    async def main():
        agent = Agent(assignment, command, mocker.MagicMock(), mocker.Mock())
        agent._supervisor = supervisor = WorkerSupervisor(
            assignment, command, mocker.AsyncMock(), Gpus(0, {}), mocker.Mock(), mocker.Mock()
        )
        broadcast = mocker.patch.object(supervisor._worker_server, "broadcast")

        def while_stopping(*_):
            agent._take_order(m.Cancel(1))
            agent._take_order(m.LoopEnded(1))

        mocker.patch.object(supervisor.workers, "stop", side_effect=while_stopping)
        agent._take_order(m.LoopEnded(0))
        await supervisor.stop(signal.SIGTERM)
        agent._take_order(m.LoopEnded(2))
        return broadcast.call_args_list, [agent._orders.get_nowait() for _ in range(agent._orders.qsize())]

    at_once, queued = asyncio.run(main())
    assert at_once == [mocker.call(m.LoopEnded(1))]
    assert queued == [m.LoopEnded(0), m.Cancel(1), m.LoopEnded(2)]
