"""Starts launchers on this machine, and ends what a failed test leaves of them."""

import pytest

from support.local_job import Launch, Training, site_settings
from support.training import SCRIPTS


@pytest.fixture
def launches():
    started = []
    yield started
    for each in started:
        each.kill()
        print(f"==> {each.process.args}\n{each.stdout}{each.stderr}")


@pytest.fixture
def launch(launches, tmp_path):
    def start(program, *arguments, directory=tmp_path, **options):
        launches.append(Launch(directory, program, *arguments, **options))
        return launches[-1]

    return start


@pytest.fixture
def train(launches, tmp_path):
    def start(features="", holds=(), script="train.py", nodes=3, nproc=1, spares=1, **options):
        launches.append(
            Training(tmp_path, SCRIPTS / script, features, holds, nodes, nproc, spares, **options)
        )
        return launches[-1]

    return start


@pytest.fixture
def replicated(train, tmp_path):
    def start(features, faults="", overhead="50%", nodes=2, settings=(), **options):
        env = site_settings(tmp_path, snapshots={"overhead": overhead}, **dict(settings))
        flags = ["--snapshot-every", "auto", *(["--transparent"] if "transparent" in features else [])]
        env |= {"TEST_FAULTS": faults}
        return train(features, script="replicated.py", nodes=nodes, options=flags, env=env, **options)

    return start
