"""The soak's faults, and a seeded plan of them. Each returns the ranks that must get a new process."""

import asyncio
import os
import signal
import time
from contextlib import suppress

from soak.runs import RANKS
from support.agents import agents, coordinator, node_of, run_dir
from support.waiting import wait_until
from torchpass_launcher.cli.migrate import request_move
from torchpass_launcher.protocol.messages import Migrate

WITNESS = RANKS - 1
"""No fault is aimed at this rank or its node, so that whatever a swap leaks piles up there."""

_VICTIMS = range(WITNESS)
_MOST_LOST_AGENTS = 4


def kill(job, random, signum=signal.SIGKILL):
    rank = random.choice(_VICTIMS)
    os.kill(job.pids[rank], signum)
    return {rank}


def segfault(job, random):
    return kill(job, random, signal.SIGSEGV)


def freeze(job, random):
    return kill(job, random, signal.SIGSTOP)


def kill_two(job, random):
    ranks, pids = random.sample(_VICTIMS, 2), job.pids
    for rank in ranks:
        os.kill(pids[rank], signal.SIGKILL)
    return set(ranks)


def kill_a_survivor_too(job, random):
    ranks, pids = random.sample(_VICTIMS, 2), job.pids
    _kill_and_see_replacement(job, pids[ranks[0]], random)
    _kill_unless_restarted(pids[ranks[1]])
    return set(ranks)


def kill_the_replacement_too(job, random):
    rank = random.choice(_VICTIMS)
    _kill_unless_restarted(_kill_and_see_replacement(job, job.pids[rank], random))
    return {rank}


def migrate(job, random):
    rank = random.choice(_VICTIMS)
    request = request_move(run_dir(job), Migrate(node_of(job, job.pids[rank]), None))
    outcome = asyncio.run(asyncio.wait_for(request, 180))
    assert outcome.status == 0, outcome.reason
    return {rank}


def kill_agent(job, random):
    rank = random.choice(_VICTIMS)
    agents(job)[node_of(job, job.pids[rank])].kill()
    return {rank}


def kill_coordinator(job, random):
    """Any other agent, if the role has come to the witness's node."""
    nodes = {node_of(job, job.pids[rank]): rank for rank in _VICTIMS}
    fallback = random.choice(list(nodes))
    node = coordinator(job) if coordinator(job) in nodes else fallback
    agents(job)[node].kill()
    return {nodes[node]}


_COMMON = {
    kill: 8,
    segfault: 4,
    kill_two: 2,
    kill_a_survivor_too: 2,
    kill_the_replacement_too: 2,
    migrate: 2,
}


def lost_agents(count):
    """Each costs a spare."""
    return min(_MOST_LOST_AGENTS, (count + 40) // 50)


def plan(count, random):
    """Ten faults are enough for all the common kinds, a freeze and the coordinator's loss."""
    rare = [kill_coordinator, kill_agent] * _MOST_LOST_AGENTS
    faults = [*_COMMON, *rare[: lost_agents(count)], *[freeze] * ((count + 60) // 70)][:count]
    faults += random.choices(list(_COMMON), list(_COMMON.values()), k=count - len(faults))
    random.shuffle(faults)
    return faults


def _kill_unless_restarted(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def _kill_and_see_replacement(job, pid, random):
    """Returns the new process's pid, at a random moment of its way into the job."""
    log = job.state_dir / f"{node_of(job, pid)}.log"
    with open(log) as lines:
        lines.seek(0, os.SEEK_END)
        os.kill(pid, signal.SIGKILL)
        started = wait_until(
            lambda: [line for line in lines if "started rank" in line], "a replacement", 180, interval=0.005
        )
    time.sleep(random.uniform(0, 0.25))
    return int(started[0].split()[-1])
