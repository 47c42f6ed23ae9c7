"""Follows `queue.Queue`: the script either hands work to a thread through one, or is fed by it."""

import functools
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torchpass_hpc import guard
from torchpass_hpc.source import user_code
from torchpass_hpc.writes.starts import Starts
from torchpass_hpc.writes.work import Call, Work


@dataclass
class _Traffic:
    given: int = 0
    """Items that the script has put."""
    unfollowed: int = 0
    """The number of the last of those that did not count as in flight."""
    taken: dict[int, int] = field(default_factory=dict)
    """For each thread that reads it, how many items it has dealt with. It has once it asks for the next."""
    in_hand: set[threading.Thread] = field(default_factory=set)
    producers: weakref.WeakSet[Call] = field(default_factory=weakref.WeakSet)
    is_filled_by_threads: bool = False

    def dealt_with(self) -> int:
        ended = sum(not thread.is_alive() for thread in list(self.in_hand))
        return sum(list(self.taken.values())) + ended


def _traffic_of(channel: Any) -> _Traffic:
    members: dict[str, _Traffic] = vars(channel)
    return members.get("_torchpass") or members.setdefault("_torchpass", _Traffic())


def is_idle(thing: Any) -> bool:
    """Whether it is empty, and only the script fills it. Then it holds no state."""
    return isinstance(thing, queue.Queue) and not (thing.qsize() or _traffic_of(thing).is_filled_by_threads)


def follow(starts: Starts, on_start: Callable[[Work], None]) -> None:
    stock_put, stock_get = queue.Queue.put, queue.Queue.get

    @functools.wraps(stock_put)
    def put(self: Any, *args: Any, **kwargs: Any) -> None:
        traffic = _traffic_of(self)
        if not starts.is_on_script_thread():
            traffic.is_filled_by_threads = True
            if call := starts.current_call():
                traffic.producers.add(call)
            return stock_put(self, *args, **kwargs)
        caller = sys._getframe(1)
        caller = caller.f_back if caller.f_back and caller.f_globals is vars(queue) else caller
        is_own = (
            user_code.is_own_code(caller.f_code) or caller.f_globals.get("__name__") == "logging.handlers"
        )
        number = traffic.given + 1
        if not (is_followed := bool(traffic.taken and is_own)):
            traffic.unfollowed = number
        stock_put(self, *args, **kwargs)
        traffic.given = number
        if is_followed:
            name = f"the item put at {os.path.basename(caller.f_code.co_filename)} line {caller.f_lineno}"
            on_start(Work(name, lambda: traffic.dealt_with() >= number or _is_abandoned(traffic)))

    @functools.wraps(stock_get)
    def get(self: Any, *args: Any, **kwargs: Any) -> Any:
        traffic = _traffic_of(self)
        if starts.is_on_script_thread():
            item = stock_get(self, *args, **kwargs)
            traffic.given -= not traffic.is_filled_by_threads
            for producer in list(traffic.producers):
                producer.feeds_script = True
            return item
        thread, ident = threading.current_thread(), threading.get_ident()
        traffic.taken[ident] = traffic.taken.get(ident, 0) + (thread in traffic.in_hand)
        traffic.in_hand.discard(thread)
        item = stock_get(self, *args, **kwargs)
        traffic.in_hand.add(thread)
        count = sum(list(traffic.taken.values())) + len(traffic.in_hand)
        if count > traffic.unfollowed and not traffic.is_filled_by_threads:
            guard.take_item()  # No snapshot has been taken since it was put.
        if call := starts.current_call():
            call.is_fed_by_threads = traffic.is_filled_by_threads
        return item

    queue.Queue.put = put  # type: ignore[method-assign]
    queue.Queue.get = get  # type: ignore[method-assign]


def _is_abandoned(traffic: _Traffic) -> bool:
    return sys._current_frames().keys().isdisjoint(list(traffic.taken))
