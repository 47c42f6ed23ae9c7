"""The soak's two runs of its script."""

from pathlib import Path

from soak.results import Results
from support.local_job import Launch
from support.tracked import OFFLINE

RANKS = 3

_SCRIPT = Path(__file__).with_name("train.py")
_PATIENCE = 180


class Run(Launch):
    def __init__(self, directory, *command):
        super().__init__(directory, *command, env={"OMP_NUM_THREADS": "1"} | OFFLINE)
        self.results = Results(self.directory, RANKS)

    @property
    def steps_done(self):
        self.results.read_on()
        return self.results.steps_done

    @property
    def furthest(self):
        self.results.read_on()
        return max(each.step for each in self.results.ranks[0].steps) + 1

    @property
    def pids(self):
        self.results.read_on()
        return self.results.pids

    def wait_for_steps(self, count):
        """Each step has a deadline of its own, so a slow machine is not taken for a stuck one."""
        while (done := self.steps_done) < count:
            self.wait_for(lambda: self.steps_done > done, f"step {done}", _PATIENCE)

    def finish(self):
        assert self.wait(_PATIENCE) == 0, self.stderr
        self.results.read_on()
        return self.results


class ProtectedRun(Run):
    """Trains on until `finish` is called, so no fault can come too late."""

    def __init__(self, directory, spares, snapshot_every, arguments):
        directory.mkdir()
        self._go_on = directory / "go-on"
        self._go_on.touch()
        layout = ["--standalone", "--nnodes", RANKS, "--spares", spares, "--snapshot-every", snapshot_every]
        super().__init__(
            directory, "torchpass-run", *layout, _SCRIPT, "--go-on-while", self._go_on, *arguments
        )

    def finish(self):
        self._go_on.unlink()
        return super().finish()


class PlainRun(Run):
    def __init__(self, directory, steps, arguments):
        layout = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", RANKS]
        super().__init__(directory, "torchrun", *layout, _SCRIPT, "--steps", steps, *arguments)
