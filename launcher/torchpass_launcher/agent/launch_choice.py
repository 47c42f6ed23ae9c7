"""Decides which earlier launch this call of torchpass-run continues, or else begins a new one."""

import hashlib
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from torchpass_launcher.assignment import Assignment
from torchpass_launcher.config.command_line import CommandLine
from torchpass_launcher.console import complain
from torchpass_launcher.statedir import status_file, stored_snapshot
from torchpass_launcher.statedir.launch_dir import Launch, LaunchDir
from torchpass_launcher.statedir.launch_traits import Comparison, Identity, identify

_CHOOSERS_TIME = 30.0


def join(assignment: Assignment, command: CommandLine) -> Assignment:
    """Fills in the launch and its seed. The first process of a run chooses for all. Blocks."""
    if assignment.launch:
        return assignment
    run = assignment.run_dir
    with run.explaining_errors():
        deadline = 0.0 if run.mark("role", "chooser") else time.monotonic() + _CHOOSERS_TIME
        while not (chosen := run.kept("launch", tuple[str, int])):
            if time.monotonic() < deadline:
                time.sleep(0.02)
            else:
                folder = _choose(assignment, command)
                run.keep("launch", (folder.id, folder.read().seed))
    return replace(assignment, launch=chosen[0], seed=chosen[1])


def _choose(assignment: Assignment, command: CommandLine) -> LaunchDir:
    state_dir, this_run = Path(assignment.state_dir), f"run.{assignment.requeues}"
    hosts = assignment.watched or assignment.nodes or ()
    own = Comparison(command, os.environ, hosts, assignment.requeues, _idle_since(state_dir))
    alike = {
        folder: launch
        for folder, launch in LaunchDir.oldest_first(state_dir).items()
        if launch.traits.command == own.traits.command
    }
    siblings = {folder: launch for folder, launch in alike.items() if launch.job_id == assignment.job_id}
    turn = sum(folder.has(this_run) for folder in siblings)
    folder, is_continued = (
        _claim_earlier(own, siblings, this_run, turn) if assignment.requeues else (None, False)
    )
    folder = folder or LaunchDir(state_dir, secrets.token_hex(6))
    if not is_continued:
        arguments = hashlib.sha256(ascii(command.script_args).encode()).hexdigest()
        identity = replace(identify(command.script, command.module), arguments=arguments)
        resumed = _find_resumed(Path(command.resume), own, identity) if command.resume else None
        superseded = [
            each.id
            for each, other in alike.items()
            if each not in siblings and not own.leaves_doubt(other.traits)
        ]
        if command.resume and Path(command.resume).resolve() == state_dir.resolve():
            superseded.append(resumed.id if resumed else "")
        elif _has_unnamed_snapshot(state_dir, identity):
            superseded.append("")
        launch = Launch(
            supersedes=tuple(superseded),
            job_id=assignment.job_id,
            created=siblings[folder].created if folder in siblings else time.time(),
            turn=turn,
            seed=resumed.read().seed if resumed else secrets.randbits(64),
            identity=identity,
            traits=own.traits,
            resumed=resumed.id if resumed else "",
        )
        folder.create(launch, resumed)
        folder.mark(this_run)
    folder.unmark("finished")
    return folder


def _claim_earlier(
    own: Comparison, siblings: dict[LaunchDir, Launch], this_run: str, turn: int
) -> tuple[LaunchDir | None, bool]:
    """The folder to use, if an earlier one, and whether what it holds is this launch's."""
    all_traits = [launch.traits for launch in siblings.values()]
    for folder, launch in sorted(siblings.items(), key=lambda each: own.distance(each[1].traits)):
        if folder.has(this_run):
            continue
        own.add_texts(folder.stored_texts())
        if objections := own.objections(launch.traits, all_traits, is_in_turn=turn == launch.turn):
            if not folder.has("finished"):
                text = (
                    f"this launch starts afresh, since it differs in {', '.join(objections[:5])} from the "
                    "one that the requeue has interrupted. If it is that one, give it --resume"
                )
                complain(f"{text} {folder.path.parent.parent}", "warning")
            break
        if folder.mark(this_run):
            # A finished launch has nothing to lose, so any doubt starts it over.
            return folder, not (folder.has("finished") and own.leaves_doubt(launch.traits))
    return None, False


def _find_resumed(source: Path, own: Comparison, identity: Identity) -> LaunchDir | None:
    """Of the launches in that state directory, the one that is most like this. Loading says what is wrong."""
    candidates = {}
    for folder, launch in LaunchDir.oldest_first(source).items():
        has_snapshot = stored_snapshot.exists(source, folder.id)
        if launch.identity.is_same_script(identity) and (has_snapshot or folder.has("finished")):
            distance = launch.identity.arguments != identity.arguments, own.distance(launch.traits)[:2]
            candidates[folder] = (distance, not has_snapshot, -launch.created)
    if not any(stored_snapshot.exists(source, folder.id) for folder in candidates):
        return None
    return min(candidates, key=lambda folder: candidates[folder])


def _has_unnamed_snapshot(state_dir: Path, identity: Identity) -> bool:
    """Version 1 names no launch, so it counts as that of the same script with the same arguments."""
    with suppress(stored_snapshot.SnapshotError):
        if (manifest := stored_snapshot.read_manifest(state_dir)) and not manifest.launch:
            return (
                manifest.identity.is_same_script(identity)
                and manifest.identity.arguments == identity.arguments
            )
    return False


def _idle_since(state_dir: Path) -> float:
    with suppress(OSError):
        return (state_dir / status_file.FILE_NAME).stat().st_mtime
    return 0.0
