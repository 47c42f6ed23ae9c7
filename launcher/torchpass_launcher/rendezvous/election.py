"""Counts a roll call."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from torchpass_launcher.rendezvous import protocol as p

PRESUMED_LOST = 1.2
"""In heartbeat timeouts: by then a coordinator with a majority has fenced a silent node out."""
_WINDOW = 0.5
_LEAST_WINDOW = 2.0


@dataclass(frozen=True)
class Ballot:
    last: p.Claim
    votes: Mapping[str, str]
    """For each agent that has answered, the node that it wants."""
    open_for: float
    silent_for: float
    """Since the counting agent last heard from the coordinator."""
    coordinator_is_dead: bool
    """Its node is up, and nothing listens on its port."""
    timeout: float


def decide(ballot: Ballot, node: str) -> tuple[str, ...]:
    """The members of the next term, if `node` has won it."""
    last, votes = ballot.last, ballot.votes
    electorate = [name for name in last.members if not (ballot.coordinator_is_dead and name == last.node)]
    support = Counter(votes.values())
    if votes.get(node) != node:
        return ()
    if support[node] > len(electorate) / 2:
        # Those that have yet to answer get their chance to join.
        return tuple(name for name in electorate if name != last.node or votes.get(name) == node)
    window = max(_WINDOW * ballot.timeout, _LEAST_WINDOW)
    has_stepped_aside = ballot.coordinator_is_dead or last.node in votes
    is_closed = ballot.open_for > window and (
        has_stepped_aside or ballot.silent_for > PRESUMED_LOST * ballot.timeout + window
    )
    winner = max((name for name in last.members if support[name]), key=support.__getitem__)
    return (
        tuple(name for name in electorate if votes.get(name) == node) if is_closed and winner == node else ()
    )
