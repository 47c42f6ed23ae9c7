"""What the search for state leaves to the script, which has told the library how to save it."""

from collections.abc import Sequence
from typing import Any


class Exemptions:
    """None by default. A script that uses the library's loops gets a subclass."""

    def is_saved_elsewhere(self, thing: object) -> bool:
        """Whether the search must not look inside it."""
        return False

    def excuses(self, holders: Sequence[object], labels: Sequence[Any], thing: object) -> bool:
        """Whether an object that the search cannot save is no reason to refuse the script.

        `holders` and `labels` are the way to it from the roots.
        """
        return False

    def stays(self, own: object, saved: object) -> bool:
        """Whether a plain value of this process's is to be kept in place of the one that was saved."""
        return False
