"""Finds the workers that hang at their exit, and ends them when the coordinator says so.

One that computes, writes or uses the network is never hung, nor is one that waits in the script's code.
One that polls or waits for a child may be slow or hung, and gets much longer than one that is blocked.
"""

import asyncio
import functools
import os
import signal
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import psutil

from torchpass_hpc.wire import messages as m
from torchpass_launcher import background
from torchpass_launcher.agent.workers import activity, stacks
from torchpass_launcher.agent.workers.processes import Worker, Workers
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.stacks import RankStacks
from torchpass_launcher.reaping import catches, signal_thread

_SAMPLES = 12
"""In one timeout."""
_SHORTEST_INTERVAL = 0.5
"""The kernel counts CPU time in hundredths of a second."""
_TIMEOUTS_FOR_A_REPLY = 5
"""A server may take minutes to confirm a large upload."""
_TIMEOUTS_FOR_A_SLEEP = 5
"""A handler that sleeps for a set time may save something next. A sleep that ends later is a hang."""
_TIMEOUTS_FOR_A_POLL = 15
"""What it waits for may be going on elsewhere, as an upload does. Nothing shows whether that will end."""
_MOST_INTERRUPTS = 2
_TIME_TO_ANSWER = 20.0
"""Long, so that a crowded machine does not pass for a deadlock."""
_MAY_HANG = (psutil.STATUS_SLEEPING, psutil.STATUS_RUNNING)


class ExitWatch:
    """Has a task for each worker that is near its end. Called on the agent's event loop."""

    def __init__(
        self,
        node: str,
        timeout: float | None,
        workers: Workers,
        read_stacks: Callable[[Worker, float], Awaitable[RankStacks]],
        report: Callable[[m.Notice], None],
        on_change: Callable[[], None],
    ) -> None:
        self._node, self._timeout, self._workers = node, timeout, workers
        self._read_stacks, self._report, self._on_change = read_stacks, report, on_change
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def follow(self, worker: Worker) -> None:
        """After any change in how near it is to its end."""
        if earlier := self._tasks.pop(worker.rank, None):
            earlier.cancel()
        worker.exit_hang = None
        if self._timeout and (worker.is_exiting or worker.has_closed):
            self._tasks[worker.rank] = asyncio.create_task(self._watch(worker, self._timeout))

    def hangs(self) -> dict[int, p.ExitHang]:
        return {worker.rank: worker.exit_hang for worker in self._workers.running() if worker.exit_hang}

    def interrupt(self) -> None:
        for worker in self._workers.running():
            if worker.exit_hang == "waiting":
                worker.exit_interrupts += 1
                self.follow(worker)
                if catches(worker.script_pid, signum := signal.SIGRTMIN + m.EXIT_SIGNAL_OFFSET):
                    with suppress(OSError):
                        signal_thread(worker.script_pid, worker.script_pid, signum)

    def kill(self) -> list[Worker]:
        stuck = [worker for worker in self._workers.running() if worker.exit_hang == "stuck"]
        for worker in stuck:
            worker.is_killed_for_hang = True
            with suppress(OSError):
                os.kill(worker.pid, signal.SIGKILL)
        return stuck

    async def _watch(self, worker: Worker, timeout: float) -> None:
        interval = max(timeout / _SAMPLES, _SHORTEST_INTERVAL)
        measure = functools.partial(activity.measure, worker.pid, worker.start.store.port)
        before, idle, slept = None, 0.0, 0.0
        woke_at: dict[int, float] = {}
        while any(each is worker for each in self._workers.running()):
            await asyncio.sleep(interval)
            now = await background.attempt(measure, timeout)
            is_awake = stacks.state_of(worker.script_pid) in _MAY_HANG
            hang = worker.exit_hang
            if now and before:
                woke_at |= dict.fromkeys(now.woken_since(before) | now.awaiting_child, time.monotonic())
            if not (now and before and is_awake) or now.shows_work_since(before, interval):
                hang, idle, slept = None, 0.0, 0.0
            elif worker.is_exiting and _ends_within(
                now.wakes_at & before.wakes_at, _TIMEOUTS_FOR_A_SLEEP * timeout - slept
            ):
                hang, idle, slept = None, 0.0, slept + idle + interval
            elif (idle := idle + interval) >= timeout and not hang:
                polling = {thread for thread, at in woke_at.items() if at > time.monotonic() - timeout}
                hang = await self._judge(worker, idle, timeout, now.awaits_reply, polling)
                now = await background.attempt(measure, timeout)  # Writing its stacks was no work.
            before = now
            if hang != worker.exit_hang:
                worker.exit_hang = hang
                self._on_change()

    async def _judge(
        self, worker: Worker, idle: float, timeout: float, awaits_reply: bool, polling: set[int]
    ) -> p.ExitHang | None:
        found = await self._read_stacks(worker, min(idle, _TIME_TO_ANSWER))
        main = found.threads[0] if found.threads else ()
        is_deadlocked = stacks.NO_PYTHON in found.note or any(
            call.endswith(" in destroy_process_group") for call in main
        )
        who = f"rank {worker.rank} on {self._node} (pid {found.pid})"
        where = f", at {main[-1]}" if main else ""
        if not is_deadlocked:
            if not worker.is_exiting:
                return None
            waits, longest = worker.exit_waits, _TIMEOUTS_FOR_A_POLL * timeout
            if idle < longest and (waits.is_for_child or polling.intersection(waits.threads)):
                text = (
                    f"{who} is slow to exit{where}. It polls or waits for a child process, so it counts as "
                    f"hung only after {longest:.0f} s without work ({_TIMEOUTS_FOR_A_POLL} times "
                    "recovery.exit_timeout)"
                )
                self._report(m.Notice(text, topic=f"slow exit of {worker.rank}"))
                return None
            if awaits_reply and idle < _TIMEOUTS_FOR_A_REPLY * timeout:
                return None
        text = (
            f"{who} hangs at its exit{where}. It has done nothing for {idle:.0f} s, and is ended once no "
            "other rank is at work (recovery.exit_timeout)"
        )
        self._report(m.Notice(text, topic=f"exit of {worker.rank}, {worker.exit_interrupts}"))
        return "stuck" if is_deadlocked or worker.exit_interrupts >= _MOST_INTERRUPTS else "waiting"


def _ends_within(deadlines: set[float], seconds: float) -> bool:
    return seconds > 0 and any(each < time.monotonic() + seconds for each in deadlines)
