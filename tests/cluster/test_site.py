"""What a site sees of a job and gives it: the Comment, published node states, and a range of ports."""

import re

import pytest

from support.slurm_training import SlurmTraining
from support.waiting import wait_until

pytestmark = pytest.mark.nodes(3)


def wait_for_comment(job, text):
    __tracebackhide__ = True
    squeue = ["squeue", "--noheader", f"--jobs={job.id}", "--format=%k"]
    job.wait_for(lambda: job.cluster.run(squeue).stdout == f"{text}\n", f"the comment {text!r}")


def listening(cluster, node):
    """Each port on which the job listens, with its process."""
    lines = cluster.run(["ss", "--no-header", "--listening", "--tcp", "--numeric", "--processes"], node=node)
    found = re.findall(r":(\d+) .*pid=(\d+)", lines.stdout)
    return [(int(port), cluster.process(node, int(pid))) for port, pid in found]


def test_a_job_shows_its_idle_nodes_reads_the_sites_file_and_keeps_to_its_ports(cluster, light_reference):
    published = cluster.directory / "nodes.json"
    publish = ["torchpass", "site", "publish"]
    cluster.write_system_config(
        f"slurm: {{node_state_file: {published}, node_state_max_age: 1h}}\n"
        f"network: {{port_range: 20000-20009}}"
    )
    cluster.run(publish, user="root")
    counting = cluster.write(
        "bin/sinfo", '#!/bin/sh\necho >>polls\nexec /usr/bin/sinfo "$@"', executable=True
    )
    polls = cluster.home / "polls"
    batch_script = f"PATH={counting.parent}:$PATH torchpass-run --spares 1 --master-port 29500 $SCRIPT"
    job = SlurmTraining(cluster, batch_script, "--comment=sweep 7 | $(lr)", holds=[3])

    job.wait_until_held()
    wait_for_comment(job, "sweep 7 | $(lr); torchpass: spares=n3 vacated=none")
    workers = [job.worker(0), job.worker(1)]  # gloo and srun choose their own ports.
    ours = [
        (node, 20000 <= port <= 20009)
        for node in cluster.nodes
        for port, process in listening(cluster, node)
        if process not in workers and "srun" not in process.cmdline[0]
    ]
    assert ours == [("n1", True)] * 3 + [("n2", True), ("n3", True)]  # n1 has the launcher and the store too.

    cluster.drain("n1", "fan swap")
    job.move_by(lambda: cluster.run(publish, user="root"))
    wait_for_comment(job, "sweep 7 | $(lr); torchpass: spares=none vacated=n1")
    assert not polls.exists()

    published.unlink()
    cluster.resume("n1")
    wait_for_comment(job, "sweep 7 | $(lr); torchpass: spares=n1 vacated=none")
    assert polls.exists()
    assert job.finish() == "COMPLETED"

    assert job.moves() == [("n1", "n3", "drain", "live_swap")]
    assert 'torchpass: n1 is draining ("fan swap"): preparing n3 to take rank 0' in job.lines()
    assert len([line for line in job.warnings() if f"{published} is of no use" in line]) == 1
    assert "pyslurm is not installed" in job.events("node_state_source")[-1]["reason"]
    job.results.assert_identical_to(light_reference)


@pytest.mark.long
def test_a_job_trains_on_without_the_controller_and_then_sees_a_drain(cluster, light_reference):
    job = SlurmTraining(cluster, holds=[2, 5])
    job.wait_until_held()

    with cluster.controller_down():
        wait_until(lambda: job.events("drain_watching_off"), "a poll to fail")
        job.let_go()
        wait_until(lambda: job.results.is_held(1, 2), "the ranks to train on")
    job.drain("n2")
    job.wait_for_event("node_released", node="n2")
    wait_for_comment(job, "torchpass: spares=none vacated=none")
    assert job.finish() == "COMPLETED"

    assert job.moves() == [("n2", "n3", "drain", "live_swap")]
    job.results.assert_identical_to(light_reference)
