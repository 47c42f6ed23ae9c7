"""Ends a process whose rank lives on elsewhere.

Unwinding would run the script's `finally` blocks and exit handlers, which save final checkpoints, close
trackers and call collectives. But what the script has already written must reach its files.
"""

import gc
import io
import os
import sys
import threading
from contextlib import suppress
from typing import NoReturn

_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def leave() -> NoReturn:
    for candidate in (*gc.get_objects(), sys.stdout, sys.stderr):
        if issubclass(type(candidate), _BUFFERED):
            with suppress(Exception):
                candidate.flush()
    with suppress(Exception):
        # A checkpoint may be half written by a thread or a pool. The agent bounds this wait.
        threading._shutdown()  # type: ignore[attr-defined]
    os._exit(0)
