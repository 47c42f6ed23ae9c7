"""Restores the files on each node that has some, since a node's own disk can be reached only from there."""

import os
import subprocess
import sys
from contextlib import suppress

import msgspec

from torchpass_hpc.wire.rehearsal import Folder
from torchpass_launcher.files import replace_file
from torchpass_launcher.scheduler.allocation import Allocation
from torchpass_launcher.scheduler.srun import own_program, srun_command
from torchpass_launcher.verify import originals
from torchpass_launcher.verify.originals import SHARED, Output

ON_NODE = "--restore-on-node"
COMMAND_CODE = "from torchpass_launcher.cli.main import main; main()"

_LONGEST_RESTORE = 3600.0


class Restored(msgspec.Struct):
    outputs: dict[str, Output] = {}
    troubles: list[str] = []


def restore(folder: Folder, srun_args: list[str], is_on_nodes: bool, is_finished: bool) -> Restored:
    """With `srun_args` the workers may have run in a container, where a path can mean another file."""
    found, result = originals.read(folder.originals), Restored()
    if not (is_on_nodes and srun_args):
        own = [each for each in found if each.node in (SHARED, _this_node())]
        if is_finished:  # Otherwise Slurm may be about to kill this process.
            # In an allocation a move changes which node's disk a rank writes to.
            result.outputs = originals.outputs(each for each in own if each.node == SHARED or not is_on_nodes)
        result.troubles = originals.restore(own)
        found = [each for each in found if each.node not in (SHARED, _this_node())]
    if found:
        _start_on_nodes(folder, srun_args)
        for name in os.listdir(folder.path):
            if name.startswith("restored."):
                part = msgspec.json.decode((folder.path / name).read_bytes(), type=Restored)
                result.outputs |= part.outputs
                result.troubles += part.troubles
                (folder.path / name).unlink()
    if not result.troubles:
        left = originals.read(folder.originals)
        result.troubles = [f"{each.path}: {each.node or 'its node'} cannot be reached" for each in left]
    return result


def restore_on_node(folder: Folder) -> None:
    """One task of the step. The first also has the shared files that are left."""
    nodes = (_this_node(), *([SHARED] if os.environ.get("SLURM_PROCID") == "0" else []))
    own = originals.read(folder.originals, nodes)
    outputs = originals.outputs(each for each in own if each.node == SHARED)
    troubles = [ascii(each)[1:-1] for each in originals.restore(own)]
    replace_file(folder.path / f"restored.{_this_node()}", msgspec.json.encode(Restored(outputs, troubles)))


def _this_node() -> str:
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename


def _start_on_nodes(folder: Folder, srun_args: list[str]) -> None:
    if allocation := Allocation.from_environment(os.environ):
        program = [*own_program("torchpass", COMMAND_CODE, bool(srun_args)), "verify", ON_NODE]
        arguments, env = srun_command(allocation, os.environ, srun_args, [*program, str(folder.path)])
        with suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(
                arguments, env=env, stdin=subprocess.DEVNULL, stdout=sys.stderr, timeout=_LONGEST_RESTORE
            )
