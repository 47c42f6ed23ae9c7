"""Decides which earlier launch this call of torchpass-run continues, or else begins a new one.

The script, its arguments and the working directory must be the same. A launch is compared with all such
earlier ones, and continues the nearest, unless they differ in something that the script may depend on.
"""

import hashlib
import secrets
import time
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from torchpass_launcher.agent.auto_resume import EarlierLaunches, Origin
from torchpass_launcher.agent.launch_comparison import Comparison, identify
from torchpass_launcher.assignment import Assignment
from torchpass_launcher.config.command_line import CommandLine
from torchpass_launcher.console import complain
from torchpass_launcher.errors import UsageError
from torchpass_launcher.statedir import stored_snapshot
from torchpass_launcher.statedir.launch_dir import Identity, Launch, LaunchDir
from torchpass_launcher.wording import printable

_CHOOSERS_TIME = 30.0


class _Choice(msgspec.Struct, frozen=True):
    """The fields of the assignment that all of a run's processes must agree on."""

    launch: str
    seed: int
    resume_dir: str
    is_finished: bool
    planned_requeues: int
    chained: int


def join(assignment: Assignment, command: CommandLine) -> Assignment:
    """Fills in the launch and what follows from it. The first process of a run chooses for all. Blocks."""
    if assignment.launch:
        return assignment
    run = assignment.run_dir
    assignment = replace(assignment, chain=command.chain, is_long_run=command.is_long_run)
    with run.explaining_errors():
        deadline = 0.0 if run.mark("role", "chooser") else time.monotonic() + _CHOOSERS_TIME
        while not (chosen := run.kept("launch", _Choice)):
            if refusal := run.kept("refusal", str):
                raise UsageError(refusal)
            if time.monotonic() < deadline:
                time.sleep(0.02)
                continue
            try:
                folder = _choose(assignment, command)
                run.keep("launch", _describe(folder, assignment, command))
                run.mark("launch", folder.id)
                _explain(folder, assignment, command)
            except (UsageError, stored_snapshot.SnapshotError) as error:
                run.keep("refusal", printable(str(error)))
    return replace(assignment, **msgspec.structs.asdict(chosen))


def _describe(folder: LaunchDir, assignment: Assignment, command: CommandLine) -> _Choice:
    state_dir, launch = Path(assignment.state_dir), folder.read()
    source = resume_source(state_dir, command, launch)
    of_job = [
        each for each, other in LaunchDir.oldest_first(state_dir).items() if other.job_id == launch.job_id
    ]
    chained, planned = (
        {run for run in range(assignment.requeues) if any(each.has(f"{kind}.{run}") for each in of_job)}
        for kind in ("chain", "planned")
    )
    resume_dir = printable(str(source)) if source else ""
    return _Choice(
        folder.id, launch.seed, resume_dir, folder.has("finished"), len(chained | planned), len(chained)
    )


def _explain(folder: LaunchDir, assignment: Assignment, command: CommandLine) -> None:
    state_dir = assignment.state_dir
    if folder.has("finished"):
        again = "give it another --state-dir" if command.resume == "auto" else "submit it as a new job"
        text = f"this training has finished, as {state_dir} shows, so it does not run. To repeat it, {again}"
        complain(text, "info")
    elif command.resume == "auto" and not (command.state_dir or assignment.requeues):
        complain(
            "--resume auto has no --state-dir, so a new job would not find this one's snapshot", "warning"
        )


def resume_source(state_dir: Path, command: CommandLine, launch: Launch) -> Path | None:
    """The state directory that --resume leads to."""
    if command.resume == "auto":
        return state_dir if launch.is_resumed else None
    return stored_snapshot.locate(Path(command.resume))[0] if command.resume else None


def _choose(assignment: Assignment, command: CommandLine) -> LaunchDir:
    """The folder keeps its mark of being finished only if the script is not to run."""
    state_dir, this_run = Path(assignment.state_dir), f"run.{assignment.requeues}"
    own, launches = Comparison(assignment, command), LaunchDir.oldest_first(state_dir)
    alike = {
        folder: launch for folder, launch in launches.items() if launch.traits.command == own.traits.command
    }
    siblings = {folder: launch for folder, launch in alike.items() if launch.job_id == assignment.job_id}
    turn = sum(folder.has(this_run) for folder in siblings)
    folder, is_continued = (
        _claim_earlier(own, siblings, this_run, turn, command) if assignment.requeues else (None, False)
    )
    if folder and command.is_long_run:
        return folder
    folder = folder or LaunchDir(state_dir, secrets.token_hex(6))
    folder.unmark("finished")
    if is_continued:
        return folder
    arguments = hashlib.sha256(ascii(command.script_args).encode()).hexdigest()
    identity = replace(identify(command.script, command.module), arguments=arguments)
    has_unnamed = _has_unnamed_snapshot(state_dir, identity)
    earlier = EarlierLaunches(assignment, own, identity, launches)
    if command.resume == "auto":
        origin = earlier.find_own(turn, has_unnamed)
    else:
        if command.chain and assignment.requeues:
            earlier.check_none_is_left(only_of_this_job=True)
        elif assignment.requeues and not siblings:
            _warn_of_other_arguments(assignment, identity, launches, this_run)
        origin = _find_asked_for(Path(command.resume), own, identity) if command.resume else None
    before = origin.latest.read() if origin and origin.latest else None
    undoes = (origin.latest.id, *before.undoes) if origin and origin.latest and before else ()
    superseded = [
        each.id
        for each, other in alike.items()
        if each not in siblings and not own.leaves_doubt(other.traits)
    ]
    if origin and origin.state_dir.resolve() == state_dir.resolve():
        superseded += [origin.launch, *undoes, *(before.supersedes if before else ())]
    elif has_unnamed:
        superseded.append("")
    launch = Launch(
        supersedes=tuple(dict.fromkeys(superseded)),
        job_id=assignment.job_id,
        created=siblings[folder].created if folder in siblings else time.time(),
        turn=turn,
        seed=before.seed if before else secrets.randbits(64),
        identity=identity,
        traits=own.traits,
        is_resumed=bool(origin and not origin.is_finished),
        resumed=origin.launch if origin else "",
        resumed_folder=origin.folder if origin else "",
        undoes=undoes,
    )
    folder.create(launch, origin.latest if origin and not origin.is_finished else None)
    folder.mark(this_run)
    if origin and origin.is_finished:
        folder.mark("finished")
    return folder


def _claim_earlier(
    own: Comparison, siblings: dict[LaunchDir, Launch], this_run: str, turn: int, command: CommandLine
) -> tuple[LaunchDir | None, bool]:
    """The folder to use, if an earlier one, and whether what it holds is this launch's."""
    all_traits = [launch.traits for launch in siblings.values()]
    for folder, launch in sorted(siblings.items(), key=lambda each: own.distance(each[1].traits)):
        if folder.has(this_run):
            continue
        own.add_texts(folder.stored_texts())
        if objections := own.objections(launch.traits, all_traits, is_in_turn=turn == launch.turn):
            if not (folder.has("finished") or command.is_long_run):  # That is refused later.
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


def _warn_of_other_arguments(
    assignment: Assignment, identity: Identity, launches: dict[LaunchDir, Launch], this_run: str
) -> None:
    """As with a date among them. It may also be the next launch of a sweep, so it does not take that over."""
    state_dir = Path(assignment.state_dir)
    for folder, launch in launches.items():
        is_alike = launch.job_id == assignment.job_id and launch.identity.is_same_script(identity)
        is_left = not (folder.has(this_run) or folder.has("finished"))
        if is_alike and is_left and stored_snapshot.exists(state_dir, folder.id):
            text = (
                "this launch starts afresh, since its arguments or its directory differ from those of the one"
            )
            way_out = f"If it is that one, give it --resume {state_dir}"
            complain(f"{text} that the requeue has interrupted. {way_out}", "warning")
            return


def _find_asked_for(path: Path, own: Comparison, identity: Identity) -> Origin:
    """`path` is a state directory, or the folder of one of its snapshots."""
    source, name = stored_snapshot.locate(path)
    if not name:
        resumed = _find_resumed(source, own, identity)
        return Origin(source, resumed.id if resumed else "", "", resumed)
    taken_by = stored_snapshot.read_kept(source, name).launch
    # The last to have trained on from it has the notes of all changes to files since.
    heirs = [
        each for each, other in LaunchDir.oldest_first(source).items() if taken_by in (each.id, *other.undoes)
    ]
    return Origin(source, taken_by, name, next((each for each in heirs[::-1] if each.setup_is_kept), None))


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
