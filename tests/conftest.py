"""What the local and the cluster tests share."""

import functools

import pytest

pytest.register_assert_rewrite("support")

from support.local_job import Launch  # noqa: E402
from support.training import SCRIPTS, Results  # noqa: E402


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
