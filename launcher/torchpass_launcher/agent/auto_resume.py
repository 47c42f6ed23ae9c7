"""--resume auto: finds this same training among the earlier launches of the state directory."""

import asyncio
import shlex
from pathlib import Path
from typing import NamedTuple

from torchpass_launcher import background
from torchpass_launcher.agent.election import probe
from torchpass_launcher.agent.launch_comparison import Comparison
from torchpass_launcher.assignment import Assignment
from torchpass_launcher.errors import UsageError
from torchpass_launcher.statedir import stored_snapshot
from torchpass_launcher.statedir.launch_dir import Identity, Launch, LaunchDir
from torchpass_launcher.statedir.run_dir import RunDir


class Origin(NamedTuple):
    """What a new launch goes on from."""

    state_dir: Path
    launch: str
    """That stored the snapshot. Empty for whichever snapshot.json names."""
    folder: str
    """The name of the snapshot's folder. Empty for that launch's latest."""
    latest: LaunchDir | None
    """Whose set-up it takes over."""
    is_finished: bool = False


class EarlierLaunches:
    """Those of the state directory, as a launch that is starting sees them. All calls block."""

    def __init__(
        self, assignment: Assignment, own: Comparison, identity: Identity, launches: dict[LaunchDir, Launch]
    ) -> None:
        self._assignment, self._own, self._identity, self._launches = assignment, own, identity, launches
        self._state_dir = Path(assignment.state_dir)
        # Launchers that are started host by host have no job, and use the same id each time.
        is_a_job = assignment.scheduler != "hosts" or bool(assignment.watched)
        self._of_this_run = {
            folder: launch
            for folder, launch in launches.items()
            if is_a_job and launch.job_id == assignment.job_id and folder.has(f"run.{assignment.requeues}")
        }

    def find_own(self, turn: int, has_unnamed: bool) -> Origin | None:
        """None if it is to start. Raises UsageError where that might throw a training away."""
        for folder, launch in reversed(self._launches.items()):
            if self._differences(folder, launch, turn):
                continue
            if folder.has("finished"):
                return Origin(self._state_dir, folder.id, "", folder, is_finished=True)
            self._check_has_ended(folder, launch)
            if stored_snapshot.exists(self._state_dir, folder.id):
                return Origin(self._state_dir, folder.id, "", folder)
            if launch.is_resumed and self._has_snapshot(launch.resumed, launch.resumed_folder):
                return Origin(self._state_dir, launch.resumed, launch.resumed_folder, folder)
            if folder.has("setup/trained"):
                return None  # It has started over, so all before it is out of date.
        if has_unnamed:
            return Origin(self._state_dir, "", "", None)
        self.check_none_is_left(only_of_this_job=False)
        return None

    def check_none_is_left(self, only_of_this_job: bool) -> None:
        """A snapshot that no launch of this run has taken may be this training's, with a small change."""
        taken = {each for launch in self._of_this_run.values() for each in launch.supersedes}
        for folder, launch in reversed(self._launches.items()):
            if only_of_this_job and launch.job_id != self._assignment.job_id:
                continue
            is_neighbour = folder in self._of_this_run and not self._edits(folder, launch)
            if not (is_neighbour or folder.id in taken) and self._has_snapshot(folder.id, ""):
                differences = ", ".join(self._differences(folder, launch, -1)[:5]) or "its place in the job"
                raise self._refusal(f"job {launch.job_id}, from which this launch differs in {differences}")
        first = None if only_of_this_job else stored_snapshot.read_manifest(self._state_dir)
        if first and first.launch not in {*taken, *(folder.id for folder in self._launches)}:
            raise self._refusal(f"{first.identity.script}, which is not known to be this training")

    def _refusal(self, whose: str) -> UsageError:
        return UsageError(
            f"{self._state_dir} holds a snapshot of {whose}. To go on from it all the same, give --resume "
            f"{shlex.quote(str(self._state_dir))}. To start another training, give it its own --state-dir."
        )

    def _has_snapshot(self, launch: str, folder: str) -> bool:
        if folder:
            return any(Path(each.folder).name == folder for each in stored_snapshot.kept(self._state_dir))
        manifest = stored_snapshot.read_manifest(self._state_dir, launch)
        return bool(manifest and manifest.launch == launch)

    def _edits(self, folder: LaunchDir, launch: Launch) -> list[str]:
        if launch.traits.command != self._own.traits.command:
            return []
        if not launch.identity.is_same_script(self._identity):
            return ["the script's code"]
        return self._own.edited_files(launch.traits, folder.stored_texts())

    def _differences(self, folder: LaunchDir, launch: Launch, turn: int) -> list[str]:
        """Those that make it another training."""
        own = self._own
        if launch.traits.command != own.traits.command:
            is_same = launch.identity.arguments == self._identity.arguments
            return ["the script's path or the working directory" if is_same else "the script's arguments"]
        own.add_texts(folder.stored_texts())
        alike = [each for each in self._launches.values() if each.traits.command == own.traits.command]
        siblings = [each.traits for each in alike if each.job_id == launch.job_id]
        objections = own.objections(launch.traits, siblings, is_in_turn=turn == launch.turn)
        # Within one run of a batch script, a variable changes only on purpose.
        neighbours = (each.traits for each in alike if each in self._of_this_run.values())
        varied = {key for each in neighbours for key in own.differences(each)}
        objections += varied.intersection(own.differences(launch.traits))
        return self._edits(folder, launch) + sorted({key for key in objections if key.startswith("$")})

    def _check_has_ended(self, folder: LaunchDir, launch: Launch) -> None:
        """Two jobs would write the same files. One that was killed has left no outcome, so it is asked."""
        runs = (run for run in RunDir.newest_first(self._state_dir) if folder.id in run.marks("launch"))
        if not (run := next(runs, None)) or run.outcome():
            return
        if not ((claim := run.latest_claim()) and (secret := run.secret())):
            return
        if background.start(lambda: asyncio.run(probe(claim.addresses, secret))).result() == "reached":
            raise UsageError(
                f"job {launch.job_id} is still running this training in {self._state_dir}. "
                "Wait for it to end, as with sbatch --dependency=singleton, or cancel it."
            )
