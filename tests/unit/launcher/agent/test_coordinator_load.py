"""What an agent spares the coordinator and the state directory, which thousands of others share with it."""

import asyncio
import secrets
import socket
import subprocess
from contextlib import asynccontextmanager, closing

import msgspec
import pytest

from support.loopback import SECRET, server
from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire import shared_memory
from torchpass_hpc.wire.framing import WireError, frame
from torchpass_launcher.agent import resources
from torchpass_launcher.agent.election import Election
from torchpass_launcher.agent.health_link import HealthLink
from torchpass_launcher.agent.heartbeat import CoordinatorClient, HeartbeatProbe
from torchpass_launcher.agent.resources import Gpus
from torchpass_launcher.agent.workers.processes import Worker
from torchpass_launcher.agent.workers.supervisor import WorkerSupervisor
from torchpass_launcher.assignment import VARIABLE, Assignment
from torchpass_launcher.config.settings import Settings
from torchpass_launcher.coordinator.election import addressed, last_known
from torchpass_launcher.errors import UsageError
from torchpass_launcher.network import addresses
from torchpass_launcher.network.connection import Connection, ConnectionPoller, dial
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.statedir.run_dir import RunDir

SLOT = p.Slot(0, 0, 1, 1, 1)


@asynccontextmanager
async def linked(timeout=3600.0, on_lease=lambda _: None):
    """An uplink, and all that a coordinator which never answers gets from it."""
    heard = asyncio.Queue()

    async def take(connection):
        await ConnectionPoller().listen(connection, p.Hello | HeartbeatProbe | p.FromAgent, heard.put_nowait)

    async with server(take) as address:
        coordinator_client, hello = (
            CoordinatorClient("n2", SECRET, timeout, on_lease),
            p.Hello("n2", p.Contact("", 1, "")),
        )
        with closing(await dial([address], SECRET)) as connection:
            following = asyncio.create_task(coordinator_client.follow(connection, hello, lambda _: None))
            assert [type(await heard.get()) for _ in range(2)] == [p.Hello, p.Heartbeat]
            yield coordinator_client, heard
            following.cancel()


def test_a_minute_of_training_costs_the_same_messages_at_any_step_rate(lone_node, mocker):
    clock = mocker.patch("torchpass_launcher.agent.health_link.time")
    clock.monotonic.return_value = 0.0
    assignment, command = lone_node

    async def train(steps_a_second):
        reports = []
        supervisor = WorkerSupervisor(
            assignment,
            command,
            mocker.AsyncMock(),
            Gpus(0, {}),
            mocker.Mock(),
            reports.append,
        )
        await HealthLink(assignment, reports.append).attach(supervisor)
        supervisor.workers.by_rank[0] = Worker(
            0, p.Start(1, SLOT, (0,), None, m.Address("", 1), "fresh", 0, False), False, []
        )
        reports.clear()
        for step in range(60 * steps_a_second):
            clock.monotonic.return_value = step / steps_a_second
            supervisor._on_message(0, m.SnapshotEvicted((0, step - 3)), [])
            supervisor._on_message(
                0, m.SnapshotReady(0, m.SnapshotId((0, step), step, step)), [shared_memory.create()]
            )
            supervisor._on_message(0, m.ComputeTime(0.01), [])
        return reports

    assert asyncio.run(train(1)) == asyncio.run(train(32)) == [m.ComputeTime(0.01)] * 12


def test_a_node_tells_of_one_broken_collective_and_of_every_dead_rank():
    faults = [m.Fault(rank, kind, "") for kind in ("communication", "killed") for rank in range(2)]

    async def main():
        async with linked() as (coordinator_client, heard):
            for fault in faults:
                coordinator_client.report(fault)
            return [await heard.get() for _ in range(3)]

    assert asyncio.run(main()) == [faults[0], *faults[2:]]


@pytest.mark.parametrize("is_acknowledged", [True, False])
def test_an_agent_knocks_after_an_outage_but_not_at_a_busy_coordinator(is_acknowledged, mocker):
    mocker.patch.object(Connection, "is_acknowledged", is_acknowledged)
    heartbeat_probe = mocker.patch.object(CoordinatorClient, "_probe")

    async def main():
        async with linked() as (coordinator_client, _):
            for _ in range(5):
                coordinator_client.heartbeat()

    asyncio.run(main())
    assert heartbeat_probe.call_count == (0 if is_acknowledged else 3)


def test_an_agent_leaves_a_silent_coordinator_after_one_timeout(mocker):
    hang_up = mocker.patch.object(Connection, "hang_up")

    async def main():
        async with linked() as (coordinator_client, _):
            return [coordinator_client.heartbeat() or hang_up.called for _ in range(10)]

    assert asyncio.run(main()) == [False] * 9 + [True]


def test_an_agent_that_has_left_knocks_no_more(mocker):
    mocker.patch.object(Connection, "is_acknowledged", False)
    mocker.patch.object(CoordinatorClient, "_probe", lambda *_: asyncio.Event().wait())

    async def main():
        async with linked() as (coordinator_client, _):
            for _ in range(10):
                coordinator_client.heartbeat()
            done, pending = await asyncio.wait(coordinator_client._probes, timeout=30)
            return len(done), len(pending)

    assert asyncio.run(main()) == (7, 0)


def test_a_heartbeat_tells_of_the_latest_echo():
    async def main():
        async with linked() as (coordinator_client, heard):
            coordinator_client._take_echo(p.Heartbeat(0.0, echoed_at=7.0))
            coordinator_client.heartbeat()
            return await heard.get()

    assert asyncio.run(main()).echoed_at == 7.0


def test_what_the_peers_kernel_has_not_taken_is_unacknowledged():
    async def main():
        async with server(lambda _: asyncio.Event().wait()) as address:
            with closing(await dial([address], SECRET)) as connection:
                assert connection.is_acknowledged
                connection.write(bytes(24 << 20))
                assert not connection.is_acknowledged

    asyncio.run(main())


def test_a_lease_ends_between_two_beats_even_if_it_has_been_renewed_a_little():
    async def main():
        leases = asyncio.Queue()
        async with linked(3600.0, leases.put_nowait) as (coordinator_client, _):
            coordinator_client._lease_ends = asyncio.get_running_loop().time() + 0.05
            coordinator_client.heartbeat()
            coordinator_client._lease_ends += 0.01
            return await leases.get()

    assert asyncio.run(main()) is False


def test_workers_that_a_late_echo_has_thawed_are_frozen_again_before_the_next_heartbeat():
    async def main():
        leases = asyncio.Queue()
        coordinator_client = CoordinatorClient("n2", SECRET, 3600.0, leases.put_nowait)
        coordinator_client._take_echo(p.Heartbeat(asyncio.get_running_loop().time(), 0.5))
        return [await asyncio.wait_for(leases.get(), 30) for _ in range(2)]

    assert asyncio.run(main()) == [True, False]


def test_thousands_of_long_names_fit_in_the_variable_that_agents_get():
    names = tuple(f"gpu-{secrets.token_hex(8)}".ljust(63, "x") for _ in range(2048))
    words = dict.fromkeys(("job_id", "run_id", "state_dir", "run_key"), "")
    for nodes, watched in ((names, names), (names, ()), (None, names)):
        sent = Assignment(
            **words, settings=Settings(), scheduler="slurm", slots=1, nodes=nodes, watched=watched
        )
        child = subprocess.run(["printenv", VARIABLE], env={VARIABLE: sent.pack()}, capture_output=True)
        assert msgspec.json.decode(child.stdout, type=Assignment).unpacked() == sent


@pytest.mark.parametrize("ending", [b"", b"\0\0\0\1\xc1"], ids=["closed", "malformed"])
def test_listening_passes_on_each_whole_message_and_then_raises(ending):
    notices, heard = [m.Notice("x" * size) for size in (0, 1, 70_000, 2)], []

    async def talk(connection):
        connection.write_signed(*map(frame, notices), *filter(None, [ending]))
        await (connection.read(1) if ending else asyncio.sleep(0))
        while connection._backlog:
            await asyncio.sleep(0)

    async def main():
        async with server(talk) as address:
            with closing(await dial([address], SECRET)) as connection:
                await ConnectionPoller().listen(connection, m.Notice, heard.append)

    with pytest.raises(WireError, match="malformed" if ending else "closed"):
        asyncio.run(main())
    assert heard == notices


@pytest.mark.parametrize("many", [2, 100], ids=["in rounds", "as they come"])
def test_a_connection_poller_hears_each_line_until_that_one_ends_and_can_be_used_again(many, mocker):
    mocker.patch("torchpass_launcher.network.connection._MANY", many)

    async def main():
        board, heard = ConnectionPoller(), asyncio.Queue()

        async def take(connection):
            try:
                await board.listen(connection, m.Notice, lambda notice: heard.put_nowait(notice.text))
            finally:
                heard.put_nowait("ended")

        async with server(take) as address:
            for _ in range(2):
                lines = [await dial([address], SECRET) for _ in range(3)]
                for number, line in enumerate(lines):
                    line.send(m.Notice(f"{number}"))
                    assert await heard.get() == f"{number}"
                    line.close()
                    assert await heard.get() == "ended"

    asyncio.run(main())


@pytest.mark.parametrize(("absent", "head_start"), [(1, 0.2), (9, 0.0)], ids=["the first", "the first nine"])
def test_in_an_election_only_the_first_members_list_the_votes(absent, head_start, tmp_path, mocker):
    mocker.patch("torchpass_launcher.agent.election._HEAD_START", head_start)
    members = tuple(f"n{number}" for number in range(1, 41))
    runs = {name: RunDir(tmp_path, "run") for name in members[absent:]}
    listings = {name: mocker.spy(run, "votes") for name, run in runs.items()}
    RunDir(tmp_path, "run").create()

    async def main(dead):
        last = p.Claim(1, "n1", (dead,), 0, members)
        async with server(lambda _: asyncio.sleep(0)) as address:
            calls = (Election(run, name, (address,), SECRET, 3600.0) for name, run in runs.items())
            return await asyncio.gather(*(call.hold(last, 0.0) for call in calls))

    with socket.socket() as deaf:
        deaf.bind((addresses.LOOPBACK, 0))
        (claim,) = set(asyncio.run(main(m.Address(*deaf.getsockname()))))

    assert claim.node in runs and claim.members == members[1:]
    listers = {name for name, listing in listings.items() if listing.called}
    assert claim.node in listers and (absent > 8 or listers <= set(members[:8]))


@pytest.mark.parametrize("nodes", [2, 2048])
def test_a_claim_comes_back_whole_and_takes_few_bytes_for_each_node(nodes, tmp_path):
    (run := RunDir(tmp_path, "run")).create()
    names = tuple(f"gpu-node{number:04}" for number in range(nodes))
    slots = tuple(p.Slot(index, 8 * index, 8, nodes, 8 * nodes) for index in range(nodes))
    claim = p.Claim(3, names[0], (), 0, names, slots, names)
    assert run.claim(claim) and run.latest_claim() == claim
    assert (run.path / "coordinator.3").stat().st_size < 500 + 16 * nodes


def test_a_hand_over_that_the_state_directory_lacks_keeps_the_members():
    stored = p.Claim(3, "n1", (), 0, ("n1", "n2", "n3"), (SLOT,), ("n2",))
    whole = p.Claim(4, "n2", (m.Address("n2", 1),), 4, stored.members, stored.slots, stored.holders)
    brief = addressed(p.HandOver(whole), "n3").claim

    assert not brief.members and addressed(p.HandOver(whole), "n2").claim == whole
    assert last_known(stored, brief) == last_known(whole, brief) == last_known(None, whole) == whole


def test_a_job_too_large_for_the_hard_limit_on_files_is_refused(mocker):
    mocker.patch("resource.getrlimit", return_value=(1024, 2048))
    resources.check_open_files(1024)
    with pytest.raises(UsageError, match=r"needs 2,112 open files.*ulimit -Hn"):
        resources.check_open_files(2048)
