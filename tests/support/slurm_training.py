"""Submits one of tests/scripts to a real Slurm, and brings faults about at chosen steps."""

import itertools
import json
import re
import sys
from pathlib import Path

from support.slurm_cluster import Cluster, Job
from support.training import SCRIPTS, Results, events

QUICK_HEARTBEAT = {"heartbeat": {"timeout": 5}}
USERS_SRUN = "srun --no-kill -K0 --wait=0"
SAY_RANK = "--no-python sh -c 'echo rank $RANK of $WORLD_SIZE on $SLURMD_NODENAME'"

_numbers = itertools.count(1)


def site_config(cluster, **sections):
    """A file that makes a job see drains at once, and take no busy node for a lost one."""
    settings = {"slurm": {"poll_interval": 0.3}, "heartbeat": {"timeout": 60}}
    for name, values in sections.items():
        settings[name] = settings.get(name, {}) | values
    return cluster.write(f"site/{next(_numbers)}.yaml", json.dumps(settings))


class Launched(Job):
    """A batch script that calls torchpass-run. It gets all nodes, unless `options` say otherwise."""

    def __init__(self, cluster, batch_script, *options, settings=None, env=None, submit=Cluster.sbatch):
        variables = {"TORCHPASS_CONFIG": site_config(cluster, **(settings or {}))} | (env or {})
        if isinstance(batch_script, str):  # A file has its own #SBATCH lines.
            options = (f"--nodes={len(cluster.nodes)}", "--no-kill", "--cpus-per-task=2", *options)
            batch_script = f"#SBATCH --no-kill\n{batch_script}"  # Older Slurm does not show the flag.
        job = submit(cluster, batch_script, *options, env=variables)
        super().__init__(cluster, job.id, job.output_path)

    def events(self, name=None):
        return events(self.state_dir, name)

    def wait_for_event(self, name, **details):
        __tracebackhide__ = True

        def find():
            return next((event for event in self.events(name) if details.items() <= event.items()), None)

        return self.wait_for(find, f"the event {name} {details or ''}")

    def nodes_in(self, event_name):
        return [event["node"] for event in self.events(event_name)]

    def moves(self):
        return [
            (move["node"], move["to"], move["trigger"], move["rung"]) for move in self.events("move_finished")
        ]

    def recoveries(self):
        return [(event["rung"], event["ranks"], event["to"]) for event in self.events("recovery_finished")]

    def log(self, node):
        return (self.state_dir / f"{node}.log").read_text(errors="replace")

    def agent(self, node):
        """Its pid stamps the lines that it writes in the node's log."""
        pid = int(re.findall(r"^\S+ \S+ \[(\d+)\] torchpass: ", self.log(node), re.MULTILINE)[-1])
        return self.cluster.process(node, pid)

    def lines(self, start="torchpass: "):
        return [line for line in self.output().splitlines() if line.startswith(start)]

    def warnings(self):
        return self.lines("torchpass: warning: ")


class SlurmTraining(Launched):
    """In `batch_script`, $SCRIPT is the training script. Its ranks wait at each step in `holds`."""

    def __init__(
        self,
        cluster,
        batch_script="torchpass-run --spares 1 $SCRIPT",
        *options,
        script="own_loop.py",
        features="range",
        holds=(),
        world_size=2,
        env=None,
        **submission,
    ):
        self.results = Results(cluster.write(f"results-{next(_numbers)}/keep", "").parent)
        self._world_size = world_size
        self._hold = 0
        variables = self.results.environment(features, holds) | (env or {})
        variables |= {"SCRIPT": SCRIPTS / script, "OMP_NUM_THREADS": "1"}
        super().__init__(cluster, batch_script, *options, env=variables, **submission)

    def wait_until_held(self):
        __tracebackhide__ = True
        self.wait_for(lambda: self.results.is_held(self._hold, self._world_size), "the ranks to be held")

    def let_go(self):
        self.results.let_go(self._hold)
        self._hold += 1

    def move_by(self, cause):
        """Calls `cause` at the next step in `holds`. Returns the move, with the ranks held one step later."""
        __tracebackhide__ = True
        self.wait_until_held()
        earlier = len(self.events("move_finished"))
        cause()
        return self.wait_for(lambda: self.events("move_finished")[earlier:], "the ranks to move")[0]

    def drain(self, node, reason="test"):
        __tracebackhide__ = True
        return self.move_by(lambda: self.cluster.drain(node, reason))

    def fail_by(self, cause):
        """Calls `cause` at the next step in `holds`, and lets the ranks run into it. Returns the recovery."""
        __tracebackhide__ = True
        self.wait_until_held()
        earlier = len(self.events("recovery_finished"))
        cause()
        self.let_go()
        return self.wait_for(lambda: self.events("recovery_finished")[earlier:], "the job to recover")[0]

    def worker(self, rank):
        """The process that trained `rank` last. None if it has gone."""
        node, pid = list(self.results.processes(rank))[-1]
        return self.cluster.process(node, pid)

    def assert_exact(self, reference):
        """Each recovery or requeue may have cost one step, and nothing else has changed."""
        __tracebackhide__ = True
        recoveries = self.events("recovery_finished")
        assert all(event["steps_redone"] <= 1 for event in recoveries)
        self.results.assert_identical_but_for_repeats(reference, len(recoveries + self.events("resumed")))

    def finish(self):
        """Lets the ranks run to the end, and returns the job's final state."""
        __tracebackhide__ = True
        self.let_go()
        return self.wait()

    def hosts(self):
        """For each rank, the node of each process that has trained it."""
        return {rank: [host for host, _ in self.results.processes(rank)] for rank in self.results.ranks}


def path_without_slurm(cluster):
    """What an image might hold: the training's Python, and a shell."""
    directory = cluster.write("image/keep", "").parent
    (directory / "sh").symlink_to("/bin/sh")
    return f"{Path(sys.executable).parent}:{directory}"
