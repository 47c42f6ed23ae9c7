"""Probes this node by itself, with no job: `python -m torchpass_launcher.health.once`."""

import os
import socket
import sys
import threading
import time
from contextlib import suppress

import psutil
from msgspec.structs import replace

from torchpass_launcher import errors
from torchpass_launcher.config import loader
from torchpass_launcher.config.health_policy import RULES, Policy
from torchpass_launcher.config.settings import HealthRule, HealthSettings, Settings
from torchpass_launcher.console import complain
from torchpass_launcher.health.watcher import Watcher
from torchpass_launcher.protocol.findings import time_for_retry

# Slurm kills a HealthCheckProgram after a minute.
_DEADLINE = 45.0
_LONGEST_SUSTAIN = 20.0
_LONGEST_INTERVAL = 2.0
# In so short a look, a hot room or a power cap would condemn every busy node.
_PASSING = ("hw_slowdown", "temperature", "temperature_trend")


def reasons_to_drain(settings: Settings) -> list[str]:
    """Why the policy would take ranks off this node, the worst first. Empty if it is healthy.

    It runs the checks in `settings`, so a privileged caller must read those from the site's file alone.
    Call it once in a process: the watcher ends with that.
    """
    health = _hurried(settings.health)
    env = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_")}
    looked = threading.Event()
    node = env.get("SLURMD_NODENAME") or socket.gethostname()
    watcher = Watcher(health, node, env, looked.set, from_boot=True)
    deadline = time.monotonic() + _DEADLINE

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
        if each.acts and each.signal not in _PASSING
        if time_for_retry(each, health) <= (time.monotonic() - looked_at if each.key in first else 0.0)
    ]
    for source in watcher.behind(looked_at):
        complain(f"{source} have not come twice in {_DEADLINE:g} s", "warning")
    for child in psutil.Process().children(recursive=True):  # Each has a session of its own.
        with suppress(psutil.Error):
            child.kill()
    return [each.text for each in sorted(found, key=lambda each: each.urgency)]


def _hurried(health: HealthSettings) -> HealthSettings:
    policy, own = Policy(health), {rule.name: rule for rule in health.policy}
    for name in RULES:
        if (policy.rule(name).sustain or 0.0) > _LONGEST_SUSTAIN:
            own[name] = replace(own.get(name, HealthRule(name)), sustain=_LONGEST_SUSTAIN)
    return replace(health, interval=min(health.interval, _LONGEST_INTERVAL), policy=tuple(own.values()))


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
