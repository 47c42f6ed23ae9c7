"""Turns a fresh fork of the server into a worker."""

import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch.numa import binding

from torchpass_launcher.forkserver.hidden_imports import HiddenPackages
from torchpass_launcher.forkserver.job import Job
from torchpass_launcher.forkserver.launch import with_startup_directory
from torchpass_launcher.forkserver.preload import ATTACH, GUARD, Preload

# Python ignores these from its start, and subprocess restores them for the programs it runs.
IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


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
        attach = None
        if "TORCHPASS_AGENT" in self.env and not self.cold:
            attach = importlib.import_module(ATTACH)
            self.cold = attach.process.has_edited_sources(self.env)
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
        _forget_the_server(keeps_library=attach is not None)
        sys.meta_path.insert(0, HiddenPackages(preload.startup_filters))
        # A signal that came meanwhile ends the process here, as it would a Python that is still starting.
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if attach:
            attach.before_script()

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
