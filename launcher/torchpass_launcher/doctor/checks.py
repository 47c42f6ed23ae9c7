"""Runs every check that applies here, in the order in which they are shown."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from torchpass_launcher.config import loader
from torchpass_launcher.config.settings import Settings
from torchpass_launcher.doctor import slurm_site
from torchpass_launcher.doctor.findings import Finding, note, ok, refusal, warning
from torchpass_launcher.doctor.host import check_directory, check_host
from torchpass_launcher.doctor.network.driver import NodeChecks
from torchpass_launcher.doctor.network.task import Rate
from torchpass_launcher.doctor.script.checks import Script, without_contradictions
from torchpass_launcher.doctor.script.conversion import Conversion
from torchpass_launcher.doctor.script.edits import diff
from torchpass_launcher.errors import UsageError
from torchpass_launcher.report.registry import DEFAULT_PARENT
from torchpass_launcher.scheduler.allocation import Allocation
from torchpass_launcher.scheduler.srun import current_nodes

Section = tuple[str, list[Finding]]


@dataclasses.dataclass
class Checks:
    """One run of the doctor: the site, the batch script, this host and the other nodes."""

    script: Script | None
    site_config: str | None
    state_dir: str | None
    srun_args: Sequence[str]
    rates: list[Rate] = dataclasses.field(default_factory=list)

    def sections(self) -> Iterator[Section]:
        script = self.script
        exports = script.exports if script else {}
        env = {**os.environ, **exports}
        allocation = Allocation.from_environment(env)
        site = slurm_site.read_site()
        partition = slurm_site.partition_of(site, script.request if script else None, env)
        settings, loading = self._load(env, partition)
        yield "site", [loading, *slurm_site.check_site(site, settings, partition)]

        if script:
            yield "script", _check_script(script, site, settings, partition)

        is_alone = allocation is not None and not allocation.step
        has_peers = allocation is not None and len(allocation.job_nodes) > 1
        directories = self._directories(settings)
        guess_sharing = not site.trouble and not (is_alone and has_peers)
        stored = [
            each for path, name in directories.items() for each in check_directory(path, name, guess_sharing)
        ]
        if "--state-dir" not in directories.values():
            text = "the state directory depends on what only the running script knows, so it is not checked"
            stored.append(note("storage", text, "Name it in the doctor's --state-dir."))
        if allocation and is_alone:
            yield "host", stored
            nodes = current_nodes(allocation.job_id) or allocation.job_nodes
            node_checks = NodeChecks(
                dataclasses.replace(allocation, job_nodes=nodes), settings, self.srun_args
            )
            node_checks.run(list(directories), exports)
            self.rates = node_checks.rates
            yield "nodes", node_checks.findings
        else:
            node = allocation.step.node if allocation and allocation.step else ""
            yield "host", [*check_host(settings, node, env), *stored]
            if not site.trouble:
                fix = "Run `salloc --nodes=2 torchpass doctor`, with the job's own options and no srun."
                yield "nodes", [note("nodes", "the other nodes and the network are not checked", fix)]

    def fix(self, script: Script) -> tuple[str, list[Finding]]:
        """The diff that converts the script, and what there is still to say of the result."""
        env, site = {**os.environ, **script.exports}, slurm_site.read_site()
        partition = slurm_site.partition_of(site, script.request, env)
        settings, loading = self._load(env, partition)
        conversion = Conversion(script, settings, site.config)
        found = _check_script(script.with_text(conversion.text), site, settings, partition)
        findings = [*([] if loading.level == "ok" else [loading]), *conversion.findings, *found]
        return diff(script.path, script.raw, conversion.text), without_contradictions(findings)

    def _load(self, env: Mapping[str, str], partition: str | None) -> tuple[Settings, Finding]:
        """The other checks go on with the defaults if a file is bad."""
        named = self.site_config or (self.script.site_config if self.script else None)
        try:
            loaded = loader.load(named, env, partition)
        except UsageError as refused:
            return Settings(), refusal("settings", refused)
        if loaded.unknown:
            fix = "Jobs skip it. Correct the key, or install the release that has it."
            return loaded.settings, warning("settings", loaded.unknown[0], fix)
        return loaded.settings, ok("settings", "settings from " + (", ".join(loaded.files) or "the defaults"))

    def _directories(self, settings: Settings) -> dict[Path, str]:
        """Those that all nodes must share, and what chooses each."""
        given = self.state_dir or (self.script.state_dir if self.script else DEFAULT_PARENT)
        directories = {Path(os.path.abspath(given)): "--state-dir"} if given else {}
        if settings.snapshots.directory:
            directories.setdefault(Path(settings.snapshots.directory), "snapshots.directory")
        return directories


def _check_script(
    script: Script, site: slurm_site.Site, settings: Settings, partition: str | None
) -> list[Finding]:
    fit = slurm_site.check_fit(site, script.request, script.added_spares(settings), partition)
    return without_contradictions([*fit, *script.check(settings, site.config)])
