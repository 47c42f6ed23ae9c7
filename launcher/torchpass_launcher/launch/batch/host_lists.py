"""Keeps the spares out of the lists of hosts that a batch script hands to its training."""

import re
from collections.abc import Collection, Mapping, Sequence

from torchpass_launcher.errors import UsageError
from torchpass_launcher.launch.batch.counts import split_arguments
from torchpass_launcher.scheduler.allocation import first_nodes
from torchpass_launcher.scheduler.hostlist import compress

_SLURMS = "SLURM_JOB_NODELIST"


def without_spares(env: Mapping[str, str], names: Collection[str], spares: int) -> dict[str, str]:
    """New values for the variables in `names`, and for copies of Slurm's own list."""
    nodes = first_nodes(env)
    copies = (name for name, text in env.items() if text == env[_SLURMS] and not name.startswith("SLURM_"))
    shortened = {name: _shortened(name, env[name], nodes, spares) for name in names if name in env}
    return shortened | dict.fromkeys(copies, compress(nodes[:-spares]))


def refuse_in_arguments(env: Mapping[str, str], argv: Sequence[str]) -> None:
    if env[_SLURMS] in (word.rpartition("=")[2] for word in split_arguments(list(argv))[1]):
        raise UsageError(
            f"${_SLURMS} lists the spares too, and is one of the training's arguments. "
            "Have the training read it from its environment, where it has no spares."
        )


def _shortened(name: str, text: str, nodes: Sequence[str], spares: int) -> str:
    """Cuts from the end of one host's name to the end of another's, so that any format stays whole."""
    places = {node: place for place, node in enumerate(nodes)}
    any_node = "|".join(map(re.escape, sorted(nodes, key=len, reverse=True)))
    found = list(re.finditer(rf"(?<![^\W_])(?:{any_node})(?![^\W_])", text))
    order = [places[each[0]] for each in found]
    kept = sum(place < len(nodes) - spares for place in order)
    if order == sorted(order) and kept:
        return text[: found[kept - 1].end()] + text[found[-1].end() :]
    if len(re.findall(r"[^\s,;]+", text)) < len(nodes):
        return text
    raise UsageError(
        f"{name} is exported with an entry for each node, the spares too, so the result could differ. "
        f"Make it from `scontrol show hostnames | head -n -{spares}`."
    )
