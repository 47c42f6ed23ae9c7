"""Has each test leave its rungs and figures for the result file, and its job's logs if it fails."""

import json
import signal
import time
from contextlib import suppress

import psutil
import pytest

pytest.register_assert_rewrite("gpu.jobs")

from gpu.jobs import changes  # noqa: E402
from local.conftest import launch, launches, train  # noqa: E402, F401
from support.local_job import Training  # noqa: E402


@pytest.fixture
def record(request):
    def add(**details):
        request.node.user_properties += [(name, json.dumps(value)) for name, value in details.items()]

    return add


@pytest.fixture(autouse=True)
def describe_jobs(launches, record):  # noqa: F811
    yield
    for job in (each for each in launches if isinstance(each, Training)):
        record(ranks=job.world_size, rungs=[event["rung"] for event in changes(job)])
        if job.process.poll() is None:
            _have_stacks_printed(job)
        for log in sorted(job.directory.glob(".torchpass/*/*.log")):
            print(f"==> {log.name}\n{log.read_text(errors='replace')}")


def _have_stacks_printed(job):
    """The script prints its threads' stacks at this signal, and all other processes ignore it."""
    for process in job.descendants():
        with suppress(psutil.Error):
            process.send_signal(signal.SIGURG)
    time.sleep(1)
