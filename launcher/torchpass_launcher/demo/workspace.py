"""A scratch directory, and the programs that run in it apart from the user's settings, jobs and GPUs."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil

from torchpass_launcher import reaping

_MODULES = {
    "torchpass": "torchpass_launcher.cli.main",
    "torchpass-run": "torchpass_launcher.launch.main",
    "torchrun": "torch.distributed.run",
}
_FOREIGN_VARIABLES = (
    "SLURM",
    "PET_",
    "TORCHPASS_",
    "TORCHELASTIC_",
    "TORCH_",
    "GLOO_",
    "NCCL_",
    "PYTHON_EXEC",
)
_OWN_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    # The order of a sum, and so its last bit, depends on the number of threads.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    # Or torchrun opens a store for its workers on every interface.
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
}
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True)
class Program:
    name: str
    process: subprocess.Popen[bytes]
    log: Path

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace").strip()


class Workspace:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.programs: list[Program] = []

    def start(self, name: str, arguments: Sequence[object]) -> Program:
        """Runs the command of that name from this Python, whatever PATH would find."""
        entry_point = f"import sys; from {_MODULES[name]} import main; sys.exit(main())"
        log, parent = self.directory / f"{len(self.programs)}-{name}.log", os.getpid()
        with open(log, "wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-c", entry_point, *map(str, arguments)],
                cwd=self.directory,
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=lambda: reaping.die_with_parent(signal.SIGTERM, parent),
            )
        self.programs.append(Program(name, process, log))
        return self.programs[-1]

    def _environment(self) -> dict[str, str]:
        kept = {name: value for name, value in os.environ.items() if not name.startswith(_FOREIGN_VARIABLES)}
        # Unguarded, so that a step that runs twice shows in the results.
        folders = ("TMPDIR", "XDG_STATE_HOME", "TORCHPASS_UNGUARDED")
        return kept | _OWN_VARIABLES | dict.fromkeys(folders, str(self.directory))


@contextmanager
def open_workspace() -> Iterator[Workspace]:
    """Leaves no process and no file behind, however the block ends."""
    # A shell makes the reader of `> >(tee log)` a child of this process.
    inherited = {child.pid for child in psutil.Process().children(recursive=True)}
    reaping.become_subreaper()
    for signum in _STOP_SIGNALS:
        if signal.getsignal(signum) != signal.SIG_IGN:
            signal.signal(signum, _stop)
    with tempfile.TemporaryDirectory(prefix="torchpass-demo-") as directory:
        try:
            yield Workspace(Path(directory))
        finally:
            reaping.kill_descendants(keep=inherited)


def _stop(signum: int, _frame: object) -> NoReturn:
    for each in _STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)  # A second Ctrl-C must not cut the cleaning short.
    sys.exit(128 + signum)
