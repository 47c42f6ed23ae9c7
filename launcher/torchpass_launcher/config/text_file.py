"""A configuration file's text, in whichever encoding an editor saved it."""

import codecs

from torchpass_launcher.errors import UsageError
from torchpass_launcher.wording import printable

# Stands for bytes that are not UTF-8. They are harmless in a comment, so only values refuse it.
UNDECODABLE = "\ufffd"

_LARGEST_KIB = 256


def read_text(path: str, named_by: str | None = None) -> str:
    """`named_by` is the flag or variable that gave the path, for the error message."""
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_KIB * 1024 + 1)
    except FileNotFoundError:
        fault = "no such file. Correct the path, or create the file."
    except IsADirectoryError:
        fault = "this is a directory. Name the YAML file in it."
    except OSError as error:
        fault = f"cannot be read ({error.strerror}). Check the path, and that this user may read it."
    else:
        if len(data) <= _LARGEST_KIB * 1024:
            text = data.decode(_encoding(data), errors="replace")
            return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        fault = f"over {_LARGEST_KIB} KiB is too large for a configuration. Check the path."
    source = f" (from {named_by})" if named_by else ""
    raise UsageError(printable(f"{path}{source}: {fault}"))


def _encoding(data: bytes) -> str:
    # UTF-32 comes first because its little-endian mark begins with UTF-16's.
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Without a mark, UTF-16 shows in the zero byte of its first character.
    if data[:1] == b"\0":
        return "utf-16-be"
    return "utf-16-le" if data[1:2] == b"\0" else "utf-8"
