"""Gets an exception from the script's signal handler past this package's own `except Exception` blocks.

A handler runs between any two lines. In a snapshot, its request to stop would pass for a failure to save.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_thread = threading.local()


class _Interrupt(BaseException):
    """Holds the script's exception."""


@contextmanager
def passed_on() -> Iterator[None]:
    """Around the package's own work on the script's thread."""
    was_inside, _thread.is_inside = getattr(_thread, "is_inside", False), True
    try:
        yield
    except _Interrupt as interrupt:
        error = interrupt if was_inside else interrupt.args[0]
        raise error from error.__cause__
    finally:
        _thread.is_inside = was_inside


@contextmanager
def in_handler() -> Iterator[None]:
    was_in_handler, _thread.is_in_handler = is_in_handler(), True
    try:
        yield
    except Exception as error:
        if getattr(_thread, "is_inside", False):
            raise _Interrupt(error) from None
        raise
    finally:
        _thread.is_in_handler = was_in_handler


def is_in_handler() -> bool:
    return getattr(_thread, "is_in_handler", False)
