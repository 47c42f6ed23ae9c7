"""Settles who coordinates once the coordinator is lost, or may be the one that is cut off.

Agents that have lost contact answer an election in the state directory, and each votes for the lowest node
among them that it can reach. A majority of the members wins at once. Lacking one, only those that answer
count, and a tie goes to the lowest node. Whatever the count, only one claim of the next term can succeed.

Listing the votes takes time for each member. So all but the first few members list them only if they find
none of those few to vote for.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Protocol, TypeVar

from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire.framing import WireError
from torchpass_launcher.coordinator.election import DEPUTIES, VoteCount, decide, next_term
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


class OnThread(Protocol):
    def __call__(self, call: Callable[[], Result], /) -> Awaitable[Result]: ...


class Election:
    """One agent's part in choosing a new leader: it answers, votes, and claims the term if it wins."""

    def __init__(
        self,
        run: RunDir,
        node: str,
        addresses: tuple[m.Address, ...],
        secret: bytes,
        timeout: float,
        on_thread: OnThread = asyncio.to_thread,
    ) -> None:
        self._on_thread = on_thread
        self._run = run
        self._node = node
        self._addresses = addresses
        self._secret = secret
        self._timeout = timeout

    async def hold(self, last: p.Claim, silent_since: float) -> p.Claim | p.Outcome:
        """The next term's claim, whoever makes it. Raises OSError if the state directory fails."""
        term, began = last.term + 1, time.monotonic()
        place = last.members.index(self._node)
        probes = {last.node: asyncio.create_task(probe(last.addresses, self._secret))}
        vote, probed_at, front = "", began, last.members[:DEPUTIES]
        answer_at = began
        try:
            while True:
                if decided := await self._on_thread(lambda: self._run.outcome() or self._run.claim_of(term)):
                    return decided
                # Again and again, since a voter that only reads would not notice that the disk has filled.
                if time.monotonic() >= answer_at:
                    vote = await self._on_thread(partial(self._answer, term, vote))
                    answer_at = time.monotonic() + self._timeout / 2
                if vote not in ("", self._node) and time.monotonic() > probed_at + self._timeout:
                    await self._probe_again(term, vote, probes)
                    probed_at = time.monotonic()
                is_early = time.monotonic() < began + _HEAD_START * self._timeout
                if self._node not in front and (vote in front or is_early):
                    votes, lower = {}, await self._on_thread(partial(self._answered, term, front))
                else:
                    votes = await self._on_thread(partial(self._run.votes, term))
                    lower = [name for name in last.members[:place] if name in votes]
                if (choice := await self._lowest_reachable(term, lower, probes)) != vote:
                    await self._on_thread(partial(self._run.vote, term, self._node, choice, vote))
                    vote = choice
                    continue
                now, is_dead = time.monotonic(), _result(probes[last.node]) == "gone"
                vote_count = VoteCount(last, votes, now - began, now - silent_since, is_dead, self._timeout)
                if members := decide(vote_count, self._node):
                    claim = next_term(last, self._node, self._addresses, members)
                    if await self._on_thread(partial(self._run.claim, claim)):
                        return claim
                    if later := await self._on_thread(self._run.latest_claim):
                        return later
                await asyncio.sleep(
                    _INTERVAL if votes else max(_INTERVAL, len(last.members) / _LOOKS_A_SECOND)
                )
        finally:
            for task in probes.values():
                task.cancel()

    def _answer(self, term: int, vote: str) -> str:
        """This node's vote on disk. The directory may have been deleted, or have cut an earlier try short."""
        if self._run.register_voter(term, self._node, self._addresses):
            return ""
        return vote or self._run.votes(term).get(self._node, "")

    def _answered(self, term: int, names: Sequence[str]) -> list[str]:
        return [name for name in names if self._run.voter_addresses(term, name)]

    async def _lowest_reachable(
        self, term: int, lower: Sequence[str], probes: "dict[str, asyncio.Task[str]]"
    ) -> str:
        for name in lower:
            if name not in probes and sum(not task.done() for task in probes.values()) < _PROBES_AT_ONCE:
                addresses = await self._on_thread(partial(self._run.voter_addresses, term, name))
                probes[name] = asyncio.create_task(probe(addresses, self._secret))
            if name in probes and _result(probes[name]) == "reached":
                return name
        return self._node

    async def _probe_again(self, term: int, name: str, probes: "dict[str, asyncio.Task[str]]") -> None:
        """A candidate that has died since would keep this vote for ever."""
        addresses = await self._on_thread(partial(self._run.voter_addresses, term, name))
        probes[name] = asyncio.create_task(probe(addresses, self._secret))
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
