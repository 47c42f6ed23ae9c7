"""The monitors that the script has begun during training. Snapshots hold them, so a new process has them too.

A monitor is a thread that is nothing but a loop, and that sleeps or waits on a queue between its turns.
"""

import threading
from collections.abc import Callable
from typing import Any

from torchpass_hpc.refusal import Refusal

Monitor = tuple[threading.Thread, str, Callable[..., Any] | None, tuple[Any, ...], dict[str, Any], bool]
"""The thread, its name in messages, and its target, arguments and daemon flag."""

_known: dict[threading.Thread, Monitor] = {}


def add(thread: threading.Thread, name: str) -> None:
    own = vars(thread)
    if thread not in _known and "_target" in own:
        _known[thread] = (thread, name, own["_target"], own["_args"], own["_kwargs"], thread.daemon)


def discard(thread: threading.Thread | None) -> None:
    if thread:
        _known.pop(thread, None)


def includes(thread: threading.Thread) -> bool:
    return thread in _known


def capture() -> tuple[Monitor, ...]:
    return tuple(_known.values())


def restore(saved: tuple[Monitor, ...]) -> None:
    wanted = {each[0]: each for each in saved}
    for thread, name, *_ in capture():
        if thread not in wanted and thread.is_alive():
            raise Refusal(f"{name} is newer than the snapshot, and would be begun twice")
    _known.clear()
    _known.update(wanted)


def start_missing(start: Callable[[threading.Thread, str], None]) -> None:
    """Each on the handle that the script's variables hold, so that `join` waits for it."""
    for thread, name, target, args, kwargs, is_daemon in capture():
        if not thread.is_alive():
            threading.Thread.__init__(thread, target=target, args=args, kwargs=kwargs, daemon=is_daemon)
            start(thread, name)
