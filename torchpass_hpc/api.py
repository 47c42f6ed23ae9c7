"""The public functions. Each falls back to plain Python when no agent started this process."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, overload

from torchpass_hpc import attach, guard

Item = TypeVar("Item")


def register(**parts: Any) -> None:
    """Say how to save a part of the state. Other variables are found and saved as they are.

    A part has `state_dict` and `load_state_dict`, or is a tensor, a random generator, a list or a dict.
    `save=` and `load=` are a pair of your own functions: `save()` returns a tree of tensors and picklable
    values, and `load(tree)` puts it back.
    """
    if runtime := attach.runtime():
        runtime.register(parts)


@overload
def steps(source: range) -> Iterator[int]: ...  # type: ignore[overload-overlap]
@overload
def steps(source: Iterable[Item]) -> Iterator[tuple[int, Item]]: ...
def steps(source: Iterable[Any]) -> Iterator[Any]:
    """The step loop. A range yields its numbers; anything else yields `(index, item)`."""
    numbered = not isinstance(source, range)
    if runtime := attach.runtime():
        is_ours = runtime.claim_loops(sys._getframe(1))
        return runtime.loops.steps(source) if is_ours else _found(source, numbered)
    return _lazily(source, numbered)


def epochs(source: Iterable[Item]) -> Iterator[Item]:
    """A loop around the step loop. In a replacement it starts where the job is."""
    if runtime := attach.runtime():
        is_ours = runtime.claim_loops(sys._getframe(1))
        return runtime.loops.epochs(source) if is_ours else _found(source, numbered=False)
    return _lazily(source, numbered=False)


def step() -> AbstractContextManager[None]:
    """Wraps one step's body."""
    if (runtime := attach.runtime()) and runtime.claim_loops(sys._getframe(1)):
        return runtime.step()
    return nullcontext()


def is_replacement() -> bool:
    """True in a process whose set-up the job has completed before: after a move, a restart or a requeue."""
    guard.show_products()
    return os.environ.get("TORCHPASS_REPLACEMENT") == "1"


def protect() -> None:
    """Does what `torchpass-run --transparent` does. It belongs among the script's first imports."""
    if attach.is_under_agent():
        from torchpass_hpc.transparent import runner

        runner.run_again(sys._getframe(1))


def _found(source: Iterable[Any], numbered: bool) -> Iterator[Any]:
    """Once transparent mode has found a training loop of the script's own, it finds this one too."""
    from torchpass_hpc.source import calls

    return enumerate(calls.Unopened(source)) if numbered else calls.Unopened(source)


def _lazily(source: Iterable[Any], numbered: bool) -> Iterator[Any]:
    """A loader draws its seed when it is first iterated, and that must be when it is under an agent."""
    yield from enumerate(source) if numbered else source
