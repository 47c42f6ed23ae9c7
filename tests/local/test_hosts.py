"""One launcher on each host, started with torchrun's multi-host flags."""

import json
import signal
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from support.hosts import Network
from support.puppets import NOT_PROTECTED, PUPPET, STEPPER, Puppets, our_lines
from support.training import SCRIPTS, Results

ALIAS = ["10.0.0.1 a-ib"]


@pytest.fixture
def network(tmp_path):
    with closing(Network(tmp_path)) as network:
        yield network


@pytest.fixture
def start(launch, launches, network, tmp_path):
    def start(host, *arguments, env):
        command = host.command(tmp_path, "torchpass-run")
        env = env | {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
        return launch(*command, *arguments, env=env, name=f"launcher{len(launches)}")

    return start


def static(node_rank, address="10.0.0.1", nodes=2):
    return ["--nnodes", nodes, "--node-rank", node_rank, "--master-addr", address, "--master-port", 29500]


def c10d(endpoint, nodes=2):
    return ["--nnodes", nodes, "--rdzv-backend", "c10d", "--rdzv-endpoint", endpoint, "--rdzv-id", "demo"]


def wait_for_spare(job):
    job.wait_for(
        lambda: job.events("spare_joined") or any(event["spares"] for event in job.events("job_started")),
        "the spare",
    )


def torchpass_on(host, job, *arguments):
    command = [*map(str, host.command(job.directory, "torchpass")), *arguments]
    return subprocess.run(command, env=job.env, capture_output=True, text=True)


def test_a_move_between_hosts_with_no_dns_is_exact_and_crosses_the_configured_interface(
    network, start, reference, tmp_path
):
    (tmp_path / "site.yaml").write_text("transfer: {interface: ib0}")
    hosts = [network.add(name, infiniband=True) for name in "abc"]
    results = Results(tmp_path)
    env = results.environment("range", holds=[5]) | {"TORCHPASS_CONFIG": "site.yaml"}
    # The spare comes first and the endpoint's host last. The node ranks decide, not the order.
    jobs = [start(hosts[rank], *static(rank), SCRIPTS / "own_loop.py", env=env) for rank in (2, 1, 0)]
    first = jobs[-1]
    wait_for_spare(first)
    first.wait_for(lambda: results.is_held(0, 2), "the ranks to be held")

    migrate = torchpass_on(hosts[1], first, "migrate", "a", "--job", "port-29500")
    results.let_go(0)

    assert migrate.returncode == 0, migrate.stderr
    assert [job.wait() for job in jobs] == [0, 0, 0]
    assert [[host for host, _ in results.processes(rank)] for rank in (0, 1)] == [["a", "c"], ["b"]]
    results.assert_identical_to(reference("range", "own_loop.py", 2))
    (moved,) = first.events("move_finished")
    assert (moved["interface"], moved["rung"]) == ("ib0", "live_swap")
    assert moved["bytes"] > 0 < moved["bytes_per_second"]
    assert " over ib0 at " in migrate.stdout
    assert not any("errno" in line.lower() for job in jobs for line in our_lines(job.stderr))


@pytest.mark.skipif(not Path("/proc/net/if_inet6").exists(), reason="needs IPv6")
def test_on_ipv6_only_hosts_with_an_alias_as_endpoint_one_coordinator_starts_and_extra_hosts_are_parked(
    network, start, tmp_path
):
    hosts = [network.add(name, families=(6,), knows=["fd00::1 a-ib"]) for name in "abc"]
    ranks = Puppets(tmp_path, 2)
    # Two launchers on the endpoint's host race to found the job.
    jobs = [start(hosts[number], *c10d("a-ib"), PUPPET, env=ranks.env) for number in (2, 0, 0)]
    wait_for_spare(jobs[0])
    ranks.order(
        "import torch.distributed as dist; dist.init_process_group('gloo'); dist.barrier(); "
        "dist.destroy_process_group()"
    )

    assert [job.wait() for job in jobs] == [0, 0, 0]
    assert ranks.variable("WORLD_SIZE") == [["2"], ["2"]]
    claims = [json.loads(path.read_text()) for path in tmp_path.glob(".torchpass/demo/runs/*/coordinator.*")]
    assert len({claim["node"] for claim in claims}) == len(jobs[0].events("job_started")) == 1
    said = [line for job in jobs for line in our_lines(job.stderr) if "error" in line or "warning" in line]
    assert set(said) == {NOT_PROTECTED}


@pytest.mark.long
def test_the_endpoints_host_can_leave_and_come_back_as_a_spare(network, start, tmp_path):
    hosts = [network.add(name, knows=ALIAS) for name in "abc"]
    ranks = Puppets(tmp_path, 2)

    def join(rank):
        return start(hosts[rank], *static(rank, "a-ib"), "--shutdown-timeout", 600, STEPPER, env=ranks.env)

    a, b, c = map(join, range(3))
    wait_for_spare(a)
    a.wait_for(lambda: a.events("protected"), "the loop")

    a.process.send_signal(signal.SIGTERM)
    assert a.wait() == 0
    joined = len(b.events("spare_joined"))
    again = join(0)
    again.wait_for(lambda: len(b.events("spare_joined")) > joined, "the host to come back")
    (tmp_path / "go0").touch()

    assert [job.wait() for job in (b, c, again)] == [0, 0, 0]
    assert [(event["node"], event["to"]) for event in b.events("move_finished")] == [("a", "c")]
    assert ranks.variable("MASTER_ADDR") == [["a-ib", "10.0.0.3"], ["a-ib"]]


def test_the_same_command_runs_again_and_an_abnormal_end_never_exits_0_on_any_host(network, start, tmp_path):
    hosts = [network.add(name) for name in "ab"]
    ranks = Puppets(tmp_path, 2)

    failed = [start(host, *c10d("10.0.0.1:29400"), PUPPET, env=ranks.env) for host in hosts]
    failed[0].wait_for(lambda: ranks.all_have("start"), "the ranks")
    ranks.order("sys.exit(3)", [1])
    assert [job.wait() for job in failed] == [1, 1]
    ranks.order()
    finished = [start(host, *c10d("10.0.0.1:29400"), PUPPET, env=ranks.env) for host in reversed(hosts)]

    assert [job.wait() for job in finished] == [0, 0]
    for job in failed:
        (line,) = (line for line in our_lines(job.stderr) if line != NOT_PROTECTED)
        assert line.startswith("torchpass: error: the script failed: rank 1 exited with status 3 on ")
    assert [event["status"] for event in failed[0].events("job_ended")] == [1, 0]
    assert ranks.variable("TORCHPASS_REPLACEMENT") == [[None, None]] * 2


def test_a_repeated_node_rank_is_refused_on_both_hosts(network, start, tmp_path):
    ranks = Puppets(tmp_path, 2).order()

    jobs = [start(network.add(name), *static(0), PUPPET, env=ranks.env) for name in "ab"]

    assert [job.wait() for job in jobs] == [2, 2]
    for job in jobs:
        (line,) = job.stderr.splitlines()
        assert "were all given --node-rank 0" in line
    assert ranks.all_notes("start") == [[], []]


def test_a_second_job_with_the_same_endpoint_never_joins_the_first(network, start, tmp_path):
    host = network.add("a")
    ours, theirs = Puppets(tmp_path, 2), Puppets(tmp_path / "theirs", 2).order()
    first = [start(host, *static(rank, "localhost"), PUPPET, env=ours.env) for rank in (0, 1)]
    first[0].wait_for(lambda: ours.all_have("start"), "the first job")

    second = start(host, *static(0, "localhost"), PUPPET, env=theirs.env)

    assert second.wait() == 2
    (line,) = second.stderr.splitlines()
    assert line.endswith("Give each host its own, and each job its own --master-port.")
    ours.order()
    assert [job.wait() for job in first] == [0, 0]


@pytest.mark.parametrize(
    "flags", [["--master-port", 29500], ["--rdzv-backend", "c10d", "--rdzv-endpoint", "localhost"]]
)
@pytest.mark.long
def test_two_jobs_share_a_host_on_which_the_default_ports_are_taken(network, start, launch, tmp_path, flags):
    host = network.add("a")
    occupy = (
        "import signal, socket; _ = [socket.create_server(('', p)) for p in (29400, 29500)]; print(flush=1)"
    )
    occupant = launch(*host.command(tmp_path, "python"), "-c", f"{occupy}; signal.pause()", name="occupant")
    occupant.wait_for(lambda: occupant.stdout, "the ports to be taken")
    short, long = Puppets(tmp_path / "short", 1), Puppets(tmp_path / "long", 1)
    jobs = [start(host, *flags, PUPPET, env=ranks.env) for ranks in (short, long)]
    jobs[0].wait_for(lambda: short.all_have("start") and long.all_have("start"), "both jobs")
    use_store = (
        "import torch.distributed as d; note('store', count=next(d.rendezvous('env://'))[0].add('n', 1))"
    )

    for job, ranks in zip(jobs, (short, long), strict=True):
        ranks.order(use_store)
        assert job.wait() == 0
        assert [note["count"] for note in ranks.notes(0, "store")] == [1]
