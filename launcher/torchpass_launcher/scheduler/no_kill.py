"""Whether sbatch was asked for --no-kill, read as sbatch reads it."""

import re
import shlex
from collections.abc import Iterator, Mapping

# Long options may be abbreviated, and short ones that take no value may be joined.
_OPTION = re.compile(r"(?:--no-k(?:ill?|i)?=?|-[HOQsvW]*k)((?i:set|off|no|))")
_DIRECTIVE = "#SBATCH"


def is_asked_for(script: str, env: Mapping[str, str], submit_line: str = "") -> bool:
    """The command line wins over the environment, and that over the script."""
    values = _values(list(_directive_words(script)))
    if "SBATCH_NO_KILL" in env:
        values.append(env["SBATCH_NO_KILL"])
    # Slurm drops the line's quotes, so the script's own arguments cannot be told apart and count too.
    values += _values(submit_line.split())
    return bool(values) and values[-1].lower() not in ("off", "no")


def _values(words: list[str]) -> list[str]:
    return [match[1] for match in map(_OPTION.fullmatch, words) if match]


def _directive_words(script: str) -> Iterator[str]:
    """sbatch stops at the first command, and takes an indented directive for a comment."""
    for line in script.split("\n"):
        if line.startswith(_DIRECTIVE):
            options = line.removeprefix(_DIRECTIVE)
            try:
                yield from shlex.split(options, comments=True)
            except ValueError:
                yield from options.split()
        elif line.strip() and not line.lstrip().startswith("#"):
            return
