"""Gives each test here a Slurm cluster of its own, or skips it where none can run.

TORCHPASS_TEST_SLURM_CONF adds settings, with spaces between them, to every cluster's slurm.conf.
"""

import os
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.slurm_cluster import Cluster, why_unavailable
from support.training import SNAPSHOT_EVERY

HERE = Path(__file__).parent
CLUSTERS = pytest.StashKey[list]()


@pytest.fixture
def make_cluster(request, tmp_path_factory):
    """Starts a cluster from `Cluster`'s keyword arguments, and stops it when the test ends."""
    with ExitStack() as running:

        def start(conf="", **options):
            options["conf"] = "\n".join([conf, *os.environ.get("TORCHPASS_TEST_SLURM_CONF", "").split()])
            cluster = running.enter_context(Cluster(tmp_path_factory.mktemp("cluster"), **options))
            cluster.variables = SNAPSHOT_EVERY
            request.node.stash.setdefault(CLUSTERS, []).append(cluster)
            return cluster

        yield start


@pytest.fixture
def cluster(request, make_cluster):
    size = request.node.get_closest_marker("nodes")
    lines = [line for marker in request.node.iter_markers("slurm_conf") for line in marker.args]
    return make_cluster(nodes=size.args[0] if size else 5, conf="\n".join(lines))


@pytest.fixture
def light_reference(reference):
    """Plain torchrun's results for what `SlurmTraining` runs by default."""
    return reference("range", "own_loop.py", world_size=2)


def pytest_configure(config):
    config.addinivalue_line("markers", "nodes(count): the size of the test's cluster; 5 by default")
    config.addinivalue_line("markers", "slurm_conf(*lines): more lines for the cluster's slurm.conf")
    config.addinivalue_line("markers", "optional: may skip under TORCHPASS_REQUIRE_CLUSTER=1")


@pytest.hookimpl(tryfirst=True)  # before -m selects by marker
def pytest_collection_modifyitems(items):
    for item in items:
        if HERE in item.path.parents:
            item.add_marker(pytest.mark.cluster)
            item.add_marker(pytest.mark.xdist_group("cluster"))
            if reason := why_unavailable():
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if not item.get_closest_marker("optional") or why_unavailable():
        forbid_skip(report)
    if report.failed:
        for cluster in item.stash.get(CLUSTERS, []):
            report.sections.append((f"Logs of {cluster.directory.name}", cluster.logs()))
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    forbid_skip(report)
    return report


def forbid_skip(report):
    required = os.environ.get("TORCHPASS_REQUIRE_CLUSTER") == "1"
    if required and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"TORCHPASS_REQUIRE_CLUSTER=1 forbids skipping. {report.longrepr[2]}"
