"""Calls to a filesystem that may hang. Neither an event loop nor Python's exit waits for their threads."""

import asyncio
import threading
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import TypeVar

Result = TypeVar("Result")


def start(call: Callable[[], Result]) -> "futures.Future[Result]":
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
    """None if it fails with an OSError, or takes longer."""
    with suppress(OSError, asyncio.TimeoutError):
        return await asyncio.wait_for(asyncio.wrap_future(start(call)), timeout)
    return None
