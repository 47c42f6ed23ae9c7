"""Stores snapshots and a job's record as a given commit writes them, for test_stored.py to read.

    PYTHONPATH=tests .venv/bin/python -m stored.make COMMIT

Run it for each release, and commit the new folder in `releases`. The tests find it there. Never edit a
file in `scripts`: add a script and a line in cases.py, and run this again, which adds only the new case.
The jobs run in /tmp/stored, which must not exist, because snapshots and records hold paths.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from stored.cases import CASES, STEP, STORED, start
from support import local_job
from support.agents import kill_agents
from support.local_job import Training
from torchpass_launcher.errors import OUT_OF_HARDWARE

REPOSITORY = STORED.parents[1]
WORK = Path("/tmp/stored")
CHECKOUT = WORK / "checkout"
INSTALLED = Path(find_spec("torch").origin).parents[1]
# A transparent snapshot names some of torch's files, so the jobs import torch through this link.
PACKAGES = WORK / "site-packages"
ENVIRONMENT = {"PYTHONPATH": f"{CHECKOUT}:{CHECKOUT / 'launcher'}:{PACKAGES}"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commit", help="a commit or a tag, which also names the folder")
    commit = parser.parse_args().commit
    target = STORED / "releases" / commit
    cases = {name: case for name, case in CASES.items() if not (target / f"{name}.tar.xz").exists()}
    if not cases:
        parser.error(f"{target} has every case already")
    WORK.mkdir(mode=0o700)
    try:
        check_out(commit)
        PACKAGES.symlink_to(INSTALLED)
        made = WORK / "made"
        for name, case in cases.items():
            store_snapshot(case, WORK / name, made / name)
        if not target.exists():
            store_record(WORK / "record", made / "record")
        versions = {"python": "{}.{}".format(*sys.version_info), "torch": version("torch")}
        (made / "versions.json").write_text(json.dumps(versions) + "\n")
        check_for_local_paths(made)
        for name in cases:
            compress(made / name)
        shutil.copytree(made, target, dirs_exist_ok=True)
    finally:
        shutil.rmtree(WORK)


def check_out(commit):
    CHECKOUT.mkdir()
    archive = subprocess.check_output(["git", "archive", commit], cwd=REPOSITORY)
    subprocess.run(["tar", "-x"], input=archive, cwd=CHECKOUT, check=True)
    find = [sys.executable, "-c", "import torchpass_launcher; print(torchpass_launcher.__file__)"]
    found = subprocess.check_output(find, cwd=WORK, env=os.environ | ENVIRONMENT, text=True)
    assert Path(found).is_relative_to(CHECKOUT), f"the launcher comes from {found}"
    # The installed commands call today's modules, which that commit may not have.
    local_job.BIN = WORK / "bin"
    local_job.BIN.mkdir()
    for name, module in re.findall(r'(?m)^(\S+) = "(\S+):main"', (CHECKOUT / "pyproject.toml").read_text()):
        command = local_job.BIN / name
        command.write_text(f"#!{sys.executable}\nfrom {module} import main\nraise SystemExit(main())\n")
        command.chmod(0o755)


@contextmanager
def running(job):
    try:
        yield job
    finally:
        job.kill()
        print(f"==> {job.directory.name}\n{job.stderr}", flush=True)


def store_snapshot(case, directory, target):
    """The job loses a node and has no spare, so it writes its snapshot to disk."""
    with running(start(case, directory, holds=[STEP], env=ENVIRONMENT)) as job:
        job.wait_until_held()
        kill_agents(job, "n2")
        job.let_go()
        assert job.wait() == OUT_OF_HARDWARE
    assert [event["step"] for event in job.events("snapshot_stored")] == [STEP]
    libraries = {
        note["who"]["library"] for rank in job.results.ranks for note in job.results.notes(rank, "step")
    }
    assert libraries == {str(CHECKOUT / "torchpass_hpc" / "__init__.py")}, f"the workers ran {libraries}"
    shutil.copytree(job.state_dir / "snapshots", target / "snapshots")
    for name in ("snapshot.json", "events.jsonl", "progress.jsonl", "status.json"):
        shutil.copy(job.state_dir / name, target)


def store_record(directory, target):
    """Of a job with a move and a killed worker, together with what the commit's own commands make of it."""
    script = CHECKOUT / "tests" / "scripts" / "train.py"
    env = ENVIRONMENT | {"TEST_FAULTS": "0:10:forward:SIGKILL"}
    with running(Training(directory, script, "", [3], 2, 1, 1, env=env)) as job:
        job.migrate("n2").check_returncode()
        assert job.wait() == 0
    assert len(job.events("move_finished")) == len(job.events("recovery_finished")) == 1
    target.mkdir()
    for name in ("events.jsonl", "progress.jsonl", "status.json"):
        shutil.copy(job.state_dir / name, target)
    for command in ("report", "status"):
        printed = job.torchpass(command, target, "--json")
        printed.check_returncode()
        output = json.loads(printed.stdout.replace(str(target), "STATE_DIR"))
        (target / f"expected-{command}.json").write_text(json.dumps(output, indent=1) + "\n")


def check_for_local_paths(folder):
    for file in filter(Path.is_file, folder.rglob("*")):
        for path in (REPOSITORY, INSTALLED, Path.home(), Path(sys.prefix)):
            assert os.fsencode(f"{path}/") not in file.read_bytes(), f"{file} names {path}"


def compress(folder):
    """The archive also keeps the files' modes, which git would not. `--resume` checks them."""

    def without_owner(member):
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        return member

    with tarfile.open(f"{folder}.tar.xz", "w:xz") as archive:
        archive.add(folder, ".", filter=without_owner)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
