"""What several subcommands share: kinds of argument, JSON output, and warnings beside it."""

import argparse
import json
from typing import TypeAlias

import msgspec

from torchpass_launcher.config.units import parse_duration
from torchpass_launcher.console import complain
from torchpass_launcher.report.record import Record
from torchpass_launcher.wording import printable, quoted, shortened

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def print_json(value: object, indent: int | None = None) -> None:
    """In ASCII, which any locale can carry and no terminal obeys."""
    print(json.dumps(msgspec.to_builtins(value), indent=indent), flush=True)


def warn_of_reuse(job: str, record: Record) -> None:
    """Says so if the record has gone on past the job that was asked for."""
    if job != record.job and any(launch.job == job for launch in record.history.launches):
        later = shortened(record.job)
        text = f"job {later} has since used the state directory of job {job}, and shares its record"
        complain(text, "warning")


def duration(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(printable(f"{quoted(text)} {error}")) from None
