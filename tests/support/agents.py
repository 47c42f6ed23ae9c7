"""Finds the agents of a job under `torchpass-run --standalone`, and tells whether processes have ended."""

import json
from contextlib import suppress

import psutil

from torchpass_launcher.assignment import VARIABLE
from torchpass_launcher.statedir.run_dir import RunDir


def agents(job):
    """The living ones, by their node's name."""
    found = {}
    for child in psutil.Process(job.process.pid).children():
        with suppress(psutil.Error, KeyError):
            found[json.loads(child.environ()[VARIABLE])["node"]] = child
    return found


def node_of(job, pid):
    ancestors = psutil.Process(pid).parents()
    return next(node for node, agent in agents(job).items() if agent in ancestors)


def run_dir(job):
    return RunDir.newest_first(job.state_dir)[0]


def coordinator(job):
    return run_dir(job).latest_claim().node


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill_agents(job, *nodes):
    """All in the same instant, as far as they can tell. Returns what ran under them, once that has ended."""
    doomed = [agents(job)[node] for node in nodes]
    orphans = [process for agent in doomed for process in agent.children(recursive=True)]
    for agent in doomed:
        agent.suspend()
    for agent in doomed:
        agent.kill()
    job.wait_for(lambda: all(map(has_ended, orphans)), "the orphans to end")
    return orphans


def lose_while_held(job, *nodes):
    job.wait_until_held()
    orphans = kill_agents(job, *nodes)
    job.wait_for(lambda: len(job.events("node_lost")) >= len(nodes), "the loss to be noticed")
    job.let_go()
    return orphans
