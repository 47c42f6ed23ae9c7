"""Stops two verifies from changing the same file. The guard claims each path: see guard/native/originals.c.

A claim is a link to a file in its verify's workspace, and holds for as long as that file is there.
"""

import os
import secrets
from contextlib import suppress
from pathlib import Path

from torchpass_hpc.wire.rehearsal import Folder
from torchpass_launcher.errors import UsageError
from torchpass_launcher.report.registry import users_directory

_OWNERS = "owner-*"


def begin(workspace: Path) -> None:
    end(workspace)
    (workspace / _OWNERS.replace("*", secrets.token_hex(8))).touch()


def offer(workspace: Path, run: Folder) -> None:
    """To that run's guard. Without a home directory there are no claims, but still nothing is lost."""
    with suppress(OSError, RuntimeError):
        _claims().mkdir(0o700, parents=True, exist_ok=True)
        (run.originals / "claims").symlink_to(_claims())
        (run.originals / "owner").symlink_to(next(workspace.glob(_OWNERS)))


def check(run: Folder) -> None:
    """Raises if the guard has stopped a change for another verify's claim."""
    if (taken := run.originals / "taken").is_symlink():
        other = taken.readlink().parent
        raise UsageError(
            f"another verify, in {other}, also changes {(run.originals / 'wanted').readlink()}. Wait for it, "
            f"or give the script another folder for its output. If that verify was killed, run "
            f"`torchpass verify --restore {other}`."
        )


def end(workspace: Path) -> None:
    with suppress(OSError, RuntimeError):
        for claim in _claims().iterdir():
            with suppress(OSError):
                if claim.readlink().parent == workspace:
                    os.unlink(claim)
    for owner in workspace.glob(_OWNERS):
        owner.unlink()


def _claims() -> Path:
    return users_directory().absolute() / "verify-claims"
