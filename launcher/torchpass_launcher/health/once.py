"""Probes this node by itself, with no job: `python -m torchpass_launcher.health.once`."""

import os
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
import psutil
from msgspec.structs import replace

from torchpass_launcher import errors
from torchpass_launcher.config import loader
from torchpass_launcher.config.health_policy import RULES, Policy
from torchpass_launcher.config.settings import HealthRule, HealthSettings, Settings
from torchpass_launcher.console import complain
from torchpass_launcher.files import replace_file
from torchpass_launcher.health.infiniband import Sighting
from torchpass_launcher.health.watcher import Watcher
from torchpass_launcher.protocol.findings import time_for_retry

# NHC allows 30 s, and Slurm kills a HealthCheckProgram after a minute.
_USUAL_DEADLINE = 24.0
_DEADLINE = 45.0
_LONGEST_SUSTAIN = 15.0
_LONGEST_INTERVAL = 1.0
# In so short a look, a hot room or a power cap would condemn every busy node.
_PASSING = ("hw_slowdown", "sw_slowdown", "temperature", "temperature_trend")


class _Sightings(msgspec.Struct):
    version: Literal[1]
    ports: dict[str, Sighting]


def reasons_to_drain(
    settings: Settings, configured_gpus: int = 0, sightings: Path | None = None
) -> list[str]:
    """Why the policy would take ranks off this node, the worst first. Empty if it is healthy.

    It runs the checks in `settings`, so a privileged caller must read those from the site's file alone.
    The file `sightings` tells the next call which ports were up. It must not outlast a reboot.
    Call it once in a process: the watcher ends with that.
    """
    health = _hurried(settings.health)
    env = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_")}
    looked = threading.Event()
    node = env.get("SLURMD_NODENAME") or socket.gethostname()
    watcher = Watcher(health, node, env, looked.set, configured_gpus, _recall(sightings))
    two_runs = (2 * (check.timeout + 2 * health.interval) for check in health.checks)
    patience = min(_DEADLINE, max([_USUAL_DEADLINE, *two_runs]))
    deadline = time.monotonic() + patience

    def wait_for_looks(since: float) -> None:
        while not watcher.has_looked(since) and looked.wait(deadline - time.monotonic()):
            looked.clear()

    watcher.start()
    wait_for_looks(0.0)
    # A rate takes two looks, and a check that fails must do so twice.
    first, looked_at = {finding.key for finding in watcher.findings()}, time.monotonic()
    wait_for_looks(looked_at)
    while watcher.suspected() and time.monotonic() < deadline:
        looked.wait(deadline - time.monotonic())
        looked.clear()
    found = [
        each
        for each in watcher.findings()
        if each.acts
        if time_for_retry(each, health) <= (time.monotonic() - looked_at if each.key in first else 0.0)
    ]
    for source in watcher.behind(looked_at):
        complain(f"{source} have not come twice in {patience:g} s", "warning")
    for finding in watcher.findings():
        if not finding.acts:
            complain(finding.text, "warning")
    if sightings and watcher.ports.sightings:
        _remember(sightings, watcher.ports.sightings)
    for child in psutil.Process().children(recursive=True):  # Each has a session of its own.
        with suppress(psutil.Error):
            child.kill()
    return [each.text for each in sorted(found, key=lambda each: each.urgency)]


def _recall(path: Path | None) -> dict[str, Sighting]:
    with suppress(OSError, ValueError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=_Sightings).ports if path else {}
    return {}


def _remember(path: Path, ports: dict[str, Sighting]) -> None:
    try:
        path.parent.mkdir(0o755, exist_ok=True)
        replace_file(path, msgspec.json.encode(_Sightings(1, ports)), 0o644)
    except OSError as error:
        complain(f"cannot write {path} ({error.strerror}), so a port that goes down may be missed", "warning")


def _hurried(health: HealthSettings) -> HealthSettings:
    policy, own = Policy(health), {rule.name: rule for rule in health.policy}
    for name in RULES:
        sustain = policy.rule(name).sustain or 0.0
        # The fabric takes a moment to come up after a boot, and no coordinator is here to wait for that.
        if sustain > _LONGEST_SUSTAIN or (name == "fabric_down" and not sustain):
            own[name] = replace(own.get(name, HealthRule(name)), sustain=_LONGEST_SUSTAIN)
    own |= {name: HealthRule(name, "ignore") for name in _PASSING}
    return replace(
        health,
        interval=min(health.interval, _LONGEST_INTERVAL),
        probe_timeout=min(health.probe_timeout, _USUAL_DEADLINE - 3 * _LONGEST_INTERVAL),
        policy=tuple(own.values()),
    )


def main() -> int:
    try:
        settings = loader.load(None, os.environ).settings
    except errors.UsageError as error:
        complain(str(error))
        return errors.BAD_USAGE
    reasons = reasons_to_drain(settings)
    print("\n".join(reasons) or "nothing condemns this node")
    return 1 if reasons and not settings.health.log_only else 0


if __name__ == "__main__":
    sys.exit(main())
