"""Waiting, with a deadline, for what may hang: a filesystem, a child, a peer or a task."""

import asyncio
import itertools
import math
import select
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent import futures
from contextlib import suppress
from typing import Any, TypeVar

Result = TypeVar("Result")

_INTERVAL = 0.25


def start(call: Callable[[], Result]) -> "futures.Future[Result]":
    """On a thread for which neither an event loop nor Python's exit waits."""
    future: futures.Future[Result] = futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


async def attempt(call: Callable[[], Result], timeout: float | None) -> Result | None:
    return await within(timeout, asyncio.wrap_future(start(call)))


async def within(timeout: float | None, work: Awaitable[Result]) -> Result | None:
    """None if it fails with an OSError, or takes longer."""
    with suppress(OSError, asyncio.TimeoutError):
        return await asyncio.wait_for(work, timeout)
    return None


async def until(is_done: Callable[[], object], timeout: float, interval: float = 0.02) -> bool:
    deadline = time.monotonic() + timeout
    while not is_done() and time.monotonic() < deadline:
        await asyncio.sleep(interval)
    return bool(is_done())


def spawn(tasks: set[asyncio.Task[None]], work: Coroutine[Any, Any, Any]) -> asyncio.Task[None]:
    """`tasks` holds it while it runs, which the event loop does not."""
    task = asyncio.create_task(work)
    tasks.add(task)
    task.add_done_callback(tasks.discard)
    return task


def intervals(seconds: float) -> Iterator[float]:
    """Wait for each in turn. However long this process stands still, it loses only one."""
    count = max(2, math.ceil(seconds / _INTERVAL))
    return itertools.repeat(seconds / count, count)


def is_ready(descriptor: int, seconds: float | None, event: int = select.POLLIN) -> bool:
    """Not by `select`, which refuses descriptors from 1,024 up. A large job's coordinator has those."""
    poller = select.poll()
    poller.register(descriptor, event)
    return bool(poller.poll(None if seconds is None else 1000 * seconds))
