"""Compares the fingerprints of replicas. One that differs from a majority may be silently corrupted."""

from collections.abc import Iterable

from torchpass_hpc.wire import messages as m
from torchpass_launcher import wording


def merge(reports: Iterable[m.Fingerprints]) -> m.Fingerprints:
    merged: m.Fingerprints = {}
    for report in reports:
        for label, found in report.items():
            for fingerprint, ranks in found.items():
                merged.setdefault(label, {}).setdefault(fingerprint, []).extend(ranks)
    return merged


def do_differ(fingerprints: m.Fingerprints) -> bool:
    return any(len(found) > 1 for found in fingerprints.values())


def outvoted(fingerprints: m.Fingerprints) -> dict[int, str]:
    """The ranks that differ from more than half of their replicas, each with a text that says so."""
    named: dict[int, str] = {}
    for found in fingerprints.values():
        most, *others = sorted(found.values(), key=len, reverse=True)
        if len(most) > sum(map(len, others)):
            alike = wording.count(len(most), "replica")
            for rank in (rank for each in others for rank in each):
                named[rank] = f"the weights or moments of rank {rank} differ from those of {alike} that agree"
    return named
