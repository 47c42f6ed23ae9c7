"""The demo: `torchpass verify` on a small GPT, and then the same script under torchrun."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import msgspec

from torchpass_hpc.wire.rehearsal import Fault
from torchpass_launcher import reaping
from torchpass_launcher.config.settings import Settings
from torchpass_launcher.console import complain
from torchpass_launcher.errors import UsageError
from torchpass_launcher.report.record import Record
from torchpass_launcher.report.summary import TARGET, Assumptions, summarise
from torchpass_launcher.report.views.page import write
from torchpass_launcher.verify import display
from torchpass_launcher.verify.job import prepare
from torchpass_launcher.verify.runs import Result
from torchpass_launcher.verify.verdict import verify
from torchpass_launcher.verify.workspace import check_signals, in_own_session, open_workspace
from torchpass_launcher.wording import printable

_STEPS = 100
_RANKS = 2
_FAULTS: tuple[Fault, ...] = ("move", "kill")
_SCRIPT = ("-m", "torchpass_launcher.demo.training.train", "--steps", str(_STEPS))
_TORCHRUN_PATIENCE = 600.0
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


def run_demo(page: Path) -> int:
    """The exit status: 0 if every fault was survived and no bit differs."""

    def in_scratch_folder() -> int:
        with tempfile.TemporaryDirectory(prefix="torchpass-demo-") as folder:
            return _demo(Path(folder).resolve(), page)

    return in_own_session(in_scratch_folder)


def _demo(folder: Path, page: Path) -> int:
    print(f"Training a small GPT for {_STEPS} steps under `torchpass verify`, on {_RANKS} nodes and a spare.")
    print("The nodes are processes on this machine. The text is Python's language reference (PSF License).\n")
    env = {name: value for name, value in os.environ.items() if not name.startswith(_FOREIGN_VARIABLES)}
    env |= _OWN_VARIABLES | {"TMPDIR": str(folder)}
    # It is over in less than the default's interval between two snapshots.
    job = prepare(["--nnodes", str(_RANKS), "--snapshot-every", "1", *_SCRIPT], env)
    # The site's own settings are meant for its compute nodes.
    job = replace(job, directory=folder, is_private=True, settings=msgspec.to_builtins(Settings()))
    with open_workspace(folder, job.place) as workspace:
        with closing(display.Progress(sys.stdout, len(_FAULTS))) as progress:
            verdict, results = verify(workspace, job, _STEPS + 1, progress, _FAULTS)
        print(f"\n{display.describe(verdict)}\n")
        if verdict.faults:
            _write_report([results[each] for each in _FAULTS], page)
    if not verdict.passed:
        return 1
    texts = {Path(path).name: output.text for path, output in results["none"].outputs.items()}
    print(texts["summary.txt"].encode("ascii", "backslashreplace").decode())
    if failure := _compare_with_torchrun(folder, env, texts):
        complain(f"the demo failed: {failure}")
        return 1
    print(
        f"All {_RANKS * _STEPS} losses and the final weights equal those under plain torchrun, bit for bit."
    )
    print("Identical: the faults changed nothing.")
    return 0


def _compare_with_torchrun(folder: Path, env: Mapping[str, str], texts: Mapping[str, str]) -> str:
    """Its processes meet through files, because torch's store listens on every interface."""
    meeting = ["--rdzv-backend", "c10d", "--rdzv-conf", "store_type=file", "--local-addr", "127.0.0.1"]
    options = ["--nproc-per-node", str(_RANKS), *meeting, "--rdzv-endpoint", str(folder / "rendezvous")]
    command = [sys.executable, "-m", "torch.distributed.run", *options, *_SCRIPT]
    with open(log := folder / "torchrun.log", "wb") as output:
        process = subprocess.Popen(
            [*command, "--init-method", f"file://{folder / 'store'}"],
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    deadline = time.monotonic() + _TORCHRUN_PATIENCE
    try:
        while process.poll() is None and time.monotonic() < deadline:
            check_signals()
            time.sleep(0.1)
    finally:
        reaping.kill_descendants()
    if process.returncode != 0:
        print(log.read_text(errors="replace"), file=sys.stderr)
        return "torchrun did not come to its end"
    differing = (name for name, text in texts.items() if (folder / name).read_text("utf-8") != text)
    return next((f"{name} differs from torchrun's" for name in differing), "")


def _write_report(results: list[Result], page: Path) -> None:
    """A directory that cannot be written to is no reason to withhold the verdict."""
    records = [Record(each.state_dir) for each in results]
    try:
        write(page, summarise(records, Assumptions(), TARGET), records)
    except UsageError as error:
        print(f"No report: {error} Name another file with --html.")
    else:
        print(f"The report, with charts: {printable(str(page.absolute()))}")
