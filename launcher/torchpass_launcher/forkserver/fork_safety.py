"""Decides whether a worker can be forked, or would then differ from a fresh interpreter."""

import importlib
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import PathFinder

from torchpass_launcher.forkserver.inspection import Inspection
from torchpass_launcher.forkserver.job import Job
from torchpass_launcher.forkserver.preload import Preload
from torchpass_launcher.forkserver.sources import Source, find_main
from torchpass_launcher.forkserver.variables import READ_BY_NATIVE_CODE, READ_LATE, differing

COLD_START_VARIABLE = "TORCHPASS_COLD_START"


class ForkSafety:
    """Says for each worker whether it may be forked. Called on the server's one thread."""

    def __init__(self, job: Job, preload: Preload, notify: Callable[[str], None]) -> None:
        self._job = job
        self._preload = preload
        self._notify = notify
        self._inspection: Inspection | None = None
        self._always_cold = self._unforkable_command()

    def warm_up(self) -> None:
        """Imports the rest of torch too, unless the script might set it up differently first."""
        if self.reason_for_cold(self._job.env):
            return
        inspection = self._inspect()
        if inspection.uses_torch and not inspection.hazard_after_torch:
            try:
                self._preload.import_extras()
            except Exception as error:
                self._give_up(f"importing torch's compiler failed ({error!r})")
                return
        if threading.active_count() > 1:
            self._give_up("an import started a thread, which a fork would lose")
        elif _cuda_is_initialised():
            self._give_up("an import initialised CUDA, which does not survive a fork")

    def reason_for_cold(self, env: dict[str, str]) -> str | None:
        if not self._always_cold and (shadow := self._shadowing_file()):
            self._give_up(f"{shadow} has the name of a module that torch or the launcher imports")
        if self._always_cold:
            return self._always_cold
        inspection = self._inspect()
        if inspection.hazard_before_torch:
            return f"before torch is imported, {inspection.hazard_before_torch}"
        if inspection.hazard_after_torch and self._preload.has_extras:
            return f"the script was edited, and now {inspection.hazard_after_torch}"
        for name in differing(self._preload.env, env):
            native = name.startswith(READ_BY_NATIVE_CODE) and not name.startswith(READ_LATE)
            if native or name in self._preload.variables_read:
                return f"the worker has its own {name}, which is read as torch is imported"
        return None

    def _give_up(self, reason: str) -> None:
        self._always_cold = reason
        self._notify(f"workers start in a fresh interpreter, which takes a few seconds longer: {reason}")

    def _unforkable_command(self) -> str | None:
        job = self._job
        if job.env.get(COLD_START_VARIABLE, "0") not in ("", "0"):
            return f"{COLD_START_VARIABLE} is set"
        if job.config.numa_options:
            return "NUMA binding must come before torch is loaded"
        if job.command[0] != sys.executable or job.command[1:] != sys.orig_argv[1:]:
            return f"the workers run {job.command[0]}, not the launcher's Python"
        if "$" in job.script:
            return "the script's name depends on the rank"
        return None

    def _inspect(self) -> Inspection:
        """A spare may start its workers days later, from files that have been edited since."""
        job = self._job
        if self._inspection is None or self._inspection.is_stale():
            importlib.invalidate_caches()
            entry = find_main(job.script, job.first_directory) if job.is_module else None
            script = Source("__main__", job.script, is_package=False)
            self._inspection = Inspection(entry or [script], job.first_directory, job.is_run_path)
        return self._inspection

    def _shadowing_file(self) -> str | None:
        directory = self._job.first_directory
        if directory is None:
            return None
        try:
            present = {entry.partition(".")[0] for entry in os.listdir(directory)}
        except OSError:
            return None
        for name in sorted(present & self._preload.module_names()):
            spec = PathFinder.find_spec(name, [directory])
            if spec and spec.origin and spec.origin != getattr(sys.modules.get(name), "__file__", None):
                return spec.origin
        return None


def _cuda_is_initialised() -> bool:
    """torch.cuda.is_initialized() misses the driver, which is_available() is enough to start."""
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}") in ("/dev/nvidia-uvm", "/dev/kfd"):
                return True
    return False
