"""What the local and the cluster tests share."""

import signal

import pytest

pytest.register_assert_rewrite("support")

from support.local_job import Launch  # noqa: E402
from support.references import kept_reference, reference_store, sources  # noqa: E402
from support.training import SCRIPTS, Results  # noqa: E402


def pytest_configure():
    # A shell's `&` and nohup leave these ignored, and every process of a test would inherit that.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else lambda *_: None)


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """The same script under plain torchrun, with no fault."""

    def run(features="", script="train.py", world_size=3, **variables):
        path = SCRIPTS / script

        def under_torchrun(directory):
            layout = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", world_size]
            env = Results(directory).environment(features) | variables
            torchrun = Launch(directory, "torchrun", *layout, path, env=env)
            try:
                assert torchrun.wait() == 0, torchrun.stderr
            finally:
                torchrun.kill()
                # For a run that hangs, and for NCCL, which warns on the standard output.
                print(f"==> {torchrun.process.args}\n{torchrun.stdout}{torchrun.stderr}")

        case = [script, features, world_size, sorted(variables.items())]
        packages = [*path.parent.glob("*.yaml"), *path.parent.glob("*/__init__.py")]
        files = sources(path, path.parent, SCRIPTS).union(*map(_with_neighbours, packages))
        return kept_reference(reference_store(tmp_path_factory), case, files, under_torchrun)

    return run


def _with_neighbours(path):
    """A package's modules import each other in ways that no pattern finds."""
    return {path, *path.parent.glob("*.py")}
