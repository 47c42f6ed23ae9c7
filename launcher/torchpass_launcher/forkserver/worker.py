"""Turns a fresh fork of the server into a worker."""

import atexit
import copy
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
import warnings
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch.numa import binding

from torchpass_launcher.forkserver.fork_safety import READ_LATE, differing
from torchpass_launcher.forkserver.job import Job
from torchpass_launcher.forkserver.launch import with_startup_directory
from torchpass_launcher.forkserver.preload import GUARD, STARTUP, Preload

# Python ignores these from its start, and subprocess restores them for the programs it runs.
IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)

# Each package, with those that importing it brings in.
PACKAGES = {"numpy": ("numpy",), "torch": ("numpy", "torch")}
_READ_AT_START = ("PYTHONHASHSEED", "LD_PRELOAD")


@dataclass
class NewWorker(BaseException):
    """Raised in the child, to leave the server's loop behind."""

    job: Job
    local_rank: int
    command: list[str]
    env: dict[str, str]
    variables: dict[str, str]  # the part of `env` that is this worker's own
    redirects: dict[int, int]
    cold: bool

    def become(self, preload: Preload) -> None:
        os.setsid()
        startup = None
        if "TORCHPASS_AGENT" in self.env and not self.cold:
            startup = importlib.import_module(STARTUP)
            self.cold = startup.process.has_edited_sources(self.env)
        for standard, file in self.redirects.items():
            os.dup2(file, standard)
            os.close(file)
        for signum in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            # Handlers that native code has installed read as None, and stay.
            if signal.getsignal(signum) == signal.SIG_IGN and (self.cold or signum not in IGNORED_BY_PYTHON):
                signal.signal(signum, signal.SIG_DFL)
        if self.cold:
            self._execute()

        for name in os.environ.keys() - self.env.keys():
            del os.environ[name]
        os.environ.update(self.env)
        if arguments := len(sys.argv) - 1:
            sys.argv[1:] = sys.orig_argv[-arguments:] = self.command[-arguments:]
        atexit.register(_thaw_for_nanobind)
        _forget_the_server(keeps_library=startup is not None)
        sys.meta_path.insert(0, HiddenPackages(preload.startup_filters))
        # A signal that came meanwhile ends the process here, as it would a Python that is still starting.
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if startup:
            startup.before_script()

    def _execute(self) -> NoReturn:
        command = with_numa_binding(self.command, self.local_rank, self.job.config.numa_options)
        # Another program would pass the variable on to all that it starts, Python or not.
        can_attach = self.job.is_python and "TORCHPASS_AGENT" in self.env
        if "TORCHPASS_AGENT" in self.env and not self.job.is_python:
            importlib.import_module(GUARD).begin_for_program(self.env)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        try:
            os.execvpe(command[0], command, with_startup_directory(self.env) if can_attach else self.env)
        except OSError as error:
            print(f"torchpass: error: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
            os._exit(127)


def with_numa_binding(command: list[str], local_rank: int, options: binding.NumaOptions | None) -> list[str]:
    """Asks CUDA where the GPU is, so it must not run in the server."""
    if options is None:
        return command
    name = "maybe_wrap_command_args_with_numa_binding"  # public in torch 2.10, private in 2.13
    wrap = getattr(binding, name, None) or getattr(binding, f"_{name}")
    return list(wrap(tuple(command), gpu_index=local_rank, numa_options=options))


def _forget_the_server(keeps_library: bool) -> None:
    """Draws again what an interpreter draws for itself. `random` and tempfile's names need no help."""
    torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    multiprocessing.current_process().authkey = os.urandom(32)
    tempfile.tempdir = None
    importlib.invalidate_caches()
    ours = "torchpass_launcher" if keeps_library else "torchpass_"
    for name in [name for name in sys.modules if name.startswith(ours)]:
        del sys.modules[name]


def _thaw_for_nanobind() -> None:
    """nanobind, which Triton uses, reports each object that outlives Python, as the frozen ones would.

    Without it they stay frozen, since collecting them takes a while.
    """
    if any(getattr(kind, "__module__", "") == "nanobind" for kind in type.__subclasses__(type)):
        gc.unfreeze()


class HiddenPackages:
    """Keeps torch and NumPy out of a forked worker's sight until the script imports them.

    It is an import hook, gone after `import torch`. That moment shows whatever the inspection missed.
    """

    def __init__(self, startup_filters: list[Any]) -> None:
        self._env = dict(os.environ)
        self._modules: dict[str, dict[str, ModuleType]] = {package: {} for package in PACKAGES}
        for name in list(sys.modules):
            if (package := name.partition(".")[0]) in PACKAGES:
                self._modules[package][name] = sys.modules.pop(name)
        self._filters = [entry for entry in warnings.filters if entry not in startup_filters]
        _set_filters(startup_filters)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        module = self._modules.get(name, {}).get(name)
        if module is None or module.__spec__ is None:
            return None
        spec = copy.copy(module.__spec__)
        spec.loader = _RevealingLoader(self, name, str(spec.origin))
        return spec

    def reveal(self, name: str) -> None:
        for package in PACKAGES[name]:
            sys.modules.update(self._modules.pop(package, {}))
        _set_filters([*self._filters, *warnings.filters])
        self._filters = []
        if name == "torch" and self in sys.meta_path:
            sys.meta_path.remove(self)
            self._check_environment()

    def _check_environment(self) -> None:
        # Starting again would repeat whatever the script has done so far, so this can only repair and tell.
        missed = [name for name in differing(self._env, dict(os.environ)) if not name.startswith(READ_LATE)]
        missed = [name for name in missed if name not in _READ_AT_START]
        threads = os.environ.get("OMP_NUM_THREADS", "")
        if "OMP_NUM_THREADS" in missed and threads.isdecimal() and int(threads):
            sys.modules["torch"].set_num_threads(int(threads))
        if missed:
            print(
                f"torchpass: warning: the script set {', '.join(missed)} before importing torch, but torch "
                "was loaded ahead and may not see it. Export it first, or set TORCHPASS_COLD_START=1.",
                file=sys.stderr,
            )


class _RevealingLoader(SourceFileLoader):
    def __init__(self, hidden: HiddenPackages, name: str, path: str) -> None:
        super().__init__(name, path)
        self._hidden = hidden

    def exec_module(self, module: ModuleType) -> None:
        """An import returns whatever this leaves in sys.modules."""
        self._hidden.reveal(self.name)


def _set_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()  # also forgets which warnings were shown under the old filters
    current: Any = warnings.filters
    current.extend(filters)
