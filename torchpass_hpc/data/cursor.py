"""What every kind of source offers to the step loop."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from torchpass_hpc import interrupts
from torchpass_hpc.refusal import Refusal

T = TypeVar("T")


class PositionError(Refusal):
    """The data cannot be positioned exactly. The text names the cause and the way out."""


class IncompleteState(PositionError):
    """A dataset does not go on from its state_dict() as it did at first. A replay may still be exact."""


class Cursor(Protocol):
    def __next__(self) -> Any:
        """The source's next item, with the same draws from every generator as plain iteration."""

    def mark(self) -> object:
        """A picklable description of the item just fetched. May raise PositionError."""

    def settle(self) -> None:
        """After a resume, undo what loading the script's registered state did to the source."""

    def close(self) -> None:
        """Let go of the source, as a `for` loop does when it ends."""


@dataclass(frozen=True)
class Unknown:
    """Stands in for state that could not be read. It stops a move, never the training."""

    reason: str


@interrupts.passed_on()
def attempt(read: Callable[[], T]) -> T | Unknown:
    try:
        return read()
    except PositionError as error:
        return Unknown(str(error))
    except Exception as error:
        return Unknown(
            f"reading the data source's state raised {error!r}. "
            "Give the source a state_dict() that returns picklable values."
        )


def known(value: T | Unknown) -> T:
    if isinstance(value, Unknown):
        raise PositionError(value.reason)
    return value


def diverged(how: str) -> PositionError:
    return PositionError(
        f"the data source did not repeat itself in the new process: {how}. "
        "Build it the same way on every start, and have its state_dict() cover all that it remembers."
    )
