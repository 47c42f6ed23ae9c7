"""What has changed in the environment. To decode all of it for each snapshot would be slow."""

import os


class Environment:
    """Remembers it as it was when this was made."""

    def __init__(self) -> None:
        self.first = dict(os.environ)
        self._encoded = _encoded().copy()
        self._changes: dict[str, str | None] = {}

    def changes(self) -> dict[str, str | None]:
        """None stands for a variable that has been removed."""
        if (encoded := _encoded()) != self._encoded:
            self._encoded, now = encoded.copy(), dict(os.environ)
            self._changes = {name: now.get(name) for name, _ in self.first.items() ^ now.items()}
        return self._changes


def _encoded() -> dict[object, object]:
    """A script may have put a plain dict in its place."""
    return getattr(os.environ, "_data", None) or dict(os.environ.items())
