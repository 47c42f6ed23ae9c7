"""A node is compared with the job's other nodes when it joins."""

import pytest

from support.formed_job import job_with
from torchpass_launcher.coordinator import health, membership
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.findings import Port
from torchpass_launcher.protocol.scheduler import SpareJob


def node(*rates, model="H100"):
    return p.Health(model=model, ports=tuple(Port(f"mlx5_{n}:1", rate) for n, rate in enumerate(rates)))


BOTH, FIRST, SECOND = node(400, 400), node(400, None), node(None, 400)
DRIVERLESS = p.Health(has_gpus=True, lacks_driver=True)


def launched(*reports):
    job = job_with(slots=len(reports) - 1)
    for each, report in zip(job.nodes.values(), reports, strict=True):
        health.take_report(job, each, report)
    health.review(job, at_launch=True)
    return job


def unfit(job):
    return {name: each.worst_finding.text for name, each in job.nodes.items() if each.worst_finding}


@pytest.mark.parametrize(
    ("reports", "expected"),
    [
        ([BOTH, BOTH, FIRST], {"n3": "port mlx5_1:1 is down, though it is up on other nodes"}),
        ([SECOND, BOTH], {"n1": "port mlx5_0:1 is down, though it is up on other nodes"}),
        ([BOTH, node(400), BOTH], {"n2": "port mlx5_1:1 is missing, though it is up on other nodes"}),
        ([node(), node(), DRIVERLESS], {"n3": "the GPU driver does not load, though it does on other nodes"}),
        ([FIRST, FIRST, FIRST], {}),
        ([FIRST, FIRST, BOTH], {}),
        ([FIRST, FIRST, SECOND], {}),
        ([BOTH, BOTH, node(400, None, model="A100")], {}),
        ([node(400, model=""), node(400, model=""), node(model="")], {}),
        ([DRIVERLESS, DRIVERLESS, node()], {}),
        ([FIRST], {}),
    ],
)
def test_only_a_node_that_has_less_than_most_others_is_unfit(reports, expected):
    assert unfit(launched(*reports)) == expected


def test_a_slow_port_is_only_named():
    job = launched(BOTH, BOTH, node(400, 200))
    (finding,) = job.nodes["n3"].health.findings
    assert (finding.text, unfit(job)) == ("port mlx5_1:1 runs at 200 Gb/s, and at 400 on other nodes", {})


def test_the_finding_outlasts_a_report_that_the_node_sent_before_it_knew():
    job = launched(BOTH, BOTH, FIRST)
    health.take_report(job, job.nodes["n3"], FIRST)
    assert list(unfit(job)) == ["n3"]


def test_a_spare_that_joins_later_is_compared_too():
    job = launched(BOTH, BOTH, BOTH)
    membership.join(job, p.Hello("n9", p.Contact("", 0, ""), health=FIRST, spare_job=SpareJob("812", "n9")))
    health.review(job)
    assert list(unfit(job)) == ["n9"]
