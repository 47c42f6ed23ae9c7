"""How a fault in a file is reported: on one line, with the file's own text made harmless."""

from torchpass_launcher.errors import UsageError
from torchpass_launcher.wording import printable

_LONGEST_QUOTE = 60


class Problem(Exception):
    """A fault at a line of the file being read. The text names the cause and the way out."""

    def __init__(self, line: int, text: str, key: str = "") -> None:
        super().__init__(f"{shortened(key)}: {text}" if key else text)
        self.line = line

    def in_file(self, path: str) -> UsageError:
        return UsageError(printable(f"{path}:{self.line}: {self}"))


def shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."


def quoted(text: str) -> str:
    return f'"{shortened(text)}"'
