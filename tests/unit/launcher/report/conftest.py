"""A site with users of its own, whose homes are in the test's directory."""

import os
import pwd

import pytest

from support.records import Written, publish_status, torchpass
from torchpass_launcher.scheduler import listing

USERS = {"ann": 61001, "bob": 61002}


class Site:
    def __init__(self, directory):
        self.directory = directory
        self.rows = []
        """What squeue lists."""

    def home(self, user):
        (path := self.directory / user).mkdir(exist_ok=True)
        return path

    def links(self, user):
        (path := self.home(user) / ".local/state/torchpass/jobs").mkdir(parents=True, exist_ok=True)
        return path

    def list(self, job, user, nodes="n[1-3]", batch_host="n1", name="train", comment="(null)"):
        row = [job, str(USERS[user]), "vision", "gpu", nodes, batch_host, name, comment, str(self.home(user))]
        self.rows.append(row)

    def run(self, job, user, view=None, **listed):
        """A job that is training, with its record in the default place."""
        record = Written(self.home(user) / ".torchpass" / job)
        record.start(0)
        publish_status(record.path, view)
        self.list(job, user, **listed)
        return record

    def squeue(self, command, columns, is_of_others=False):
        wanted = [word.removeprefix("--jobs=") for word in command if word.startswith("--jobs=")]
        return [row for row in self.rows if row[0] in wanted or not wanted]

    def hand_over(self):
        """Gives each user all that is in their home, but for files with a second name."""
        for user, uid in USERS.items():
            for parent, folders, files in os.walk(self.home(user)):
                os.chown(parent, uid, uid)
                for path in (os.path.join(parent, name) for name in folders + files):
                    if os.lstat(path).st_nlink == 1:
                        os.lchown(path, uid, uid)


@pytest.fixture
def site(tmp_path, mocker, monkeypatch):
    if os.geteuid():
        pytest.skip("only root can give files to other users")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))
    made = Site(tmp_path)
    entries = {
        uid: pwd.struct_passwd((name, "x", uid, uid, "", str(made.home(name)), ""))
        for name, uid in USERS.items()
    }
    mocker.patch.object(pwd, "getpwall", return_value=list(entries.values()))
    mocker.patch.object(pwd, "getpwuid", entries.__getitem__)
    mocker.patch.object(pwd, "getpwnam", {each.pw_name: each for each in entries.values()}.__getitem__)
    made.sacct = mocker.patch.object(listing.commands, "run", return_value="")
    return made


@pytest.fixture
def as_root(site, capsys):
    def run(*arguments, status=0):
        site.hand_over()
        return torchpass(capsys, *arguments, status=status, squeue=site.squeue)

    return run
