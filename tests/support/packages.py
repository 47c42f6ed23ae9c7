"""Lends this environment's packages to another, to save a download."""

from importlib import metadata

from packaging.requirements import Requirement


def dependencies(distribution, extras=(), seen=None, without=()):
    """The installed distributions that it declares, directly or not."""
    seen = set() if seen is None else seen
    for wanted in map(Requirement, distribution.requires or ()):
        applies = not wanted.marker or any(wanted.marker.evaluate({"extra": each}) for each in ("", *extras))
        if applies and wanted not in seen and wanted.name not in without:
            seen.add(wanted)
            yield (found := metadata.distribution(wanted.name))
            yield from dependencies(found, wanted.extras, seen, without)


def link_into(site_packages, distribution):
    for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        if not (site_packages / name).exists():
            (site_packages / name).symlink_to(distribution.locate_file(name))
