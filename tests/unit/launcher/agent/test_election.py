"""Agents choose a coordinator's successor over real sockets, with a state directory that fails."""

import asyncio
import os
import shutil
import socket
from contextlib import AsyncExitStack
from dataclasses import dataclass

import pytest
from msgspec.structs import replace

from torchpass_hpc.wire.messages import Address
from torchpass_launcher.agent.election import Failover, Inquiry, NoSuccessor
from torchpass_launcher.agent.heartbeat import Term
from torchpass_launcher.agent.repair import Repair
from torchpass_launcher.coordinator.election import DEPUTIES
from torchpass_launcher.network import addresses
from torchpass_launcher.network.connection import serve
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.statedir.run_dir import RunDir
from unit.launcher.agent.leader.test_scheduler_link import ASSIGNMENT

SECRET = bytes(32)


@dataclass
class Nodes:
    """n1 has been the coordinator, and is dead. `unmounted` have lost the state directory."""

    directory: object
    console: object
    count: int = 12
    dead: tuple = ()
    unmounted: tuple = ()
    timeout: float = 2.0

    def __post_init__(self):
        self.names = tuple(f"n{number + 1}" for number in range(self.count))
        self.run = RunDir(self.directory / "state", "run")
        self.run.create(SECRET)

    def elect(self, fault=lambda: None):
        """What each living node finds, which may be an exception."""
        return asyncio.run(self._elect(fault))

    async def _elect(self, fault):
        async with AsyncExitStack() as stack:
            sockets = {name: stack.enter_context(socket.socket()) for name in self.names}
            for each in sockets.values():
                each.bind((addresses.LOOPBACK, 0))
                each.setblocking(False)
            ways = {name: (Address(*each.getsockname()),) for name, each in sockets.items()}
            claim = p.Claim(3, "n1", ways["n1"], 0, self.names, (p.Slot(0, 0, 1, 1, 1),))
            self.run.claim(claim)
            deputies = {name: ways[name] for name in self.names[:DEPUTIES]}
            first, living = p.Claim(0, "n1", ways["n1"]), {}
            for name in self.names[1:]:
                if name not in self.dead:
                    living[name] = self._start(name, sockets[name], stack)
                    living[name].take_term(
                        Term(claim if name in deputies else replace(first, term=3), deputies)
                    )
            fault()
            finding = (each.find(first, ways[name], 0.0) for name, each in living.items())
            return dict(zip(living, await asyncio.gather(*finding, return_exceptions=True), strict=True))

    def _start(self, name, listener, stack):
        settings = replace(
            ASSIGNMENT.settings, heartbeat=replace(ASSIGNMENT.settings.heartbeat, timeout=self.timeout)
        )
        assignment = replace(ASSIGNMENT, node=name, secret=SECRET, settings=settings)
        run = RunDir(self.directory / "nowhere", "run") if name in self.unmounted else self.run
        repair = Repair(assignment, run, self.console)
        repair.remember()
        failover = Failover(assignment, run, repair, self.console)

        async def answer(connection):
            connection.send(failover.answer(await connection.receive(Inquiry), has_coordinator=False))

        listener.listen()
        stack.callback(asyncio.create_task(serve(listener, SECRET, answer)).cancel)
        return failover


@pytest.fixture
def nodes(tmp_path, mocker):
    return lambda **options: Nodes(tmp_path, mocker.Mock(), **options)


def everyone(count):
    return tuple(f"n{number + 1}" for number in range(count))


def test_a_deleted_directory_is_made_again_with_the_secret_and_the_next_claim(nodes):
    job = nodes()
    (claim,) = set(job.elect(lambda: shutil.rmtree(job.run.state_dir)).values())

    assert (claim.term, claim.members, len(claim.slots)) == (4, job.names[1:], 1)
    assert job.run.latest_claim() == claim and job.run.secret() == SECRET
    assert job.run.path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(("count", "dead"), [(2, ()), (12, ()), (12, ("n2", "n3", "n9"))])
def test_without_the_directory_a_majority_elects_the_first_deputy_that_lives(nodes, tmp_path, count, dead):
    job = nodes(count=count, dead=dead, unmounted=everyone(count))
    (claim,) = set(job.elect().values())

    assert (claim.term, claim.node, claim.members) == (4, "n4" if dead else "n2", job.names[1:])
    assert not (tmp_path / "nowhere").exists()


def test_nodes_that_alone_lack_the_directory_follow_the_winner_of_the_election(nodes):
    job = nodes(unmounted=("n2", "n11"))
    (claim,) = set(job.elect().values())

    assert claim == job.run.latest_claim() and claim.node != "n2" and claim.members == job.names[1:]


def test_without_the_directory_half_of_the_members_elect_nobody(nodes):
    found = nodes(count=5, dead=("n4", "n5"), unmounted=everyone(5), timeout=0.3).elect()

    assert [type(each) for each in found.values()] == [NoSuccessor] * 2
    assert "no majority" in str(found["n2"]) and not found["n2"].is_hang


def test_a_directory_that_hangs_is_given_up(nodes):
    job = nodes(count=3, timeout=0.1)
    os.mkfifo(job.run.path / "outcome")  # Opening it waits for a writer.
    loop = asyncio.new_event_loop()
    found = loop.run_until_complete(job._elect(lambda: None))
    os.close(os.open(job.run.path / "outcome", os.O_WRONLY))
    loop.close()

    assert [each.is_hang for each in found.values()] == [True] * 2


def test_a_term_cannot_be_claimed_in_a_gap_below_a_later_one(nodes):
    run = nodes().run
    assert run.claim(p.Claim(5, "n2", ())) and not run.claim(p.Claim(4, "n1", ()))
