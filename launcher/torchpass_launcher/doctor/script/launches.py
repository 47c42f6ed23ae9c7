"""Finds the lines of a batch script that start training."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

from torchpass_launcher.config import command_line
from torchpass_launcher.config.command_line import CommandLine
from torchpass_launcher.doctor.script.shell import UNKNOWN, Variables, read_commands
from torchpass_launcher.scheduler import options

OURS = "torchpass-run"

_LAUNCHERS = (OURS, "torchrun", "torch.distributed.run", "torch.distributed.launch")
_ONLY_NAMING = (
    "echo",
    "printf",
    "which",
    "type",
    "command",
    "ls",
    "pgrep",
    "pkill",
    "grep",
    "test",
    "[",
    "[[",
)


@dataclass(frozen=True)
class Launch:
    line: int
    program: str
    arguments: list[str]
    variables: Variables
    srun: dict[str, str] | None
    """The options of the user's own srun, if there is one."""

    def parse(self) -> tuple[CommandLine, set[str]]:
        """The command, and those of its fields that depend on what is not known. Raises UsageError."""
        one, other = self.guesses()
        return one, {name for name in one.__struct_fields__ if getattr(one, name) != getattr(other, name)}

    def guesses(self) -> list[CommandLine]:
        """The command twice, with different numbers for all that is not known."""
        return [self._guess(number) for number in "12"]

    def _guess(self, number: str) -> CommandLine:
        env = {name: number if UNKNOWN in text else text for name, text in self.variables.items()}
        return command_line.parse([word.replace(UNKNOWN, number) for word in self.arguments], env)


def find_launches(script: str, variables: Variables) -> Iterator[Launch]:
    for command in read_commands(script, variables):
        words = [*command.outer, *command.words]
        programs = [os.path.basename(word) for word in words]
        own = range(len(command.outer), len(words))
        start = next((index for index in own if programs[index] in _LAUNCHERS), None)
        if start is None or command.words[0] in _ONLY_NAMING or "--help" in words[start + 1 : start + 2]:
            continue
        srun = None
        if "srun" in programs[:start]:
            given = words[programs.index("srun") + 1 : start]
            srun, rest = options.parse(given, options.SRUN)
            if rest[:1] == [UNKNOWN]:  # It may hold options.
                srun = options.parse([word for word in given if word != UNKNOWN], options.SRUN)[0] | {
                    UNKNOWN: ""
                }
        yield Launch(command.line, programs[start], words[start + 1 :], command.variables, srun)
