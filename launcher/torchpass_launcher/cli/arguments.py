"""Kinds of argument that several subcommands take."""

import argparse

from torchpass_launcher.config.problems import quoted
from torchpass_launcher.config.units import parse_duration
from torchpass_launcher.wording import printable


def duration(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(printable(f"{quoted(text)} {error}")) from None
