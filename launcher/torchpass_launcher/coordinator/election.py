"""Counts the votes of a leader election. A quorum is more than half of the last term's members."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from torchpass_hpc.wire.messages import Address
from torchpass_launcher.protocol import messages as p

_PRESUMED_LOST = 1.1
"""In heartbeat timeouts: by then a coordinator with a majority has fenced a silent node out."""
_WINDOW = 0.5
_LEAST_WINDOW = 2.0

DEPUTIES = 8
"""So many of the first members count the votes, and have the whole claim in memory."""


@dataclass(frozen=True)
class VoteCount:
    last: p.Claim
    votes: Mapping[str, str]
    """For each agent that has answered, the node that it wants."""
    open_for: float
    silent_for: float
    """Since the counting agent last heard from the coordinator, or learnt of its term."""
    coordinator_is_dead: bool
    """Its node is up, and nothing listens on its port."""
    timeout: float

    @property
    def window(self) -> float:
        return max(_WINDOW * self.timeout, _LEAST_WINDOW)

    @property
    def presumed_lost(self) -> float:
        return _PRESUMED_LOST * self.timeout

    @property
    def electorate(self) -> list[str]:
        return [
            name for name in self.last.members if not (self.coordinator_is_dead and name == self.last.node)
        ]

    def supporters(self, node: str) -> tuple[str, ...]:
        return tuple(name for name in self.electorate if self.votes.get(name) == node)


def decide(vote_count: VoteCount, node: str) -> tuple[str, ...]:
    """The members of the next term, if `node` has won it."""
    last, votes = vote_count.last, vote_count.votes
    support = Counter(votes.values())
    if votes.get(node) != node:
        return ()
    supporters = vote_count.supporters(node)
    if len(supporters) > len(vote_count.electorate) / 2:
        return by_quorum(vote_count, node)
    # A candidate may die with its votes cast, so each gets a turn, and then the next may claim.
    place = sorted(last.members, key=lambda name: -support[name]).index(node)
    has_turn = vote_count.open_for > place * 2 * (vote_count.presumed_lost + vote_count.window)
    return supporters if has_turn and _is_closed(vote_count, supporters) else ()


def by_quorum(vote_count: VoteCount, node: str) -> tuple[str, ...]:
    """As `decide`, for votes that no claim in the state directory can arbitrate."""
    electorate, supporters = vote_count.electorate, vote_count.supporters(node)
    if len(supporters) <= len(electorate) / 2:
        return ()
    # Those that have yet to answer get their chance to join.
    members = tuple(name for name in electorate if name != vote_count.last.node or name in supporters)
    return members if len(members) == len(electorate) or _coordinator_is_frozen(vote_count) else ()


def _coordinator_is_frozen(vote_count: VoteCount) -> bool:
    """Its own lease is shorter than the timeout, and runs from the last echo that a majority has got."""
    has_stood_down = vote_count.last.node in vote_count.votes and vote_count.open_for > vote_count.window
    return has_stood_down or vote_count.silent_for > vote_count.timeout


def _is_closed(vote_count: VoteCount, supporters: tuple[str, ...]) -> bool:
    """Whether all that live have had time to answer, and those that are left out have no lease any more."""
    last = vote_count.last
    if last.node in vote_count.votes:
        return vote_count.open_for > vote_count.window
    # Others may have heard from the coordinator for longer than the counting agent has.
    leaves_out_others = not {last.node, *supporters}.issuperset(last.members)
    if vote_count.open_for <= max(vote_count.window, vote_count.presumed_lost if leaves_out_others else 0.0):
        return False
    return (
        vote_count.coordinator_is_dead or vote_count.silent_for > vote_count.presumed_lost + vote_count.window
    )


def last_known(stored: p.Claim | None, followed: p.Claim) -> p.Claim:
    """The state directory may lack the latest claim, and a hand-over tells only whom to follow."""
    if stored is None or stored.term >= followed.term:
        return stored or followed
    if followed.members:
        return followed
    return replace(
        stored, term=followed.term, node=followed.node, addresses=followed.addresses, since=followed.since
    )


def next_term(last: p.Claim, node: str, addresses: tuple[Address, ...], members: tuple[str, ...]) -> p.Claim:
    """The winner's claim. All that the last one knew of the job carries over."""
    term = last.term + 1
    return replace(last, term=term, node=node, addresses=addresses, since=term, members=members)


def addressed(final_message: p.HandOver | p.End, node: str) -> p.HandOver | p.End:
    """Only the successor is sent the whole claim."""
    if isinstance(final_message, p.End) or node == final_message.claim.node:
        return final_message
    return p.HandOver(final_message.claim.brief)
