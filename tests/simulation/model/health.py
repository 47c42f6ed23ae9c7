"""A node's findings, and its one GPU with perhaps a spare. See agent/health_link.py."""

from msgspec.structs import replace

from torchpass_hpc.wire import messages as m
from torchpass_launcher.config.health_policy import Policy
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.findings import Finding


class Watcher:
    def __init__(self, world, supervisor, report):
        self.latest = p.Health()
        self._world = world
        self._supervisor = supervisor
        self._report = report
        self._hardware = p.Health()
        self._gpu = self._last_gpu = 0
        self._on_old_gpu = {}
        """For each GPU that was replaced, the workers that ran on it."""
        self._found = {}
        self._confirmed = {}
        self._taint = None
        supervisor.after_order = self._after_order

    def equip(self, model, domain, spare_gpus):
        self._hardware = p.Health(has_gpus=True, model=model, nvlink_domain=domain)
        self._last_gpu = spare_gpus
        self._update()

    def find(self, signal):
        rule, gpu = Policy(self._world.settings.health).rule(signal), str(self._gpu)
        if signal == "check":
            finding = Finding(signal, "scratch", "the check scratch exits with status 1", rule.action)
        else:
            since = self._world.now if rule.taints else None
            finding = Finding(signal, gpu, f"GPU {gpu} shows {signal}", rule.action, True, since)
        self._found[finding.key] = finding
        if (
            finding.is_of_gpu
            and finding.acts
            and self._gpu < self._last_gpu
            and not self._world.shape.log_only
        ):
            self._on_old_gpu[gpu] = list(self._supervisor.workers.values())
            self._gpu += 1
        self._update()

    def clear(self):
        self._found.clear()
        self._confirmed.pop(("check", "scratch"), None)
        self._update()

    def corrupt(self, steps):
        workers = [each for each in self._supervisor.workers.values() if not each.is_tentative]
        if workers and not self._taint and not self._world.shape.log_only:
            latest = min(max(self._supervisor.memory.snapshots.get(each.rank) or [-1]) for each in workers)
            trusted = (0, latest - steps) if latest >= steps else None
            self._taint = p.Taint(trusted, f"GPU {self._gpu} shows ecc_uncorrected")
        self.find("ecc_uncorrected")

    def take(self, order):
        if isinstance(order, p.CheckGpus):
            self._report(p.GpusChecked(order.attempt))
        elif order.finding.signal != "check" or order.finding.key in self._found:
            self._confirmed[order.finding.key] = order.finding
            self._update()

    def _after_order(self, order):
        if self._taint and isinstance(order, m.Commit):
            trusted = self._taint.trusted
            if order.boundary is None or (trusted and order.boundary <= trusted):
                self._taint = None
        if self.latest.findings:
            self._update()

    def _update(self):
        findings = tuple(map(self._in_context, (self._found | self._confirmed).values()))
        health = replace(self._hardware, findings=findings, taint=self._taint)
        if health != self.latest:
            self.latest = health
            self._report(health)

    def _in_context(self, finding):
        if not (finding.acts and finding.subject in self._on_old_gpu):
            return finding
        if any(each in self._on_old_gpu[finding.subject] for each in self._supervisor.workers.values()):
            return replace(finding, is_replaced=True)
        return replace(finding, action="log", is_confirmed=False, is_replaced=False)
