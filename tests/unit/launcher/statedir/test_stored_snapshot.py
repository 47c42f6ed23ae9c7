import hashlib
import json
import os
import shutil
import stat
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from torchpass_hpc.wire import shared_memory
from torchpass_launcher.agent.launch_choice import identify
from torchpass_launcher.statedir import retention, snapshot_writing
from torchpass_launcher.statedir import stored_snapshot as stored
from torchpass_launcher.statedir.launch_dir import Identity
from torchpass_launcher.statedir.stored_snapshot import Manifest, SnapshotError

SCRIPT = Identity("train.py", "abc")
BLOCKS = [bytes(range(251)) * 20_000, b"second", b""]


@pytest.fixture
def state_dir(tmp_path):
    (tmp_path / "state").mkdir()
    return tmp_path / "state"


@pytest.fixture(params=["in the state directory", "at the site"])
def site(request, tmp_path):
    return str(tmp_path / "site") if request.param == "at the site" else None


def write_part(folder, rank, block, size=None):
    with open(shared_memory.create(), "wb", buffering=0) as memory:
        memory.write(block + b"beyond the size")
        return snapshot_writing.write_part(
            folder, rank, memory.fileno(), len(block) if size is None else size
        )


def write(state_dir, site=None, step=7):
    folder = snapshot_writing.new_folder(state_dir, site, "81/1", sum(map(len, BLOCKS)))
    parts = tuple(write_part(folder, rank, block) for rank, block in enumerate(BLOCKS))
    return Manifest(
        folder=str(folder), identity=SCRIPT, world_size=3, step=step, boundary=(1, 2), finished=6, parts=parts
    )


def save(state_dir, site=None, step=7):
    manifest = write(state_dir, site, step)
    stored.publish(state_dir, manifest)
    return manifest


def delete(state_dir):
    stored.retire(state_dir, "")
    retention.prune(state_dir, [""], keep=0)


def load(state_dir):
    manifest, blocks = stored.read_manifest(state_dir), []
    for rank in range(manifest.world_size):
        descriptor, size = stored.read_part(state_dir, manifest, rank)
        with open(descriptor, "rb") as memory:
            blocks.append(memory.read())
        assert len(blocks[-1]) == size
    return blocks


def refusal(function, *arguments):
    descriptors = len(os.listdir("/proc/self/fd"))
    with pytest.raises(SnapshotError) as caught:
        function(*arguments)
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    return str(caught.value)


def test_a_snapshot_is_read_back_once_published_and_by_its_owner_alone(state_dir, site):
    manifest = write(state_dir, site)
    assert stored.read_manifest(state_dir) is None
    stored.publish(state_dir, manifest)
    assert stored.read_manifest(state_dir) == manifest
    assert load(state_dir) == BLOCKS

    folder = Path(manifest.folder)
    assert folder.is_relative_to(site or state_dir)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    files = [*folder.iterdir(), state_dir / stored.MANIFEST_NAME]
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}


def test_pruning_and_deleting_clear_this_state_directorys_folders_only(state_dir, site, tmp_path):
    save(tmp_path / "other", site)
    superseded, unfinished = save(state_dir, site), write(state_dir, site)
    latest = save(state_dir, site, step=9)
    retention.prune(state_dir, [""], keep=0)
    assert [os.path.exists(each.folder) for each in (superseded, unfinished, latest)] == [False, False, True]

    delete(state_dir)
    delete(state_dir)
    assert not os.path.exists(latest.folder)
    assert [path.name for path in state_dir.rglob("*")] == ["snapshots"]
    assert load(tmp_path / "other") == BLOCKS


def test_abandon_spares_a_published_folder(state_dir, site):
    published, unfinished = save(state_dir, site), write(state_dir, site)
    for manifest in (published, unfinished, unfinished):
        retention.abandon(Path(manifest.folder))
    assert not os.path.exists(unfinished.folder)
    assert load(state_dir) == BLOCKS


def test_a_moved_state_directory_keeps_its_snapshot(state_dir, site, tmp_path):
    save(state_dir, site)
    moved = state_dir.rename(tmp_path / "moved")
    assert load(moved) == BLOCKS
    delete(moved)
    assert list(tmp_path.rglob("rank-*")) == []


def test_a_copy_of_a_state_directory_leaves_the_original_alone(state_dir, site, tmp_path):
    save(state_dir, site)
    copy = shutil.copytree(state_dir, tmp_path / "copy", symlinks=True)
    assert load(copy) == BLOCKS
    save(copy, site)
    delete(copy)
    assert load(state_dir) == BLOCKS


def test_deleting_touches_nothing_else(state_dir, tmp_path):
    precious = tmp_path / "precious"
    precious.mkdir()
    (precious / "rank-0").write_text("mine")
    folder = Path(save(state_dir).folder)
    (folder / "notes").write_text("mine")
    (state_dir / "snapshots" / f"snapshot-1-{'0' * 16}").symlink_to(precious)
    (state_dir / stored.MANIFEST_NAME).write_text(json.dumps({"version": 1, "folder": str(precious)}))

    retention.abandon(precious)
    (state_dir / stored.MANIFEST_NAME).unlink()
    delete(state_dir)
    assert [path.name for path in folder.iterdir()] == ["notes"]
    assert (precious / "rank-0").read_text() == (folder / "notes").read_text() == "mine"


def test_an_incomplete_snapshot_does_not_replace_a_good_one(state_dir, site):
    good, newer = save(state_dir, site), write(state_dir, site, step=9)
    assert "each of 3 ranks" in refusal(stored.publish, state_dir, replace(newer, parts=newer.parts[:2]))
    Path(newer.folder, "rank-1").unlink()
    assert "rank-1 is missing" in refusal(stored.publish, state_dir, newer)
    assert stored.read_manifest(state_dir) == good
    assert load(state_dir) == BLOCKS


def test_failures_to_write_name_the_place(state_dir, tmp_path):
    assert "are free" in refusal(snapshot_writing.new_folder, state_dir, None, "1", 2**70)
    unmounted = str(tmp_path / "unmounted" / "site")
    assert unmounted in refusal(snapshot_writing.new_folder, state_dir, unmounted, "1", 1)
    folder = snapshot_writing.new_folder(state_dir, None, "1", 1)
    assert f"{folder}/rank-0: the data ends" in refusal(write_part, folder, 0, b"short", 100)
    assert [file.name for file in folder.iterdir()] == ["state-directory"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file.write_bytes(b"secoNd"), "checksum"),
        (lambda file: file.write_bytes(b"sec"), "3 bytes, not 6"),
        (lambda file: file.write_bytes(b"second!"), "7 bytes, not 6"),
        (lambda file: file.unlink(), "missing"),
        (lambda file: file.unlink() or os.mkfifo(file), "not a regular file"),
        (lambda file: file.chmod(0o620), "other users can write"),
    ],
)
def test_a_bad_part_is_refused_by_name(state_dir, damage, cause):
    file = Path(save(state_dir).folder, "rank-1")
    damage(file)
    message = refusal(load, state_dir)
    assert str(file) in message
    assert cause in message


def test_another_users_snapshot_is_refused(state_dir, mocker):
    manifest = save(state_dir)
    mocker.patch("os.geteuid", return_value=os.geteuid() + 1)
    assert "belongs to another user" in refusal(stored.read_manifest, state_dir)
    assert "belongs to another user" in refusal(stored.read_part, state_dir, manifest, 0)


def test_no_damage_to_the_manifest_goes_unnoticed(state_dir):
    save(state_dir)
    file = state_dir / stored.MANIFEST_NAME
    good = file.read_bytes().rstrip()
    # Without its first key, "version", the manifest still says the same.
    for position in range(good.index(b":"), len(good)):
        flips = (bytes([good[position] ^ bit]) + good[position + 1 :] for bit in (1, 128))
        for rest in (b"", *flips):
            file.unlink()
            file.touch(mode=0o600)
            with file.open("ab") as damaged:
                damaged.write(good[:position] + rest)
            assert str(file) in refusal(stored.read_manifest, state_dir)


def test_version_1_is_still_read(state_dir):
    manifest, file = save(state_dir), state_dir / stored.MANIFEST_NAME
    fields = json.loads(file.read_text()) | {"version": 1}
    del fields["checksum"], fields["time"], fields["is_wanted"], fields["launch"], fields["identity"]["code"]
    checksum = hashlib.sha256(json.dumps(fields, separators=(",", ":")).encode()).hexdigest()
    file.write_text(json.dumps(fields | {"checksum": checksum}))

    assert stored.read_manifest(state_dir) == replace(manifest, version=1)
    stored.check_fits(stored.read_manifest(state_dir), replace(SCRIPT, code="new"), 3)
    assert load(state_dir) == BLOCKS


def test_comments_and_layout_do_not_change_a_script_but_code_does(tmp_path):
    def identity(text):
        (tmp_path / "train.py").write_text(text)
        return identify(str(tmp_path / "train.py"), False)

    original = identity("def rate(): return max(0.1, 0)")
    assert original.is_same_script(identity('# Why\ndef rate():\n  "How"\n  return max(\n0.1,\n0,\n)\n'))
    assert not original.is_same_script(identity("def rate(): return max(0.2, 0)"))
    assert not identity("exec python a.py").is_same_script(identity("exec python b.py"))


def test_a_newer_format_is_not_called_damaged(state_dir):
    file = state_dir / stored.MANIFEST_NAME
    file.touch(mode=0o600)
    file.write_text('{"version": 4, "shards": []}')
    assert "format version 4" in refusal(stored.read_manifest, state_dir)


def test_only_the_same_script_and_world_size_fit(state_dir):
    manifest = write(state_dir)
    for same in (SCRIPT, Identity("renamed.py", "abc"), Identity("train.py", "")):
        stored.check_fits(manifest, same, 3)
    for identity, world_size, cause in [
        (Identity("train.py", "def"), 3, "another version of the script train.py"),
        (Identity("tune.py", "def"), 3, "train.py, not tune.py"),
        (Identity("tune.py", ""), 3, "train.py, not tune.py"),
        (SCRIPT, 4, "world size 3, and this job has 4"),
    ]:
        message = refusal(stored.check_fits, manifest, identity, world_size)
        assert manifest.folder in message
        assert cause in message


def test_a_script_is_known_by_its_content_and_never_imported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("recipes").mkdir()
    for name in ("__init__", "__main__", "train"):
        Path(f"recipes/{name}.py").write_text(f"# {name}")
    script = identify("recipes/train.py", False)
    assert script == identify(shutil.copy("recipes/train.py", tmp_path), False)
    assert script.checksum == identify("recipes.train", True).checksum
    assert identify("recipes", True).checksum not in ("", script.checksum)
    assert identify("bin/absent", False) == Identity("absent", "")
    assert "recipes" not in sys.modules
