"""The commands of a batch script that start a training."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from torchpass_launcher.config import command_line
from torchpass_launcher.config.command_line import CommandLine
from torchpass_launcher.launch.batch.shell import READING, Command
from torchpass_launcher.launch.batch.values import UNKNOWN, Variables, untagged
from torchpass_launcher.scheduler import options

OURS = "torchpass-run"
ACCELERATE = "accelerate launch"

_LAUNCHERS = {name: name for name in (OURS, "torchrun", "torch.distributed.run", "torch.distributed.launch")}
_LAUNCHERS |= dict.fromkeys((ACCELERATE, "accelerate-launch", "accelerate.commands.launch"), ACCELERATE)
_ONLY_NAMING = "echo printf which type command ls pgrep pkill grep test [ [[".split()  # noqa: SIM905
SILENT = "[ [[ test : true cd set shift unset sleep mkdir rm chmod exit return eval source .".split()  # noqa: SIM905
SLURMS_OWN = ("srun", "sbatch", "scontrol", "squeue", "sinfo", "sacct")
_TOOLS = "awk cat cp cut date head ln logger mail module mv paste sed seq sort tail tee touch tr wc".split()  # noqa: SIM905
_STARTING_NOTHING = {*_ONLY_NAMING, *SILENT, *SLURMS_OWN, *_TOOLS, *READING, "let", "trap", "wait"}
_SHELL_CODE = re.compile(r"(?<=sh)(?:\0-[^\0]*)*\0-[a-z]*c\0[^\0]*|^\(\(.*", re.DOTALL)
"""What is read as commands of its own, or is arithmetic."""


@dataclass(frozen=True)
class Launch:
    command: Command
    program: str
    """Empty for a command that may hide a launch."""
    before: list[str]
    """The words before the program, those of outer shells included."""
    arguments: list[str]

    @property
    def line(self) -> int:
        return self.command.line

    @property
    def variables(self) -> Variables:
        return self.command.variables

    @property
    def srun(self) -> dict[str, str] | None:
        """The options of the user's own srun, if there is one."""
        if (given := self._after_srun) is None:
            return None
        found, rest = options.parse(given, options.SRUN)
        if rest[:1] == [UNKNOWN]:  # It may hold options.
            return options.parse([word for word in given if word != UNKNOWN], options.SRUN)[0] | {UNKNOWN: ""}
        return found

    @property
    def wrapper(self) -> list[str]:
        """The words between the options of the user's srun and the program."""
        return options.parse(self._after_srun or [], options.SRUN)[1]

    @property
    def _after_srun(self) -> list[str] | None:
        programs = [os.path.basename(word) for word in self.before]
        return self.before[programs.index("srun") + 1 :] if "srun" in programs else None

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


def find_launches(commands: Iterable[Command]) -> Iterator[Launch]:
    for command in commands:
        words = command.words
        for index, word in enumerate(() if words[0] in _ONLY_NAMING else words):
            name = os.path.basename(untagged(word)).lstrip(UNKNOWN)
            two_words = " ".join([name, *words[index + 1 : index + 2]])
            if program := _LAUNCHERS.get(name) or _LAUNCHERS.get(two_words):
                arguments = words[index + 1 + (name not in _LAUNCHERS) :]
                if arguments[:1] not in (["--help"], ["--version"]):
                    yield Launch(command, program, [*command.outer, *words[:index]], arguments)
                break


def possible_launches(commands: Iterable[Command], functions: Collection[str]) -> Iterator[Launch]:
    """For a script that shows no launch: each command that may hide one, as `make` does.

    All its arguments may reach the training, except for those of srun and --nnodes.
    """
    for command in commands:
        before, words = [], command.words
        if "srun" in (programs := [os.path.basename(word) for word in words]):
            words = options.parse(words[programs.index("srun") + 1 :], options.SRUN)[1]
            before = command.words[: len(command.words) - len(words)]
        if not words or os.path.basename(words[0]) in _STARTING_NOTHING or words[0] in functions:
            continue
        joined = "\0".join([untagged(words[0]), *words[1:]])
        around = re.split(r"\0--nnodes[=\0]([^\0]*)", _SHELL_CODE.sub("", joined))
        arguments = [*(f"--nnodes={each}" for each in around[1::2]), "--", *"".join(around[::2]).split("\0")]
        yield Launch(command, "", [*command.outer, *before], arguments)
