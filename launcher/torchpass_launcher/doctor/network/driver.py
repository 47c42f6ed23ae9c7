"""Leads a task on each node of the allocation through the checks, and makes findings of their answers."""

import asyncio
import dataclasses
import os
import secrets
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from torchpass_launcher import reaping
from torchpass_launcher.config.settings import Settings
from torchpass_launcher.doctor import host
from torchpass_launcher.doctor.findings import Finding, error, ok, warning
from torchpass_launcher.doctor.host import nearest_existing
from torchpass_launcher.doctor.network import task
from torchpass_launcher.scheduler.allocation import Allocation
from torchpass_launcher.scheduler.srun import own_program, srun_command
from torchpass_launcher.wording import count, names, size

Answer = TypeVar("Answer")

_TASK = "from torchpass_launcher.cli.main import main; main()"
_ROUND_TIME = 120.0
_DIALLING_TIME = 0.25
"""For each peer, should a firewall let every dial time out."""
_EXIT_TIME = 10.0
_MUST_BE_ALIKE = {
    "torch": "Use one environment on all nodes.",
    "nccl": "Use one environment on all nodes.",
    "nvml": "Ask for one GPU model, with --constraint, and for the same number with --gpus-per-node.",
}
_SLOW = 0.5

Failures = Mapping[str, Mapping[str, str]]
"""For each node, why it does not reach each of those others."""


class NodeChecks:
    """Checks an allocation's nodes and network. It owns the `srun` of their tasks, and an event loop."""

    def __init__(self, allocation: Allocation, settings: Settings, srun_args: Sequence[str]) -> None:
        self.findings: list[Finding] = []
        self.rates: list[task.Rate] = []
        self._settings = settings
        self._allocation = allocation
        self._srun_args = srun_args

    def run(self, directories: Sequence[Path], exports: Mapping[str, str]) -> None:
        with ExitStack() as cleanup:
            markers = {}
            for directory in directories:
                with suppress(OSError):  # The check of the directory itself says so.
                    marker = tempfile.TemporaryDirectory(
                        dir=nearest_existing(directory), prefix=".torchpass-doctor-"
                    )
                    markers[str(directory)] = cleanup.enter_context(marker)
            asyncio.run(
                self._run(task.Brief(secrets.token_bytes(32), self._settings, dict(exports), markers))
            )

    async def _run(self, brief: task.Brief) -> None:
        """One node on which srun cannot start its task ends the whole step, so the others get another."""
        await self._run_step(self._allocation.job_nodes, brief)
        if unstarted := self._collector.unstarted:
            self.findings = list(not_started(unstarted))
            if others := [node for node in self._allocation.job_nodes if node not in unstarted]:
                await self._run_step(others, brief)

    async def _run_step(self, nodes: list[str], brief: task.Brief) -> None:
        self._present, self._collector, parent = nodes, task.Collector(), os.getpid()
        program = own_program("torchpass", _TASK, may_be_contained=bool(self._srun_args))
        # With --overlap, a job that is training can be examined too.
        options = ["--overlap", "--input=all", "--job-name=torchpass-doctor", *self._srun_args]
        allocation = dataclasses.replace(self._allocation, job_nodes=nodes)
        command, env = srun_command(allocation, os.environ, options, [*program, "doctor", "--as-task"])
        try:
            self._srun = await asyncio.create_subprocess_exec(
                *command,
                env=env,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=lambda: reaping.die_with_parent(signal.SIGTERM, parent),
            )
        except OSError as failure:
            text = f"the nodes are not checked: cannot run srun ({failure.strerror})"
            self.findings.append(
                error("nodes", text, "Run the doctor outside the container, with --srun-args.")
            )
            return
        try:
            await self._lead(brief)
        finally:
            await self._end()

    async def _lead(self, brief: task.Brief) -> None:
        first_look = host.DEADLINE + self._settings.health.probe_timeout
        examined = await self._ask(brief, task.HostChecked, first_look)
        self.findings += merge_findings({node: answer.findings for node, answer in examined.items()})
        if len(examined) < 2:
            return
        peers = task.Peers({node: answer.addresses for node, answer in examined.items()})
        reached = await self._ask(peers, task.Reached, _DIALLING_TIME * len(examined))
        failures = {node: each.failures for node, each in reached.items()}
        self.findings += judge_reach(failures)
        sources = {
            node: (source, (*filter(None, [examined[source].fast]), *examined[source].addresses))
            for node, source in pair_up(failures).items()
        }
        measured = await self._ask(task.Sources(sources), task.Measured)
        self.rates = [each.rate for each in measured.values() if each.rate]
        self.findings += judge_rates(measured)

    async def _ask(
        self, order: msgspec.Struct, kind: type[Answer], more_time: float = 0.0
    ) -> dict[str, Answer]:
        """In Slurm's order. A node that gives no answer is reported, and not waited for again."""
        assert self._srun.stdin and self._srun.stdout
        self._srun.stdin.write(msgspec.json.encode(order) + b"\n")
        answers: dict[str, Answer] = {}
        ended: set[str] = set()
        deadline = time.monotonic() + _ROUND_TIME + more_time
        with suppress(asyncio.TimeoutError):
            while set(self._present) - {*answers, *ended}:
                with suppress(ValueError):  # A line without end, or an answer of another version.
                    line = await asyncio.wait_for(self._srun.stdout.readline(), deadline - time.monotonic())
                    if not line:
                        break
                    text = line.decode(errors="replace")
                    ended |= task.ended_nodes(text)
                    if whole := self._collector.take(text):
                        answers[whole[0]] = msgspec.json.decode(whole[1], type=kind)
        if silent := [node for node in self._present if node not in answers]:
            self.findings.append(silence(silent, self._collector.last_other))
        self._present = [node for node in self._present if node in answers]
        return {node: answers[node] for node in self._present}

    async def _end(self) -> None:
        """The tasks end with their input. srun waits for ever on a node that has died."""
        assert self._srun.stdin
        self._srun.stdin.close()
        for stop in (self._srun.terminate, self._srun.kill):
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._srun.wait(), _EXIT_TIME)
                return
            with suppress(ProcessLookupError):
                stop()
        await self._srun.wait()


def merge_findings(by_node: Mapping[str, Sequence[Finding]]) -> Iterator[Finding]:
    """What many nodes say is said once."""
    holders = defaultdict(list)
    for node, findings in by_node.items():
        for finding in findings:
            holders[finding].append(node)
    yield from (replace(finding, nodes=tuple(nodes)) for finding, nodes in holders.items())
    for check, fix in _MUST_BE_ALIKE.items():
        if sum(finding.check == check and finding.level == "ok" for finding in holders) > 1:
            yield warning(
                check, "the nodes differ in this, so one may not be able to stand in for another", fix
            )


def silence(nodes: Sequence[str], last_words: str) -> Finding:
    text = "the doctor's task gave no answer" + (f" ({last_words})" if last_words else "")
    fix = "Check that `srun hostname` works there, and that this torchpass is installed at the same path."
    return error("nodes", text, fix, nodes=tuple(nodes))


def not_started(reasons: Mapping[str, str]) -> Iterator[Finding]:
    fix = "Tell the admins, and keep the node out of jobs with --exclude."
    return merge_findings(
        {node: [error("nodes", f"srun cannot start a task ({why})", fix)] for node, why in reasons.items()}
    )


def judge_reach(failures: Failures) -> Iterator[Finding]:
    callers = defaultdict(list)
    for node, unreached in failures.items():
        for peer in unreached:
            callers[peer].append(node)
    fix = "Admins: allow TCP between the nodes. Behind a firewall, set network.port_range to its open ports."
    for peer, nodes in sorted(callers.items()):
        text = f"cannot be reached from {names(nodes)} ({failures[nodes[0]][peer]})"
        yield error("network", text, fix, nodes=(peer,))
    if len(failures) > 1 and not callers:
        yield ok("network", f"all {len(failures)} nodes reach each other")


def pair_up(failures: Failures) -> dict[str, str]:
    """A ring: each node fetches from the next one that it reaches."""
    nodes, pairs = list(failures), {}
    for index, node in enumerate(nodes):
        others = (nodes[(index + step) % len(nodes)] for step in range(1, len(nodes)))
        if source := next((each for each in others if each not in failures[node]), None):
            pairs[node] = source
    return pairs


def judge_rates(measured: Mapping[str, task.Measured]) -> Iterator[Finding]:
    for node, each in measured.items():
        if each.trouble:
            fix = "Check that network's link, routes and MTU on both nodes, or set transfer.interface."
            yield (warning if each.rate else error)("network", each.trouble, fix, nodes=(node,))
    if not (rates := [each.rate for each in measured.values() if each.rate]):
        return
    speeds = [rate.bytes_per_second for rate in rates]
    usual, interfaces = (
        statistics.median_high(speeds),
        " and ".join(sorted({rate.interface for rate in rates})),
    )
    spread = f"{size(min(speeds))}/s to {size(max(speeds))}/s in {count(len(rates), 'transfer')} at once"
    yield ok("network", f"state moves at {size(usual)}/s over {interfaces} ({spread})")
    for rate in rates:
        if rate.bytes_per_second < _SLOW * usual:
            text = f"state from {rate.source} comes at only {size(rate.bytes_per_second)}/s"
            fix = (
                "Run the doctor again while the nodes are idle. If it stays, have both nodes' links checked."
            )
            yield warning("network", text, fix, nodes=(rate.node,))
