"""What earlier releases have stored still resumes exactly, and still reads the same. make.py adds one."""

import json
import shutil
import sys
from importlib.metadata import version

import pytest

from stored.cases import CASES, STEP, STORED, WORLD_SIZE, start
from support.records import torchpass

RELEASES = sorted((STORED / "releases").iterdir())
IN_DEFAULT_SUITE = ("library-ddp", "transparent-fsdp2")
SNAPSHOTS = [
    pytest.param(
        release, name, id=f"{release.name}-{name}", marks=() if name in IN_DEFAULT_SUITE else pytest.mark.long
    )
    for release in RELEASES
    for name in sorted(archive.name.removesuffix(".tar.xz") for archive in release.glob("*.tar.xz"))
]


def skip_unless_made_with_these_versions(release):
    made_with = json.loads((release / "versions.json").read_text())
    if made_with["python"] != "{}.{}".format(*sys.version_info):
        pytest.skip(f"a transparent snapshot holds bytecode, and this one is of Python {made_with['python']}")
    if made_with["torch"].split(".")[:2] != version("torch").split(".")[:2]:
        pytest.skip(f"a transparent snapshot holds torch's objects, and this one is of {made_with['torch']}")


def known_fields(found, expected):
    """`found` without the fields that have been added since `expected` was stored."""
    if isinstance(found, dict) and isinstance(expected, dict):
        return {
            name: known_fields(value, expected[name]) for name, value in found.items() if name in expected
        }
    if isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        return list(map(known_fields, found, expected))
    return found


@pytest.mark.parametrize(("release", "name"), SNAPSHOTS)
def test_a_stored_snapshot_resumes_exactly(release, name, reference, tmp_path):
    case = CASES[name]
    if name.startswith("transparent"):
        skip_unless_made_with_these_versions(release)
    expected = reference(case.layout, STORED / "scripts" / case.script, WORLD_SIZE).outcome()
    shutil.unpack_archive(release / f"{name}.tar.xz", tmp_path / "earlier")

    job = start(case, tmp_path / "job", "--resume", tmp_path / "earlier")
    try:
        assert job.wait() == 0, job.stderr
    finally:
        job.kill()

    assert [(event["rung"], event["step"]) for event in job.events("resumed")] == [("requeue", STEP)]
    assert [notes[-1]["kind"] for notes in expected.values()] == ["final"] * WORLD_SIZE
    assert job.results.outcome() == {rank: notes[STEP:] for rank, notes in expected.items()}
    assert job.events("protected") and not job.events("unprotected"), job.stderr


@pytest.mark.long
@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_resume_auto_finds_a_stored_snapshot(release, tmp_path):
    shutil.unpack_archive(release / "own-loop-ddp.tar.xz", earlier := tmp_path / "earlier")

    job = start(CASES["own-loop-ddp"], tmp_path / "job", "--resume", "auto", "--state-dir", earlier)
    try:
        assert job.wait() == 0, job.stderr
    finally:
        job.kill()

    assert job.results.notes(0, "step")[0]["step"] == STEP
    assert not list(earlier.glob("snapshots/*"))


@pytest.mark.parametrize("command", ["report", "status"])
@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_stored_record_reads_as_it_did(release, command, capsys):
    record = release / "record"
    expected = json.loads((record / f"expected-{command}.json").read_text())

    printed = torchpass(capsys, command, record, "--json")

    assert known_fields(json.loads(printed.replace(str(record), "STATE_DIR")), expected) == expected
