"""Corrects a script until no count that includes the spares reaches its training."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torchpass_launcher.launch.batch.counts import Flow, Trace
from torchpass_launcher.launch.batch.places import Place, Size
from torchpass_launcher.launch.batch.values import Variables

_MOST_ROUNDS = 6


@dataclass(frozen=True)
class Correction:
    path: str
    line: int
    problem: str
    corrected: str = ""
    advice: str = ""
    """The way out, where there is no corrected line."""


def correct(
    texts: dict[str, str], variables: Variables, size: Size, pick: Callable[[list[Flow]], list[Flow]]
) -> list[Correction]:
    """Changes `texts` until no count reaches the launches that `pick` chooses.

    One correction can call for another, where two counts had cancelled out.
    """
    found: dict[tuple[str, int], str] = {}
    advised: list[Correction] = []
    for _ in range(_MOST_ROUNDS):
        trace, places = Trace(texts, variables, size), dict[Place, str]()
        for flow in pick(trace.flows()):
            places |= dict.fromkeys(flow.nnodes if size.is_new else (), "--nnodes") | flow.places
        advised = [
            Correction("", 0, _problem(*each), advice=each[0].advice)
            for each in places.items()
            if each[0].advice
        ]
        if trace.unread and trace.reads_counts:
            problem = f"the script may read a count with the spares, and cannot be followed: {trace.unread}"
            advised.append(
                Correction(
                    "", 0, problem, advice="Simplify it, or write the numbers out in place of Slurm's counts"
                )
            )
        if not (editable := [each for each in places if not each.advice]):
            break
        # A shorter list corrects its length too, so lists come first.
        lists = [each for each in editable if each.kind in ("hosts", "numbers")]
        for place in sorted(lists or editable, key=lambda each: -each.start):
            text = texts[place.path]
            texts[place.path] = text[: place.start] + place.corrected + text[place.end :]
            found[place.path, text.count("\n", 0, place.start) + 1] = _problem(place, places[place])
        size = replace(size, is_new=size.is_new and bool(lists))
    return [
        Correction(path, line, problem, texts[path].split("\n")[line - 1].strip())
        for (path, line), problem in sorted(found.items())
    ] + list(dict.fromkeys(advised))


def _problem(place: Place, reaches: str) -> str:
    count = f"${place.written}" if place.written.isidentifier() else place.written
    return f"{count} counts the spares too, and flows into {reaches}"
