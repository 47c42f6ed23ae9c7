"""Why a move cannot go ahead. These never reach the script: they become a line in the job's log."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

LEAVE_VARIABLE = "TORCHPASS_LEAVE"


class Refusal(Exception):
    """This rank cannot be carried exactly. The text names the cause and the way out."""


class CollectiveRefused(Refusal):
    """Code that runs on some ranks only has called a collective."""


@contextmanager
def giving_up_on_error(give_up: Callable[[str], NoReturn]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        give_up(describe(error))


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"


def names_to_leave() -> frozenset[str]:
    return frozenset(os.environ.get(LEAVE_VARIABLE, "").replace(",", " ").split())
