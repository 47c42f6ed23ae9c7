"""Turns the flags of `accelerate launch` into those of torchpass-run."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

import yaml

from torchpass_launcher.doctor.script.edits import BLANK, VALUE, CannotConvert, Edits
from torchpass_launcher.launch.batch.launches import Launch
from torchpass_launcher.launch.batch.values import as_number

_SWITCHES = re.compile(
    r"m|q|module|quiet|cpu|multi_gpu|tpu|ipex|debug|same_network|no_python|enable_cpu_affinity|downcast_bf16"
    r"|use_\w+|dynamo_use_\w+|(no_)?tpu_(use_)?(cluster|sudo)|fp8_(use_autocast_during_eval|enable_\w+)"
)
# torchpass-run decides where the workers run and meet.
_UNUSED = re.compile(r"num_(machines|processes)|machine_rank|main_process_(ip|port)|rdzv_\w+|same_network")
_OF_TORCHRUN = re.compile(r"m|module|no_python|max_restarts|monitor_interval|role|t|tee|log_dir")


def convert(edits: Edits, launch: Launch, near: int, nodes: int | None, gpus: int | None) -> list[str]:
    """Edits the flags where they are written, and returns those to add."""
    flags = list(_take_flags(list(launch.arguments)))
    given = {name: value or "" for name, _, value in flags}
    settings = _read_file(launch, given.get("config_file")) | given
    machines = as_number(settings.get("num_machines", "1"))
    nodes = nodes or machines
    if not nodes or machines != nodes:
        raise CannotConvert("its --num_machines is not known to be the job's --nodes")
    processes = as_number(settings["num_processes"]) if "num_processes" in settings else gpus and gpus * nodes
    if not processes or processes % nodes:
        raise CannotConvert("its --num_processes is not known to be the same number on each node")

    has_settings = False
    for name, typed, value in flags:
        if _OF_TORCHRUN.fullmatch(name):
            continue
        rest = "" if value is None else rf"(?:=|{BLANK})(?P<value>{VALUE})"
        match = edits.find(rf"(?<![\w-]){re.escape(typed)}(?![\w-]){rest}", near)
        if _UNUSED.fullmatch(name):
            edits.remove(*match.span())
        else:
            # One word without quotes, which a variable that holds the command would not keep.
            written = typed if value is None else f"{typed}={match['value']}"
            edits.replace(*match.span(), f"--accelerate-args={written}")
            has_settings = True
    return [f"--nproc-per-node {processes // nodes}", *([] if has_settings else ["--accelerate-args="])]


def script_and_arguments(arguments: list[str]) -> list[str]:
    words = list(arguments)
    list(_take_flags(words))
    return words


def _take_flags(words: list[str]) -> Iterator[tuple[str, str, str | None]]:
    """Each one's name, its spelling and its value."""
    while words and words[0].startswith("-"):
        typed, equals, value = words.pop(0).partition("=")
        name = typed.lstrip("-").replace("-", "_")
        if _SWITCHES.fullmatch(name):
            yield name, typed, None
        else:
            yield name, typed, value if equals or not words else words.pop(0)


def _read_file(launch: Launch, named: str | None) -> dict[str, str]:
    cache = os.path.join(launch.variables.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    default = os.path.join(launch.variables.get("HF_HOME", cache), "accelerate/default_config.yaml")
    path = os.path.join(launch.variables["PWD"], os.path.expanduser(named or default))
    with suppress(OSError, ValueError, AttributeError, yaml.YAMLError), open(path, "rb") as file:
        return {name: str(value) for name, value in yaml.safe_load(file).items()}
    return dict.fromkeys(("num_machines", "num_processes"), "") if named else {}
