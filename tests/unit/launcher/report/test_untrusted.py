"""Root reads a user's record: it follows no link out of it, and nothing in it can stop or mislead root."""

import json
import os
import pwd
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from support.records import EPOCH, Written, eventful, publish_status
from torchpass_launcher.protocol.messages import Outcome
from torchpass_launcher.protocol.status import FailureCost
from torchpass_launcher.report import untrusted
from torchpass_launcher.report.record import Record
from torchpass_launcher.report.summary import TARGET, Assumptions, overview_of, summarise
from torchpass_launcher.report.views import page, terminal
from torchpass_launcher.statedir.run_dir import RunDir

SECRET = "for root's eyes"
TORCHPASS = [sys.executable, "-c", "from torchpass_launcher.cli.main import main; main()"]
FLEET = (["jobs"], ["jobs", "--node", "n2"], ["report", "--since", "2020-01-01"])


@pytest.fixture
def private(tmp_path):
    """A sound record that is not the user's, and would be read if a link to it were followed."""
    record = Written(tmp_path / "private/.torchpass/811")
    record.start(0)
    record.event(1, "node_lost", SECRET, node=SECRET, ranks=[9])
    record.steps(1, 31336, 31337)
    publish_status(record.path, coordinator=SECRET, step=31337)
    return record.path


def assert_only_the_sound_job_is_read(site, as_root, error):
    site.run("812", "bob")
    for command in FLEET:
        found = json.loads(printed := as_root(*command, "--json"))
        assert [job["job"] for job in found["jobs"] if job["state"]] == ["812"]
        assert error in found["problems"][0] and SECRET not in printed
    for command in ("status", "report"):
        for job in ("811", site.home("ann") / ".torchpass/811"):
            assert error in as_root(command, job, status=2)


def replace_with(kind, path, private):
    path.unlink(missing_ok=True)
    match kind:
        case "link":
            path.symlink_to(private / path.name)
        case "hard link":
            os.link(private / path.name, path)
        case "FIFO":
            os.mkfifo(path)
        case "directory":
            path.mkdir()
        case "huge":
            path.touch()
            os.truncate(path, 2**40)
        case "noise":
            path.write_bytes(b"\n" * 20_000)


KINDS = {
    "link": "it is a link",
    "FIFO": "not a regular file",
    "directory": "not a regular file",
    "huge": "it is larger than",
    "noise": "of its lines are damaged",
}


@pytest.mark.parametrize("name", ["events.jsonl", "progress.jsonl"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_is_no_record_is_refused_by_name(site, as_root, private, name, kind):
    replace_with(kind, site.run("811", "ann").path / name, private)
    assert_only_the_sound_job_is_read(site, as_root, KINDS[kind])


@pytest.mark.parametrize("name", ["events.jsonl", "progress.jsonl"])
def test_a_hard_link_to_another_users_file_is_refused(site, as_root, private, name):
    replace_with("hard link", (record := site.run("811", "ann")).path / name, private)
    assert "a hard link to another user's file" in as_root("status", record.path, status=2)
    assert SECRET not in "".join(as_root(*command, "--json") for command in FLEET)


@pytest.mark.parametrize("kind", [*KINDS, "hard link"])
def test_such_a_status_file_is_passed_over(site, as_root, private, kind):
    replace_with(kind, site.run("811", "ann").path / "status.json", private)
    assert json.loads(as_root("status", "811", "--json"))["coordinator"] is None


@pytest.mark.parametrize("link", [".torchpass", ".torchpass/811"])
def test_a_link_anywhere_in_the_path_leads_only_to_the_users_own(site, as_root, private, link, monkeypatch):
    (path := site.home("ann") / link).parent.mkdir(exist_ok=True)
    path.symlink_to(os.path.relpath(private.parents[1] / link, path.parent))
    site.list("811", "ann")
    assert_only_the_sound_job_is_read(site, as_root, "leads to what is not theirs")
    monkeypatch.chdir(site.home("ann"))
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    assert "no job of yours" in as_root("status", status=2)

    shutil.move(private.parents[1], own := site.home("ann") / "scratch")
    path.unlink()
    path.symlink_to(own / link)
    assert json.loads(as_root("status", "811", "--json"))["step"] == 31337


def test_neither_a_users_list_nor_a_working_directory_passes_off_anothers_record(site, as_root, private):
    (site.links("ann") / "811").symlink_to(private)
    (site.links("ann") / "812").symlink_to("812")
    site.list("811", "ann")
    assert "leads to what is not theirs" in as_root("status", "811", status=2)
    assert "in a circle" in as_root("status", "812", status=2)
    site.list("811", "bob")
    site.rows[:] = [[*site.rows[1][:-1], str(private.parents[1])]]
    assert "does not belong to the job's owner" in as_root("status", "811", status=2)


def test_a_link_cannot_make_root_act_as_another_user(site):
    (bobs := site.run("812", "bob").path / "runs").mkdir()
    (anns := site.run("811", "ann").path / "runs").symlink_to(bobs)
    site.hand_over()
    assert untrusted.writer_of(anns.parent) == anns.lstat().st_uid != bobs.stat().st_uid


@pytest.fixture
def open_directory():
    """One that any user can enter, unlike pytest's."""
    if os.geteuid():
        pytest.skip("only root can give files to other users")
    with tempfile.TemporaryDirectory() as path:
        os.chmod(path, 0o755)
        yield Path(path)


@pytest.mark.parametrize(
    "command", [["migrate", "n2", "--job"], ["stacks"], ["snapshot"]], ids=lambda c: c[0]
)
def test_root_asks_a_users_job_with_only_that_users_rights(open_directory, command):
    roots, users = (RunDir(Written(open_directory / name).path, "key") for name in ("private", "811"))
    for run, reason in ((roots, SECRET), (users, "as the user has it")):
        run.create()
        run.conclude(Outcome(0, reason))
    for path in (users.state_dir, *users.state_dir.rglob("*")):
        os.chown(path, pwd.getpwnam("nobody").pw_uid, -1)

    def ask(run):
        done = subprocess.run(
            [*TORCHPASS, *command, run.state_dir], capture_output=True, text=True, timeout=60
        )
        assert done.returncode and "Traceback" not in done.stderr
        return done.stderr

    assert SECRET in ask(roots) and "as the user has it" in ask(users)
    shutil.rmtree(users.path)
    users.path.symlink_to(roots.path)
    assert "has not started, or belongs to another user" in ask(users)


def test_a_link_in_a_runs_folder_is_not_followed(tmp_path):
    other, run = RunDir(tmp_path, "other"), RunDir(tmp_path, "key")
    other.create(), run.create()
    replace_with("link", run.path / "secret", other.path)
    assert other.secret() and run.secret() is None


def test_long_lines_are_skipped_and_long_texts_cut(site, as_root):
    record = site.run("811", "ann")
    record.event(1, "node_lost", "x" * 10**7, node="n2")
    record.end(10, 1, "\x1b]0;title\x07" * 10**5)
    shown = as_root("report", "811")
    assert "Passed over 1 damaged line" in shown and len(shown) < 5000 and "\x1b" not in shown


def test_a_filesystem_that_hangs_holds_up_only_its_own_job(site, as_root, mocker):
    site.run("811", "ann")
    site.run("812", "bob")
    is_over, real_open = threading.Event(), untrusted._open
    mocker.patch.object(untrusted, "DEADLINE", 2)
    mocker.patch.object(
        untrusted, "_open", lambda name, *rest: (name != "811" or is_over.wait()) and real_open(name, *rest)
    )
    found = json.loads(as_root("jobs", "--json"))
    is_over.set()
    assert [job["state"] for job in found["jobs"]] == [None, "training"]
    assert found["problems"] == ["job 811: cannot read its record: no answer in 2 s."]


def test_a_root_that_may_not_override_modes_reads_as_the_owner(site):
    """As on an NFS mount with root_squash."""
    record = site.run("811", "ann")
    site.hand_over()
    for path in (site.home("ann"), record.path, *record.path.iterdir()):
        path.chmod(0o700)
    squashed = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    assert subprocess.run([*squashed, "ls", record.path], capture_output=True).returncode
    status = [*TORCHPASS, "status", "--json"]
    assert json.loads(subprocess.check_output([*squashed, *status, record.path]))["step"] == 4120


def variants(value):
    """Copies in which one number or text is as awkward as its type allows."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(1, len(value))):
            for variant in variants(value[key]):
                (copy := value.copy())[key] = variant
                yield copy
        yield type(value)()
    elif isinstance(value, str):
        yield from ("", "\0\x1b[2J\udcff[/]")
    elif not isinstance(value, bool):
        yield from (0, -(10**11), 10**11, 10**15, 10**400, 1e-320, float("nan"))


def show_all(state_dir, on_terminal):
    record = Record(state_dir)
    summary = summarise([record], Assumptions(), TARGET)
    page._render(summary, [record])
    shown = terminal.render(summary, 200), terminal.render_status(overview_of(record), EPOCH)
    if on_terminal:
        with (console := terminal.open_console()).capture() as captured:
            console.print(*shown)
        assert captured.get().replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "name", ["status.json", "progress.jsonl", pytest.param("events.jsonl", marks=pytest.mark.long)]
)
def test_no_value_breaks_a_view(tmp_path, name):
    record = eventful(tmp_path / "811")
    if name == "status.json":
        record.start(500)
        publish_status(record.path, failure_cost=FailureCost(3, 13.2, 6), protection_share=0.01)
    entries = [json.loads(line) for line in (record.path / name).read_text().splitlines()]
    for number, entry in enumerate(entries):
        for variant in variants(entry):
            if variant.get("version") == entry["version"]:
                lines = map(json.dumps, [*entries[:number], variant, *entries[number + 1 :]])
                (record.path / name).write_text("\n".join(lines) + "\n")
                show_all(record.path, on_terminal="\\u001b" in json.dumps(variant))
