"""These tests run in an environment of their own: `make test-frameworks`."""

import pytest

from frameworks.cases import ENVIRONMENT, HERE, reference_of
from support.local_job import Training
from support.references import reference_store
from support.slurm_cluster import Cluster, why_unavailable
from support.training import SNAPSHOT_EVERY


@pytest.hookimpl(tryfirst=True)  # before -m selects by marker
def pytest_collection_modifyitems(items):
    for item in items:
        if HERE in item.path.parents:
            item.add_marker(pytest.mark.frameworks)
            item.add_marker(pytest.mark.timeout(900))
            if "cluster" in item.fixturenames:
                item.add_marker(pytest.mark.cluster)


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """A case under plain torchrun."""
    return lambda case: reference_of(case, reference_store(tmp_path_factory))


@pytest.fixture
def train(tmp_path):
    """Starts a case under `torchpass-run`, with one spare."""
    jobs = []

    def start(case, holds, spares=1, options=(), **variables):
        layout = (case.nodes, case.nproc, spares)
        env = ENVIRONMENT | variables
        jobs.append(Training(tmp_path, case.script, case.features, holds, *layout, options, env))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()
        print(f"==> {job.process.args}\n{job.stdout}{job.stderr}")


@pytest.fixture
def cluster(request, tmp_path_factory):
    """Of three nodes, or as many as an indirect parameter says."""
    if reason := why_unavailable():
        pytest.skip(reason)
    with Cluster(tmp_path_factory.mktemp("cluster"), nodes=getattr(request, "param", 3)) as running:
        running.variables = SNAPSHOT_EVERY
        yield running
        print(running.logs())
