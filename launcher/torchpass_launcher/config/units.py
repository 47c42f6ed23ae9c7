"""The values of settings, from text and back. A ValueError completes the sentence '"<text>" ...'."""

import re
import shlex

_SECONDS_IN = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_DURATION_SPELLINGS = {
    "d": "d day days",
    "h": "h hr hrs hour hours",
    "m": "m min mins minute minutes",
    "s": "s sec secs second seconds",
    "ms": "ms msec millisecond milliseconds",
}
_MILLISECONDS_IN = {
    spelling: 1 if unit == "ms" else 1000 * _SECONDS_IN[unit]
    for unit, spellings in _DURATION_SPELLINGS.items()
    for spelling in spellings.split()
}
_LONGEST_DAYS = 365

_BYTES_IN = {"TiB": 2**40, "GiB": 2**30, "MiB": 2**20, "KiB": 2**10}
_SIZE_SPELLINGS = {
    **{unit.lower(): size for unit, size in _BYTES_IN.items()},
    # Slurm's --mem=512M is binary too.
    **{unit[0].lower(): size for unit, size in _BYTES_IN.items()},
    "tb": 10**12,
    "gb": 10**9,
    "mb": 10**6,
    "kb": 10**3,
    "b": 1,
}
_LARGEST_TIB = 1024

_USER_PORTS = range(1024, 65536)
# A node may hold the launcher, an agent and two stores, and ports that have only just been closed.
_FEWEST_PORTS = 8

_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "no", "n", "off", "0"), False),
}
# Invisible, but part of ordinary words in some scripts, and of emoji.
_JOINERS = re.compile("[\u200c\u200d]")
_QUANTITY = re.compile(r"([+-]?(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?)\s*([a-z]*)")


def parse_duration(text: str) -> float:
    if re.fullmatch(r"[\d-]+(:\d+)+", text):
        raise ValueError("could mean hours or minutes. Write it with one unit, such as 90s or 90m.")
    milliseconds = _quantity(text, _MILLISECONDS_IN, default_unit="s")
    if milliseconds is None:
        raise ValueError("is not a duration. Write seconds, or a number and one unit: 500ms, 30s, 5m, 1h.")
    if milliseconds < 1:
        raise ValueError("is not a positive duration. Write 1ms or more.")
    if milliseconds > _LONGEST_DAYS * _MILLISECONDS_IN["d"]:
        raise ValueError(f"is too long. Write {_LONGEST_DAYS}d or less.")
    return round(milliseconds / 1000, 6)


def parse_size(text: str) -> int:
    size = _quantity(text, _SIZE_SPELLINGS, default_unit="b")
    if size is None or (size % 1 and not text.rstrip()[-1].isalpha()):
        raise ValueError("is not a size. Write whole bytes, or a number and a unit: 512MiB, 2GiB.")
    if not 0 <= size <= _LARGEST_TIB * _BYTES_IN["TiB"]:
        raise ValueError(f"is out of range. Write a size from 0 to {_LARGEST_TIB}TiB.")
    return round(size)


def parse_share(text: str) -> float:
    """A bare 1 could mean 1% or all of it, so only a fraction may go without the sign."""
    number, sign, rest = text.strip().partition("%")
    value = None if rest else _quantity(number, {"": 1}, default_unit="")
    if value is None or (not sign and value >= 1):
        raise ValueError("is not a share. Write a percentage, such as 1% or 0.5%.")
    if not 0 < (share := round(value / 100, 12) if sign else value) <= 1:
        raise ValueError("is out of range. Write more than 0%, and at most 100%.")
    return share


def parse_ports(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9}) *- *([0-9]{1,9})", text.strip())
    if match is None:
        raise ValueError("is not a range of ports. Write the first and the last: 20000-20999.")
    first, last = int(match[1]), int(match[2])
    if first not in _USER_PORTS or last not in _USER_PORTS:
        raise ValueError(f"is out of range. Jobs can use ports {_USER_PORTS[0]} to {_USER_PORTS[-1]}.")
    if last - first + 1 < _FEWEST_PORTS:
        raise ValueError(f"is too narrow. Write the lowest port first, and allow {_FEWEST_PORTS} or more.")
    return first, last


def parse_boolean(text: str) -> bool:
    value = _BOOLEANS.get(text.strip().lower())
    if value is None:
        raise ValueError("is not a boolean. Write true or false.")
    return value


def parse_count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()):
        raise ValueError("is not a count. Write a whole number from 0 to 999999999.")
    return int(text)


def parse_path(text: str) -> str:
    if not parse_text(text).startswith("/"):
        raise ValueError("is not an absolute path. Start it with /, or write null for the default.")
    if "$" in text:
        raise ValueError("holds a variable, which nothing would expand. Write the path in full.")
    return text


def parse_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.,:@+-]*", text.strip()):
        raise ValueError("is not a name. Write one word, or null for none.")
    return text.strip()


def parse_text(text: str) -> str:
    if not text.strip() or not _JOINERS.sub("", text).isprintable():
        raise ValueError("is empty or holds an invisible character. Write one line of plain text.")
    return text


def parse_options(text: str) -> str:
    try:
        words = shlex.split(parse_text(text))
    except ValueError:
        words = []
    if not words or not all(word.startswith("-") for word in words):
        raise ValueError("is not a line of options. Write each as one word, such as --nice=10, or null.")
    return text.strip()


def format_duration(seconds: float) -> str:
    return _in_whole_units(seconds, _SECONDS_IN) or f"{seconds}s"


def format_share(share: float) -> str:
    return f"{share * 100:.10g}%"


def format_size(size: int) -> str:
    return _in_whole_units(size, _BYTES_IN) or str(size)


def _quantity(text: str, units: dict[str, int], default_unit: str) -> float | None:
    match = _QUANTITY.fullmatch(text.strip().lower())
    if match is None or (scale := units.get(match[2] or default_unit)) is None:
        return None
    return float(match[1]) * scale


def _in_whole_units(value: float, units: dict[str, int]) -> str | None:
    for unit, scale in units.items():
        if value and value % scale == 0:
            return f"{int(value // scale)}{unit}"
    return None
