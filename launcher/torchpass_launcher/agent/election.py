"""Finds the next coordinator once an agent has lost one, or may itself be the one that is cut off.

Agents that have lost contact hold an election in the state directory, which they make again if it was
deleted. If it cannot be written, they send their votes to the deputies: the first few members, which have the
whole claim in memory. Only a majority of the members wins that way. If it hangs they wait for it, as no
replacement could run its set-up.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire.framing import WireError
from torchpass_hpc.wire.packets import Message
from torchpass_launcher import background
from torchpass_launcher.agent.heartbeat import Term
from torchpass_launcher.agent.repair import Repair
from torchpass_launcher.assignment import Assignment
from torchpass_launcher.console import Console
from torchpass_launcher.coordinator.election import (
    DEPUTIES,
    VoteCount,
    by_quorum,
    decide,
    last_known,
    next_term,
)
from torchpass_launcher.coordinator.membership import BEATS_PER_TIMEOUT
from torchpass_launcher.network.connection import PeerIsGone, dial
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.statedir.run_dir import RunDir

Result = TypeVar("Result")

_INTERVAL = 0.05
_LOOKS_A_SECOND = 4000
"""At the state directory, by all voters together."""
_PROBES_AT_ONCE = 8
_HEAD_START = 0.2
"""In heartbeat timeouts: by then the first members have answered, if they are going to."""

_PATIENCE = 6
"""In heartbeat timeouts: how long an agent goes without both a coordinator and the state directory."""
_SLOW_BEATS = 2


class OnThread(Protocol):
    def __call__(self, call: Callable[[], Result], /) -> Awaitable[Result]: ...


@dataclass
class Election:
    """One agent's part in an election in the state directory. Called on the agent's event loop.

    Each agent that answers votes for the lowest node among them that it can reach. A majority of the members
    wins at once. Lacking one, only those that answer count, and a tie goes to the lowest node. Whatever the
    count, only one claim of the next term can succeed.

    Listing the votes takes time for each member. So all but the first few members list them only if they find
    none of those few to vote for.
    """

    run: RunDir
    node: str
    addresses: tuple[m.Address, ...]
    secret: bytes
    timeout: float
    on_thread: OnThread = asyncio.to_thread

    async def hold(self, last: p.Claim, silent_since: float) -> p.Claim | p.Outcome:
        """The next term's claim, whoever makes it. Raises OSError if the state directory fails."""
        term, began = last.term + 1, time.monotonic()
        place = last.members.index(self.node)
        probes = {last.node: asyncio.create_task(probe(last.addresses, self.secret))}
        vote, probed_at, front = "", began, last.members[:DEPUTIES]
        answer_at = began
        try:
            while True:
                if decided := await self.on_thread(lambda: self.run.outcome() or self.run.claim_of(term)):
                    return decided
                # Again and again, since a voter that only reads would not notice that the disk has filled.
                if time.monotonic() >= answer_at:
                    vote = await self.on_thread(partial(self._answer, term, vote))
                    answer_at = time.monotonic() + self.timeout / 2
                if vote not in ("", self.node) and time.monotonic() > probed_at + self.timeout:
                    await self._probe_again(term, vote, probes)
                    probed_at = time.monotonic()
                is_early = time.monotonic() < began + _HEAD_START * self.timeout
                if self.node not in front and (vote in front or is_early):
                    votes, lower = {}, await self.on_thread(partial(self._answered, term, front))
                else:
                    votes = await self.on_thread(partial(self.run.votes, term))
                    lower = [name for name in last.members[:place] if name in votes]
                if (choice := await self._lowest_reachable(term, lower, probes)) != vote:
                    await self.on_thread(partial(self.run.vote, term, self.node, choice, vote))
                    vote = choice
                    continue
                now, is_dead = time.monotonic(), _result(probes[last.node]) == "gone"
                vote_count = VoteCount(last, votes, now - began, now - silent_since, is_dead, self.timeout)
                if members := decide(vote_count, self.node):
                    claim = next_term(last, self.node, self.addresses, members)
                    if await self.on_thread(partial(self.run.claim, claim)):
                        return claim
                    if later := await self.on_thread(self.run.latest_claim):
                        return later
                await asyncio.sleep(
                    _INTERVAL if votes else max(_INTERVAL, len(last.members) / _LOOKS_A_SECOND)
                )
        finally:
            for task in probes.values():
                task.cancel()

    def _answer(self, term: int, vote: str) -> str:
        """This node's vote on disk. The directory may have been deleted, or have cut an earlier try short."""
        if self.run.register_voter(term, self.node, self.addresses):
            return ""
        return vote or self.run.votes(term).get(self.node, "")

    def _answered(self, term: int, names: Sequence[str]) -> list[str]:
        return [name for name in names if self.run.voter_addresses(term, name)]

    async def _lowest_reachable(
        self, term: int, lower: Sequence[str], probes: "dict[str, asyncio.Task[str]]"
    ) -> str:
        for name in lower:
            if name not in probes and sum(not task.done() for task in probes.values()) < _PROBES_AT_ONCE:
                addresses = await self.on_thread(partial(self.run.voter_addresses, term, name))
                probes[name] = asyncio.create_task(probe(addresses, self.secret))
            if name in probes and _result(probes[name]) == "reached":
                return name
        return self.node

    async def _probe_again(self, term: int, name: str, probes: "dict[str, asyncio.Task[str]]") -> None:
        """A candidate that has died since would keep this vote for ever."""
        addresses = await self.on_thread(partial(self.run.voter_addresses, term, name))
        probes[name] = asyncio.create_task(probe(addresses, self.secret))
        await probes[name]


async def probe(addresses: Sequence[m.Address], secret: bytes, timeout: float | None = None) -> str:
    try:
        (await asyncio.wait_for(dial(addresses, secret), timeout)).close()
    except PeerIsGone:
        return "gone"
    except (WireError, asyncio.TimeoutError):
        return "silent"
    return "reached"


def _result(task: "asyncio.Task[str]") -> str:
    return task.result() if task.done() else ""


class Inquiry(Message, frozen=True):
    """Asks a deputy what it knows. It also carries the sender's vote for that term, if it has one."""

    term: int | None = None
    node: str = ""
    vote: str = ""


_ANY_NEWS = Inquiry()


class Knowledge(Message, frozen=True):
    claim: p.Claim | None
    has_coordinator: bool


class NoSuccessor(Exception):
    """The text says what is wrong with the state directory."""

    def __init__(self, trouble: str, is_hang: bool = False) -> None:
        super().__init__(trouble)
        self.is_hang = is_hang


class Failover:
    """One agent's knowledge of who coordinates, and its part in choosing the next.

    It owns the latest claim and the votes that were sent to it. Called on the agent's event loop.
    """

    def __init__(self, assignment: Assignment, run: RunDir, repair: Repair, console: Console) -> None:
        self.claim: p.Claim | None = None
        """The latest that this agent has heard of. Only a deputy's is sure to name the members."""
        self._node = assignment.node
        self._secret = assignment.secret
        self._timeout = assignment.settings.heartbeat.timeout
        self._interval = self._timeout / BEATS_PER_TIMEOUT
        self._run = run
        self._repair = repair
        self._console = console
        self._deputies: dict[str, tuple[m.Address, ...]] = {}
        self._votes: dict[int, dict[str, str]] = {}
        self._failing_since: float | None = None
        self._waited_beats: int | None = None
        """For the call to the state directory that is under way."""

    def learn(self, claim: p.Claim) -> p.Claim:
        self.claim = last_known(self.claim, claim)
        return self.claim

    def take_term(self, term: Term) -> None:
        # A whole claim replaces one of the same term that was pieced together after a hand-over.
        self.claim = term.claim if term.claim.members else self.learn(term.claim)
        self._deputies = term.deputies

    def answer(self, inquiry: Inquiry, has_coordinator: bool) -> Knowledge:
        if inquiry.term is None:
            return Knowledge(None, has_coordinator)
        if inquiry.vote:
            self._votes.setdefault(inquiry.term, {})[inquiry.node] = inquiry.vote
        is_news = self.claim and self.claim.members and self.claim.term >= inquiry.term
        return Knowledge(self.claim if is_news else None, has_coordinator)

    async def is_job_alive(self) -> bool:
        """Whether some deputy has a coordinator."""
        return any(each and each.has_coordinator for each in (await self._ask_deputies(_ANY_NEWS)).values())

    async def speaks_for_job(self) -> bool:
        """In place of a coordinator, that is for the deputies, as long as one of them is left."""
        return self._node in self._deputies or not any((await self._ask_deputies(_ANY_NEWS)).values())

    async def find(
        self, followed: p.Claim, addresses: tuple[m.Address, ...], silent_since: float
    ) -> p.Claim | p.Outcome:
        """A later claim, or else the last one if this node has no part in the next. Raises NoSuccessor."""
        last, self._failing_since, self._waited_beats = self.learn(followed), None, None
        ways = [
            asyncio.create_task(self._by_election(last, addresses, silent_since)),
            asyncio.create_task(self._by_network(last, addresses, silent_since)),
            asyncio.create_task(self._watch_for_hang()),
        ]
        try:
            done, _ = await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED)
            result: p.Claim | p.Outcome = next(way for way in ways if way in done).result()
        finally:
            for way in ways:
                way.cancel()
        if isinstance(result, p.Claim):
            self.claim = result
        return result

    async def _by_election(
        self, known: p.Claim, addresses: tuple[m.Address, ...], silent_since: float
    ) -> p.Claim | p.Outcome:
        whole = known if self._node in self._deputies and known.members else None
        if known.term:
            self._console.say(
                f"{self._node} has lost the coordinator, {known.node}: holding an election", "quiet"
            )
        while True:
            try:
                last = last_known(await self._wait_for(self._run.latest_claim), known)
                if last.term and not last.members:
                    raise OSError("it does not have the list of the job's nodes")
                if last.since != known.since or self._node not in last.members:
                    return last
                if outcome := await self._wait_for(self._run.outcome):
                    return outcome
                await self._wait_for(lambda: self._repair.restore(whole))
                voting = Election(
                    self._run, self._node, addresses, self._secret, self._timeout, self._wait_for
                )
                return await voting.hold(last, silent_since)
            except OSError as error:
                self._note_failure(error.strerror or str(error))
            await asyncio.sleep(self._interval)

    def _note_failure(self, cause: str) -> None:
        if self._failing_since is None:
            self._failing_since = time.monotonic()
            self._console.say(
                f"{self._node} cannot use the state directory for the election: {cause}", "quiet"
            )
        elif time.monotonic() > self._failing_since + _PATIENCE * self._timeout:
            raise NoSuccessor(f"cannot be used ({cause}), and no majority of the nodes answers")

    async def _wait_for(self, call: Callable[[], Result]) -> Result:
        self._waited_beats = 0
        try:
            return await asyncio.to_thread(call)
        finally:
            self._waited_beats = None

    async def _watch_for_hang(self) -> p.Claim | p.Outcome:
        """It counts beats, so that time in which this process did not run is not held against the disk."""
        while (self._waited_beats or 0) < _PATIENCE * BEATS_PER_TIMEOUT:
            await asyncio.sleep(self._interval)
            if self._waited_beats is not None:
                self._waited_beats += 1
        raise NoSuccessor(f"has not answered for {_PATIENCE * self._timeout:g} s", is_hang=True)

    async def _by_network(
        self, last: p.Claim, addresses: tuple[m.Address, ...], silent_since: float
    ) -> p.Claim | p.Outcome:
        """Also follows a coordinator that others have found, since the fault may be this node's alone."""
        term, began, vote = last.term + 1, time.monotonic(), ""
        self._votes = {term: (votes := self._votes.get(term, {}))}
        while True:
            await asyncio.sleep(self._interval)
            has_failed = self._failing_since is not None
            if not (has_failed or votes or (self._waited_beats or 0) >= _SLOW_BEATS):
                continue
            answers = await self._ask_deputies(Inquiry(term, self._node, vote))
            if later := [each.claim for each in answers.values() if each and each.claim]:
                return max(later, key=lambda claim: claim.term)
            # A vote is final while its candidate may live, so that no two nodes can get a majority.
            if has_failed and vote not in answers:
                vote = next((name for name, each in answers.items() if each and name != last.node), "")
            if vote in ("", self._node) and self._node in last.members:
                is_dead = await probe(last.addresses, self._secret, self._timeout / 2) == "gone"
                now, counted = time.monotonic(), votes | {self._node: self._node}
                vote_count = VoteCount(last, counted, now - began, now - silent_since, is_dead, self._timeout)
                if (vote or votes) and (members := by_quorum(vote_count, self._node)):
                    return await self._claim(next_term(last, self._node, addresses, members))

    async def _claim(self, claim: p.Claim) -> p.Claim:
        """The state directory has the last word, if it has come back."""
        if await background.attempt(lambda: self._run.claim(claim), self._interval) is False:
            return await background.attempt(self._run.latest_claim, self._timeout) or claim
        return claim

    async def _ask_deputies(self, inquiry: Inquiry) -> dict[str, Knowledge | None]:
        """In the members' order, with None for a silent one, and without those that are dead for sure."""
        answers: dict[str, Knowledge | None] = dict.fromkeys(self._deputies)

        async def ask(name: str) -> None:
            try:
                with closing(await dial(self._deputies[name], self._secret)) as connection:
                    connection.send(inquiry)
                    answers[name] = await connection.receive(Knowledge)
            except PeerIsGone:
                del answers[name]

        async def ask_briefly(name: str) -> None:
            with suppress(WireError, asyncio.TimeoutError):
                await asyncio.wait_for(ask(name), self._timeout / 4)

        await asyncio.gather(*map(ask_briefly, self._deputies))
        return answers
