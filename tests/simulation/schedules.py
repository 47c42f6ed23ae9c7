"""Turns a seed into a job and its faults."""

import dataclasses
import functools
import random

from simulation.model.faults import Faults, Tripwire
from simulation.model.world import Shape, World

_WEIGHTS = {
    "kill": 14,
    "device_error": 3,
    "curse": 3,
    "fail_script": 5,
    "crash": 10,
    "kill_agent": 8,
    "partition": 9,
    "flap": 5,
    "delay": 5,
    "echo": 5,
    "drain": 12,
    "migrate": 8,
    "refuse": 5,
    "terminate": 2,
    "cancel": 1,
    "warn": 2,
    "slurmctld_down": 3,
}
_WITH_REPLICAS = {"kill_in_optimizer": 10, "kill_donor": 8}
WITH_BUDGET, WITH_REPLICAS, WITH_FABRIC = 10**6, 2 * 10**6, 3 * 10**6
WITH_NCCL = 9 * 10**6
_MOMENTS = ("Commit", "Start", "Fetch", "Abort", "Halted", "Restore", "StopWorkers", "HandOver", "Hello")


def build(seed):
    """The first fault comes by the clock. Most others wait for a message, to land in a change under way.

    The job of a negative seed gets spares from the queue. From `WITH_BUDGET` on, ranks agree on snapshots.
    From `WITH_REPLICAS` on they take small ones in between. From `WITH_FABRIC` on, workers carry the state.
    From `WITH_NCCL` on they fence before they abort.
    """
    dice = random.Random(seed)
    shape = _shape(dice)
    if seed < 0:
        shape = dataclasses.replace(shape, queue_time=dice.choice((1, 1, 5, 15, 150)))
    if seed >= WITH_BUDGET:
        interval, crossing = dice.choice((1, 2, 5)), dice.choice((0.1, 0.1, 2.0, 6.0))
        shape = dataclasses.replace(shape, budget=interval, crossing=crossing, steps=shape.steps + 12)
    weights, moments = _WEIGHTS, _MOMENTS
    if seed >= WITH_REPLICAS:
        write = (dice.randrange(shape.slots * shape.nproc), dice.randrange(shape.steps))
        shape = dataclasses.replace(
            shape, replicas=True, budget=dice.choice((3, 8, 20)), write=write if dice.random() < 0.3 else ()
        )
        weights, moments = _WEIGHTS | _WITH_REPLICAS, (*_MOMENTS, *["CollectSlices", "SettleDonation"] * 2)
    if seed >= WITH_FABRIC:
        choice = "auto" if seed < WITH_NCCL and seed % 4 == 0 else "always"
        shape = dataclasses.replace(shape, fabric=dice.choice((1000, 2000)), fabric_choice=choice)
        weights, moments = weights | {"kill_sender": 15}, (*moments, "Prepared", "Fetch", "Fetched")
    if seed >= WITH_NCCL:
        shape = dataclasses.replace(shape, nccl=True)
        moments = (*moments, *["ReadyToAbort", "AbortCommunicators"] * 3)
    own = random.Random(f"restarts {seed}")
    policy = own.choice(("auto", "auto", "always", "never"))
    shape = dataclasses.replace(shape, cold_restart=policy, resumes=own.random() < 0.5)
    shape = dataclasses.replace(shape, shards=shape.replicas and shape.nproc > 1 and own.random() < 0.5)
    shape = dataclasses.replace(shape, no_kill=own.random() < 0.5)
    world = World(shape, dice)
    faults = Faults(world)

    def strike(left):
        kind = dice.choices(list(weights), weights.values())[0]
        faults.inflict(kind, *_arguments(kind, world, dice))
        if left:
            following, way = functools.partial(strike, left - 1), dice.random()
            if way < 0.25:
                world.after(dice.uniform(0, dice.choice((1, 15))), following)
            elif way < 0.6:
                world.tripwires.append(Tripwire(dice.randint(1, 30), "", following))
            else:
                world.tripwires.append(Tripwire(dice.randint(1, 2), dice.choice(moments), following))

    world.after(dice.uniform(0, world.shape.steps + 2), strike, dice.choice((0, 1, 2, 2, 3, 4, 6)))
    _add_health_faults(faults, world, random.Random(f"health {seed}"))
    _add_maintenance(faults, world, random.Random(f"maintenance {seed}"))
    return world


def _add_maintenance(faults, world, dice):
    if dice.random() < 0.1:
        nodes = dice.sample(world.spec.nodes, dice.randint(1, len(world.spec.nodes)))
        flag = dice.choice((("reboot", "asap"), ("reboot", "idle"), ("reserve", 1000)))
        world.after(dice.uniform(0, world.shape.steps), faults.inflict, *flag, *nodes)


def _add_health_faults(faults, world, dice):
    """With dice of their own, so that all other seeds play as they would without."""
    if dice.random() > 0.2:
        return
    for name in world.agents:
        faults.inflict("equip", name, "H100", "a", dice.choice((0, 0, 1)))
    for _ in range(dice.choice((1, 1, 2, 3))):
        node = dice.choice(list(world.agents))
        fault = dice.choice(
            [
                ("sicken", node, dice.choice(("ecc_corrected", "check", "gpu_lost", "xid_13"))),
                ("sicken", node, dice.choice(("ecc_corrected", "gpu_lost"))),
                ("corrupt", node, dice.choice((0, 0, 1, 3))),
                ("heal", node),
            ]
        )
        world.after(dice.uniform(0, world.shape.steps), faults.inflict, *fault)


def _shape(dice):
    script = dice.choice(("live",) * 6 + ("restart", "unprotected"))
    return Shape(
        slots=dice.choice((1, 2, 2, 2, 3, 3, 4)),
        spares=dice.choice((0, 1, 1, 2, 2)),
        nproc=dice.choice((1, 1, 2)),
        steps=dice.randint(4, 10),
        script=script,
        max_restarts=dice.randint(0, 1),
        can_requeue=dice.random() < 0.5,
        resume_from=2 if script != "unprotected" and dice.random() < 0.1 else 0,
        time_limit=12 if dice.random() < 0.05 else 0,
        disk_delay=dice.choice((0.02, 0.02, 2.0)),
    )


def _arguments(kind, world, dice):
    names = [name for name, agent in world.agents.items() if agent.is_alive] or list(world.agents)
    busy = [name for name in names if world.agents[name].supervisor.workers] or names
    node = dice.choice((dice.choice(names), dice.choice(busy), dice.choice(busy), world.claims[-1].node))
    some = sorted({node, dice.choice(names)}) if dice.random() < 0.25 else [node]
    match kind:
        case "kill" | "kill_in_optimizer" | "kill_donor" | "kill_sender" | "device_error" | "fail_script":
            return dice.choice(busy), dice.randrange(2)
        case "curse":
            rank = dice.randrange(world.shape.slots * world.shape.nproc)
            return (
                rank,
                dice.randint(1, world.shape.steps),
                dice.choice(("", f"n{rank // world.shape.nproc + 1}")),
            )
        case "crash":
            return some
        case "partition":
            return dice.choice((dice.randint(8, 30), 200)), *some
        case "flap":
            return dice.randint(1, 7), *some
        case "delay":
            return dice.randint(1, 10), node
        case "refuse":
            return dice.choice(names), dice.randint(1, 3)
        case "migrate":
            return node, dice.choice((None, None, dice.choice(names)))
        case "slurmctld_down":
            return (dice.randint(5, 60),)
        case "cancel" | "warn":
            return ()
    return (node,)
