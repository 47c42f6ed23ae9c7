"""Starts launchers on this machine, and ends what a failed test leaves of them."""

import functools

import pytest

from support.local_job import Launch, Training
from support.training import SCRIPTS, Results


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


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """The same script under plain torchrun, with no fault."""

    @functools.cache
    def run(features="", script="train.py", world_size=3, **variables):
        results = Results(tmp_path_factory.mktemp("reference"))
        env = results.environment(features) | variables
        arguments = [
            "--standalone",
            "--local-addr",
            "127.0.0.1",
            "--nproc-per-node",
            world_size,
            SCRIPTS / script,
        ]
        torchrun = Launch(results.directory, "torchrun", *arguments, env=env)
        try:
            assert torchrun.wait() == 0, torchrun.stderr
        finally:
            torchrun.kill()
        return results

    return run
