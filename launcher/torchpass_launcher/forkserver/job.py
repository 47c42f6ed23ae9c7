"""The job as torchrun's own parser understands it, and the environment that torchrun gives a worker."""

import argparse
import glob
import importlib
import json
import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.distributed.launcher.api import LaunchConfig
from torch.distributed.run import config_from_args, determine_local_world_size, get_args_parser

from torchpass_launcher.errors import UsageError
from torchpass_launcher.forkserver.children import compute_in_child
from torchpass_launcher.forkserver.launch import RUN_PATH_SCRIPT
from torchpass_launcher.forkserver.messages import Configure, Placement, Torchrun
from torchpass_launcher.forkserver.sources import find_main

DEFAULT_SHUTDOWN_TIMEOUT = 30
UNSUPPORTED_VARIABLES = ("TORCHELASTIC_HEALTH_CHECK_PORT", "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT")
_NO_SCRIPT = "the-script"


@dataclass(frozen=True)
class Job:
    """What the fork server runs, and how. It is read once, from the agent's first call."""

    config: LaunchConfig
    request: Configure
    name: str  # what torchrun calls it in a failure report
    command: list[str]
    env: dict[str, str]
    script: str
    is_module: bool
    is_run_path: bool
    is_python: bool

    @property
    def first_directory(self) -> str | None:
        """What Python will put first on the worker's import path."""
        if self.is_run_path or getattr(sys.flags, "safe_path", False):
            return None
        return os.getcwd() if self.is_module else os.path.dirname(os.path.realpath(self.script))

    @property
    def transparent_mode(self) -> dict[str, str]:
        """The variable for `torchpass_hpc.startup`, which takes it out before the script can see it."""
        mode = self.request.transparent + (" run-path" if self.is_run_path else "")
        return {"TORCHPASS_TRANSPARENT": mode} if self.request.transparent and self.is_python else {}

    def settings(self, notify: Callable[[str], None]) -> Torchrun:
        """Also tells of each setting that will have no effect."""
        config = self.config
        stop_signals = []
        for name in map(str.strip, config.signals_to_handle.split(",")):
            if name in signal.Signals.__members__ and name not in ("SIGKILL", "SIGSTOP"):
                stop_signals.append(int(signal.Signals[name]))
            else:
                notify(f"--signals-to-handle: {name!r} is not a signal that can be handled, and is left out")
        if config.event_log_handler != "null":
            notify("--event-log-handler has no effect: events go to events.jsonl in the state directory")
        for name in UNSUPPORTED_VARIABLES:
            if self.env.get(name):
                notify(f"{name} has no effect: torchpass watches the health of nodes and workers itself")
        timeout = getattr(config, "shutdown_timeout", DEFAULT_SHUTDOWN_TIMEOUT)
        return Torchrun(config.nproc_per_node, config.max_restarts, float(timeout), stop_signals)

    def variables(self, placement: Placement, local_rank: int) -> dict[str, str]:
        """What torchrun adds to its own environment for one worker."""
        rank = placement.first_rank + local_rank
        variables = {
            "RANK": rank,
            "LOCAL_RANK": local_rank,
            "GROUP_RANK": placement.group_rank,
            "ROLE_RANK": rank,
            "ROLE_NAME": self.config.role,
            "WORLD_SIZE": placement.world_size,
            "LOCAL_WORLD_SIZE": placement.nproc,
            "GROUP_WORLD_SIZE": placement.group_world_size,
            "ROLE_WORLD_SIZE": placement.world_size,
            "MASTER_ADDR": placement.master_addr,
            "MASTER_PORT": placement.master_port,
            "TORCHELASTIC_RESTART_COUNT": placement.restart_count,
            "TORCHELASTIC_MAX_RESTARTS": self.config.max_restarts,
            "TORCHELASTIC_RUN_ID": self.request.run_id,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_SIGNALS_TO_HANDLE": self.config.signals_to_handle,
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": self.env.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
        }
        if self.config.virtual_local_rank:
            gpus = self.env.get("CUDA_VISIBLE_DEVICES")
            variables["LOCAL_RANK"] = 0
            gpu = local_rank if gpus is None else gpus.split(",")[local_rank].strip()
            variables["CUDA_VISIBLE_DEVICES"] = gpu
        return {name: str(value) for name, value in variables.items()}


def read_job(request: Configure, script_args: list[str]) -> Job:
    script = os.fsdecode(request.script)
    try:
        args = _parse([os.fsdecode(option) for option in request.options], script)
        args.training_script_args = script_args
        # LaunchConfig asks for CUDA only to choose a default NUMA binding, of which stock torch has none.
        with _replaced(torch.cuda, is_available=lambda: False):
            config, entrypoint, arguments = config_from_args(args)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"torchrun refuses these options: {error}. See torchpass-run --help.") from error

    if isinstance(entrypoint, str):
        command = [entrypoint, *arguments]
        name = script if entrypoint == sys.executable else entrypoint
    else:
        command = [sys.executable, "-u", RUN_PATH_SCRIPT, config.start_method, *arguments]
        name = entrypoint.__name__
    is_module = args.module and not args.run_path
    is_python = args.run_path or not args.no_python
    env = dict(os.environ)
    if request.accelerate_args is not None:
        env |= launch_variables(list(map(os.fsdecode, request.accelerate_args)))
    job = Job(config, request, name, command, env, script, is_module, args.run_path, is_python)
    _check_counts(job)
    _check_program(job)
    return job


def _parse(options: list[str], script: str) -> argparse.Namespace:
    def refuse(message: str) -> NoReturn:
        raise UsageError(f"{message}. See torchpass-run --help.")

    parser = get_args_parser()
    with _replaced(parser, error=refuse):
        # The script's arguments stay out: argparse would take some of them for its own.
        args = parser.parse_args([*options, *(["--"] if script.startswith("-") else []), script])
    if args.training_script != script or args.training_script_args:
        raise UsageError(
            f"torchrun takes {args.training_script} for the script, and torchpass-run takes {script}. "
            "Put the option before it in a PET_ variable instead."
        )
    # The agent forms the job. These values pass torchrun's checks without a word.
    vars(args).update(nnodes="1", node_rank=0, rdzv_backend="static", rdzv_endpoint="", rdzv_conf="")
    if not args.nproc_per_node.isdecimal():
        # Counting devices starts CUDA, after which no worker could be forked.
        args.nproc_per_node = compute_in_child(lambda: str(determine_local_world_size(args.nproc_per_node)))
    return args


def _check_counts(job: Job) -> None:
    nproc = job.config.nproc_per_node
    if nproc < 1:
        raise UsageError(f"--nproc-per-node is {nproc}. Give 1 or more, or auto, cpu or gpu.")
    if job.config.monitor_interval <= 0:
        raise UsageError(f"--monitor-interval is {job.config.monitor_interval}. Give a positive number.")
    gpus = job.env.get("CUDA_VISIBLE_DEVICES")
    if job.config.virtual_local_rank and gpus is not None and len(gpus.split(",")) < nproc:
        raise UsageError(
            f"--virtual-local-rank needs {nproc} GPUs, and CUDA_VISIBLE_DEVICES is {gpus!r}. "
            "Lower --nproc-per-node, or ask for more GPUs."
        )


def _check_program(job: Job) -> None:
    program = job.command[0]
    if not shutil.which(program):
        way_out = "Correct PYTHON_EXEC" if job.is_python else "Give its path, and make it executable"
        raise UsageError(f"{program} is not an executable file, or is not on PATH. {way_out}.")
    if not job.is_python or "$" in job.script or _has_run_before(job):
        return
    if not job.is_module and not os.access(job.script, os.R_OK):
        raise UsageError(
            f"the script {job.script} is missing or unreadable in {os.getcwd()}. Check its path."
        )
    if job.is_module and program == sys.executable and not find_main(job.script, job.first_directory):
        raise UsageError(
            f"there is no module {job.script} to run from {os.getcwd()}. Check its name and PYTHONPATH."
        )


def _has_run_before(job: Job) -> bool:
    """Then workers have the script's stored text, even if the file has been deleted."""
    folder = job.env.get("TORCHPASS_SETUP_DIR")
    return bool(folder and glob.glob(os.path.join(glob.escape(folder), "*", "ranks")))


def launch_variables(arguments: list[str]) -> dict[str, str]:
    """`--accelerate-args`: the variables in which `accelerate launch` hands its settings to a worker.

    Accelerate's own launcher works them out, from its flags and its file, and is stopped where it would start
    the workers. So every setting of the installed release is kept, and none is named here.
    """
    try:
        # Accelerate asks CUDA what there is, after which no worker could be forked.
        found = json.loads(compute_in_child(lambda: json.dumps(_workers_environment(arguments))))
    except ValueError as error:
        raise UsageError(f"--accelerate-args: {error}.") from None
    return {name: value for name, value in found.items() if os.environ.get(name) != value}


def _workers_environment(arguments: list[str]) -> dict[str, str]:
    try:
        launch = importlib.import_module("accelerate.commands.launch")
    except ImportError as error:
        raise ValueError(f"{error}. Install Accelerate beside torch") from None
    parser = launch.launch_command_parser()
    with _replaced(parser, error=_refuse_flags):
        args = parser.parse_args([*arguments, _NO_SCRIPT])
    if args.training_script != _NO_SCRIPT or args.module or args.no_python:
        raise ValueError("it takes settings alone. Give the script, -m and --no-python to torchpass-run")

    found: dict[str, str] = {}
    launchers: dict[str, Any] = {
        "multi_gpu_launcher": _on_one_node(launch.multi_gpu_launcher),
        "deepspeed_launcher": _on_one_node(launch.deepspeed_launcher),
        "simple_launcher": _on_one_node(
            lambda args: found.update(launch.prepare_simple_launcher_cmd_env(args)[1])
        ),
        **dict.fromkeys(("tpu_launcher", "tpu_pod_launcher", "sagemaker_launcher"), _refuse_platform),
    }
    with (
        _replaced(launch, **launchers),
        _replaced(
            importlib.import_module("torch.distributed.run"), run=lambda args: found.update(os.environ)
        ),
    ):
        launch.launch_command(args)
    if not found:
        raise ValueError("this release of Accelerate starts workers in an unknown way. Use release 1.16")
    return found


def _on_one_node(launcher: Callable[[argparse.Namespace], None]) -> Callable[[argparse.Namespace], None]:
    """Where the workers run and meet is for torchpass-run's own flags to say."""

    def run(args: argparse.Namespace) -> None:
        if args.gpu_ids not in (None, "all"):
            raise ValueError(f"gpu_ids is {args.gpu_ids}. Add --gpu_ids all, and set CUDA_VISIBLE_DEVICES")
        vars(args).update(num_machines=1, main_process_port=0, mpirun_hostfile=None)
        launcher(args)

    return run


def _refuse_flags(message: str) -> NoReturn:
    raise ValueError(f"{message}. See accelerate launch --help")


def _refuse_platform(*_: object) -> NoReturn:
    raise ValueError("these settings are for TPUs or SageMaker. Name a file for GPUs with --config_file")


@contextmanager
def _replaced(holder: object, **attributes: object) -> Iterator[None]:
    """Steers torchrun's and Accelerate's own code while it works out a worker's settings."""
    stock = {name: getattr(holder, name) for name in attributes}
    vars(holder).update(attributes)
    try:
        yield
    finally:
        vars(holder).update(stock)
