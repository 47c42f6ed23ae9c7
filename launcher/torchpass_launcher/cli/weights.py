"""`torchpass weights`: writes a model's weights from a stored snapshot to a file that torch.load reads."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from torchpass_launcher import errors, wording
from torchpass_launcher.cli.common import Subparsers
from torchpass_launcher.console import announcement
from torchpass_launcher.files import temporary_in
from torchpass_launcher.report import registry
from torchpass_launcher.statedir import stored_snapshot
from torchpass_launcher.statedir.stored_snapshot import Manifest, SnapshotError


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("weights", help="write a stored snapshot's weights as a state dict")
    parser.add_argument("snapshot", metavar="SNAPSHOT", help="a snapshot's folder, or a job for its latest")
    parser.add_argument("output", metavar="FILE", type=Path, help="the file to make")
    parser.add_argument("--model", metavar="NAME", help="the script's variable, if it has several models")
    parser.add_argument("--rank", metavar="N", type=int, help="only that rank's, where the ranks differ")
    parser.set_defaults(handler=_weights)


def _weights(args: argparse.Namespace) -> int:
    if os.path.lexists(args.output):
        raise errors.UsageError(f"{args.output} exists. Delete it, or name another file.")
    if not os.access(args.output.parent, os.W_OK):
        raise errors.UsageError(f"cannot write to the folder {args.output.parent}. Name a file in another.")
    try:
        state_dir, manifest = _find(args.snapshot)
        files = {
            part.piece: str(stored_snapshot.check_part(state_dir, manifest, part)) for part in manifest.parts
        }
    except SnapshotError as error:
        raise errors.UsageError(str(error)) from None
    if args.rank is not None and args.rank not in files:
        raise errors.UsageError(f"the snapshot has no rank {args.rank}. Give 0 to {manifest.world_size - 1}.")
    ranks = range(manifest.world_size) if args.rank is None else [args.rank]
    with temporary_in(args.output.parent) as draft:
        order = {
            "ranks": [(rank, files[rank]) for rank in ranks],
            "slices": {key: path for key, path in files.items() if isinstance(key, str)},
            "model": args.model,
            "output": str(draft),
        }
        program = [sys.executable, "-m", "torchpass_hpc.weights"]
        done = subprocess.run(program, input=json.dumps(order), stderr=subprocess.PIPE, text=True)
        if done.returncode:
            cause = (
                done.stderr.strip().rpartition("\n")[2] or f"its reader ended with status {done.returncode}"
            )
            raise errors.UsageError(
                f"cannot take the weights from the snapshot of step {manifest.step}: {cause}"
            )
        draft.rename(args.output)
    size = wording.size(args.output.stat().st_size)
    print(announcement(f"wrote the weights of step {manifest.step} ({size}) to {args.output}"))
    return errors.FINISHED


def _find(snapshot: str) -> tuple[Path, Manifest]:
    state_dir, folder = stored_snapshot.locate(Path(snapshot))
    if folder:
        return state_dir, stored_snapshot.read_kept(state_dir, folder)
    state_dir = registry.find(snapshot)
    stored_snapshot.read_manifest(state_dir)  # Says what is wrong with it, which the list would not.
    if not (kept := stored_snapshot.kept(state_dir)):
        raise errors.UsageError(
            f"{state_dir} holds no snapshot. While a job runs, `torchpass snapshot` stores one."
        )
    return state_dir, kept[-1]
