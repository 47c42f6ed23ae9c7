"""A worker's first message from its agent is the welcome, whatever orders arrive as it connects."""

import asyncio
import socket

from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire.packets import PacketChannel
from torchpass_launcher.agent.workers.server import WorkerServer


def test_orders_reach_a_worker_only_after_its_welcome():
    welcome = m.Welcome(0, "fresh", 1, 0, 1, 1.0, 1.0, 0, 1, True, 1.0)

    async def first_two_messages():
        attached = asyncio.Event()
        worker_server = WorkerServer(lambda *_: attached.set())
        name, key = worker_server.invite(0).split(":")
        heard = []
        for _ in ("a wrapper's first program", "and its second"):
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock:
                sock.connect("\0" + name)
                sock.send(bytes.fromhex(key))
                channel = PacketChannel(sock, m.ToWorker)
                channel.send(m.Attach(1))
                await attached.wait()
                attached.clear()
                worker_server.broadcast(m.Cancel(1))
                worker_server.send(0, m.Cancel(2))
                worker_server.send(0, welcome)
                worker_server.broadcast(m.Cancel(3))
                heard.append([channel.receive()[0] for _ in range(2)])
        return heard

    assert asyncio.run(first_two_messages()) == [[welcome, m.Cancel(3)]] * 2
