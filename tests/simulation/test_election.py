"""The heartbeat timeout is 10 s here: an election's window is 5 s, and a node is presumed lost after 11 s."""

import pytest

from torchpass_launcher.coordinator.election import VoteCount, decide
from torchpass_launcher.protocol import messages as p


def winners(members, votes, open_for, silent_for, is_dead=False):
    """Nodes are letters, and `a` has been the coordinator. A vote "cb" is c's for b."""
    last = p.Claim(1, "a", (), members=tuple(members))
    vote_count = VoteCount(last, dict(votes.split()), open_for, silent_for, is_dead, 10.0)
    return {node: "".join(won) for node in members if (won := decide(vote_count, node))}


def test_a_majority_wins_at_once_and_keeps_those_that_have_yet_to_answer():
    assert winners("abcde", "bb cb db", 0.1, 12.1) == {"b": "bcde"}


def test_a_dead_coordinator_does_not_count_towards_the_majority():
    assert winners("ab", "bb", 0.1, 0.1, is_dead=True) == {"b": "b"}


@pytest.mark.parametrize(("silent_for", "expected"), [(9.9, {}), (10.1, {"b": "bc"})])
def test_a_majority_waits_until_a_silent_coordinator_has_frozen_its_workers(silent_for, expected):
    assert winners("abc", "bb cb", 0.1, silent_for) == expected


def test_a_coordinator_that_votes_with_the_majority_stays_a_member():
    assert winners("abc", "ab bb cb", 0.1, 0.1) == {"b": "abc"}


@pytest.mark.parametrize(("open_for", "expected"), [(4.9, {}), (5.1, {"a": "ab"})])
def test_a_tie_goes_to_the_lowest_node_once_the_window_has_closed(open_for, expected):
    assert winners("abcd", "aa ba cc dc", open_for, 13.0) == expected


def test_the_larger_of_two_minorities_wins():
    assert winners("abcde", "aa cc dc", 5.1, 13.0) == {"c": "cd"}


@pytest.mark.parametrize(("silent_for", "expected"), [(15.9, {}), (16.1, {"b": "b"})])
def test_a_lone_node_leaves_the_coordinator_time_to_fence_it_out(silent_for, expected):
    assert winners("ab", "bb", 5.1, silent_for) == expected


@pytest.mark.parametrize(("open_for", "expected"), [(10.9, {}), (11.1, {"b": "b"})])
def test_a_member_that_has_not_answered_is_left_out_only_after_its_lease(open_for, expected):
    assert winners("abc", "bb", open_for, open_for, is_dead=True) == expected


def test_the_runner_up_may_claim_if_the_winner_never_does():
    assert "c" not in winners("abc", "bb cc", 30.0, 42.0)
    assert winners("abc", "bb cc", 35.0, 47.0)["c"] == "c"


def test_a_node_that_votes_for_another_does_not_win():
    assert "c" not in winners("abcde", "cb dc ec", 100.0, 100.0)
