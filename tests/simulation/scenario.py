"""Plays a scenario file: blocks of commands, each followed by `----` and the transcript that it produces.

job slots=2 spares=1 ...   the job, with any field of model.world.Shape
run SECONDS                lets time pass
skip SECONDS               the same, and shows nothing
finish                     runs to the end
FAULT ARGUMENTS            any method of model.faults.Faults
on MESSAGE COUNT FAULT ... the same, once that many messages of that kind have arrived
"""

import functools
import re

from simulation.model.faults import Faults, Tripwire
from simulation.model.world import Shape, World

_RULE = "----"


def play(text):
    """The file as it would read with the present behaviour."""
    player, blocks = _Player(), []
    for block in text.strip().split("\n\n"):
        commands = block.partition(f"\n{_RULE}")[0].splitlines()
        for command in commands:
            if not command.startswith("#"):
                player.obey(*map(_value, command.split()))
        lines = player.world.transcript.take_lines() if player.world else []
        blocks.append("\n".join([*commands, _RULE, *lines] if lines else commands))
    return "\n\n".join(blocks) + "\n"


class _Player:
    def __init__(self):
        self.world = None

    def obey(self, verb, *words):
        world = self.world
        if verb == "job":
            fields = (word.split("=") for word in words)
            self.world = World(Shape(**{name: _value(value) for name, value in fields}))
        elif verb in ("run", "skip", "finish"):
            world.run(*words)
            if verb == "skip":
                world.transcript.take_lines()
        elif verb == "on":
            kind, count, *fault = words
            world.tripwires.append(Tripwire(count, kind, functools.partial(Faults(world).inflict, *fault)))
        else:
            Faults(world).inflict(verb, *words)


def _value(word):
    return int(word) if word.isdigit() else float(word) if re.fullmatch(r"\d+\.\d+", word) else word
