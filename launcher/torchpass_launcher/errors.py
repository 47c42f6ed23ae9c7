"""Exit statuses, and the error that every entry point turns into one line."""

FINISHED = 0
SCRIPT_FAILED = 1
BAD_USAGE = 2
OUT_OF_HARDWARE = 75


class UsageError(Exception):
    """Bad input. The text is one line that names the cause and the way out."""
