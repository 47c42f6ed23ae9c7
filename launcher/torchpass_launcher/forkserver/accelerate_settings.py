"""`--accelerate-args`: the variables in which `accelerate launch` hands its settings to a worker.

Accelerate's own launcher works them out, from its flags and its file, and is stopped where it would start
the workers. So every setting of the installed release is kept, and none is named here.
"""

import argparse
import importlib
import json
import os
from collections.abc import Callable
from typing import Any, NoReturn

from torchpass_launcher.errors import UsageError
from torchpass_launcher.forkserver.children import compute_in_child
from torchpass_launcher.forkserver.patching import replaced

_NO_SCRIPT = "the-script"


def launch_variables(arguments: list[str]) -> dict[str, str]:
    try:
        # Accelerate asks CUDA what there is, after which no worker could be forked.
        return dict(json.loads(compute_in_child(lambda: json.dumps(_changed_variables(arguments)))))
    except ValueError as error:
        raise UsageError(f"--accelerate-args: {error}.") from None


def _changed_variables(arguments: list[str]) -> dict[str, str]:
    before = dict(os.environ)
    after = _workers_environment(arguments)
    return {name: value for name, value in after.items() if before.get(name) != value}


def _workers_environment(arguments: list[str]) -> dict[str, str]:
    try:
        launch = importlib.import_module("accelerate.commands.launch")
    except ImportError as error:
        raise ValueError(f"{error}. Install Accelerate beside torch") from None
    parser = launch.launch_command_parser()
    with replaced(parser, error=_refuse_flags):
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
        replaced(launch, **launchers),
        replaced(importlib.import_module("torch.distributed.run"), run=lambda args: found.update(os.environ)),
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
