"""Runs each source on a thread of its own, so that one that hangs holds up nothing else."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from torchpass_launcher.config.health_policy import Policy
from torchpass_launcher.config.settings import HealthSettings
from torchpass_launcher.health.checks import Check
from torchpass_launcher.health.findings import Judge, Look
from torchpass_launcher.health.gpus import GpuSource
from torchpass_launcher.health.infiniband import Ports, Sighting
from torchpass_launcher.health.readings import Gpu
from torchpass_launcher.protocol.findings import Finding

NODE_VARIABLE = "TORCHPASS_NODE"
_GPUS = "GPUs"


@dataclass(frozen=True)
class _View:
    began: float = -math.inf
    """Of the latest look. Infinite once there will be no more."""
    findings: tuple[Finding, ...] = ()
    suspected: tuple[str, ...] = ()
    gaps: tuple[str, ...] = ()


class Watcher:
    """Watches this node's health. It owns a thread for each source, and any thread may read the results."""

    def __init__(
        self,
        settings: HealthSettings,
        node: str,
        env: Mapping[str, str],
        on_look: Callable[[], object],
        configured_gpus: int | None = None,
        sightings: Mapping[str, Sighting] | None = None,
    ) -> None:
        """`on_look` is called on the sources' threads. The last two are for a look with no job."""
        env = {**env, NODE_VARIABLE: node}
        self.gpu_source = GpuSource(settings, env, configured_gpus)
        self.ports = Ports(settings, sightings)
        self.patience = max([settings.probe_timeout, *(check.timeout for check in settings.checks)])
        """For the first look of every source."""
        self._policy = Policy(settings)
        self._on_look = on_look
        self._sources = {_GPUS: self.gpu_source.looks(), "InfiniBand ports": self.ports.looks()}
        for check in settings.checks:
            self._sources[f"the results of {check.name}"] = Check(check, settings.interval, env).looks()
        self._views = dict.fromkeys(self._sources, _View())

    def start(self) -> None:
        for source in self._sources.items():
            threading.Thread(target=self._follow, args=source, daemon=True).start()

    @property
    def gpus(self) -> tuple[Gpu, ...] | None:
        return self.gpu_source.gpus

    def hurry_gpus(self) -> None:
        self.gpu_source.hurry()

    def has_looked(self, since: float = 0.0, only_at_gpus: bool = False) -> bool:
        return _GPUS not in self.behind(since) if only_at_gpus else not self.behind(since)

    def behind(self, since: float) -> list[str]:
        return [name for name, view in self._views.items() if view.began < since]

    def findings(self) -> list[Finding]:
        return [finding for view in self._views.values() for finding in view.findings]

    def suspected(self) -> tuple[str, ...]:
        return tuple(sorted({signal for view in self._views.values() for signal in view.suspected}))

    def gaps(self) -> tuple[str, ...]:
        return tuple(gap for view in self._views.values() for gap in view.gaps)

    def _follow(self, name: str, looks: Iterator[Look]) -> None:
        judge = Judge(self._policy)
        try:
            for look in looks:
                self._views[name] = _View(look.began, *judge.weigh(look.signs, time.monotonic()), look.gaps)
                self._on_look()
            self._views[name] = replace(self._views[name], began=math.inf)
        except Exception as error:  # A broken watcher must stop nothing.
            self.gpu_source.is_blind |= name == _GPUS
            self._views[name] = _View(math.inf, gaps=(f"{name} are no longer watched: {error!r}",))
        self._on_look()
