"""What sbatch and srun were asked for, read as they read it: options, #SBATCH lines and variables."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_LETTERS = {
    "D": "chdir",
    "G": "gpus",
    "K": "kill-on-bad-exit",
    "N": "nodes",
    "W": "wait",
    "k": "no-kill",
    "n": "ntasks",
    "p": "partition",
    "w": "nodelist",
}
_OF_INTEREST = (
    *_LETTERS.values(),
    *("gpus-per-node", "gpus-per-task", "gres", "no-requeue", "ntasks-per-node", "open-mode", "requeue"),
    *("torchpass", "torchpass-spares"),
)
_ALIASES = {"tasks-per-node": "ntasks-per-node"}
# These take no value, or only one that is attached. Any other takes the next word, unless that is an option.
_SWITCHES = """
    bcast compress contiguous disable-status exact exclusive get-user-env hold ignore-pbs immediate
    kill-on-bad-exit label multi-prog nice no-kill no-requeue overcommit overlap oversubscribe parsable
    preserve-env propagate pty quiet quit-on-interrupt reboot requeue resv-ports send-libs spread-job
    test-only torchpass unbuffered use-min-nodes verbose
""".split()  # noqa: SIM905
_LETTERS_WITH_ATTACHED_VALUE = "IKk"
DIRECTIVE = "#SBATCH"
# Long options may be abbreviated, and short ones that take no value may be joined.
_NO_KILL = re.compile(r"(?:--no-k(?:ill?|i)?=?|-[HOQsvW]*k)((?i:set|off|no|))")


@dataclass(frozen=True)
class Syntax:
    switches: frozenset[str]
    switch_letters: str


SBATCH = Syntax(frozenset([*_SWITCHES, "wait"]), "HOQsvW")
SRUN = Syntax(frozenset(_SWITCHES), "EHOQXZlsuv")


def parse(words: Sequence[str], syntax: Syntax) -> tuple[dict[str, str], list[str]]:
    """The options by their long names, the last of each; and the words from the first that is no option."""
    options, rest = {}, list(words)
    while rest and rest[0].startswith("-") and len(rest[0]) > 1:
        word = rest.pop(0)
        if word == "--":
            break
        if word.startswith("--"):
            typed, equals, text = word[2:].partition("=")
            name = _spelt_out(typed)
            is_complete = bool(equals) or name in syntax.switches
        else:
            letters = word[1:].lstrip(syntax.switch_letters)
            name, text = _LETTERS.get(letters[:1], letters[:1]), letters[1:]
            is_complete = len(letters) != 1 or letters in _LETTERS_WITH_ATTACHED_VALUE
        options[name] = text if is_complete or not rest or rest[0].startswith("-") else rest.pop(0)
    return options, rest


def _spelt_out(typed: str) -> str:
    matches = [name for name in _OF_INTEREST if name.startswith(typed)]
    return matches[0] if len(matches) == 1 else _ALIASES.get(typed, typed)


def read_directives(script: str) -> dict[int, list[str]]:
    """The words, by line. sbatch stops at the first command, and takes an indented one for a comment."""
    directives = {}
    for number, line in enumerate(script.split("\n"), 1):
        if line.startswith(DIRECTIVE):
            options = line.removeprefix(DIRECTIVE)
            try:
                directives[number] = shlex.split(options, comments=True)
            except ValueError:
                directives[number] = options.split()
        elif line.strip() and not line.lstrip().startswith("#"):
            break
    return directives


def asks_for_no_kill(script: str, env: Mapping[str, str], submit_line: str = "") -> bool:
    """The command line wins over the environment, and that over the script."""
    values = _no_kill_values([word for words in read_directives(script).values() for word in words])
    if "SBATCH_NO_KILL" in env:
        values.append(env["SBATCH_NO_KILL"])
    # Slurm drops the line's quotes, so the script's own arguments cannot be told apart and count too.
    values += _no_kill_values(submit_line.split())
    return bool(values) and values[-1].lower() not in ("off", "no")


def _no_kill_values(words: list[str]) -> list[str]:
    return [match[1] for match in map(_NO_KILL.fullmatch, words) if match]


def endings_of(
    given: Mapping[str, str], env: Mapping[str, str], config: Mapping[str, str]
) -> tuple[bool, tuple[str, str], tuple[str, str]]:
    """What makes srun end all its tasks: --no-kill, then --kill-on-bad-exit and --wait with their sources.

    srun's options, `given`, win over the environment, and that over Slurm's `config`.
    """

    def setting(option: str, variable: str, key: str) -> tuple[str, str]:
        if option in given:
            return given[option], f"--{option}" + (f"={given[option]}" if given[option] else "")
        if env.get(variable):
            return env[variable], variable
        return config.get(key, "0").partition(" ")[0], f"the site's {key}"

    return (
        given.get("no-kill", env.get("SLURM_NO_KILL", "off")).lower() not in ("off", "no"),
        setting("kill-on-bad-exit", "SLURM_KILL_BAD_EXIT", "KillOnBadExit"),
        setting("wait", "SLURM_WAIT", "WaitTime"),
    )
