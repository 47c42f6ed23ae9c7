"""The releases of torch on which live swaps are tested. On any other, the launcher's self-check decides."""

import os
import re

import torch

TESTED = ("2.10", "2.13", "2.15", "2.16")

_VERDICT = "TORCHPASS_SELF_CHECK"


def is_tested() -> bool:
    """A nightly build, or a vendor's from between two releases, is not."""
    final = re.fullmatch(r"(\d+\.\d+)\.\d+(\+.*)?", torch.__version__)
    return bool(final and final[1] in TESTED)


def verdict(has_passed: bool) -> dict[str, str]:
    """The variable that tells workers how the self-check has gone."""
    return {_VERDICT: f"{torch.__version__} {'passed' if has_passed else 'failed'}"}


def obstacle() -> str:
    """Why this process must take no part in a live swap; empty if it may."""
    told = {_VERDICT: os.environ.get(_VERDICT)}
    if is_tested() or told == verdict(has_passed=True):
        return ""
    if told == verdict(has_passed=False):
        return f"torch {torch.__version__} has failed the self-check"
    return (
        f"torch {torch.__version__} is not a tested release, and the self-check ran on the launcher's torch"
    )
