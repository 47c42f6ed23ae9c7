"""How a job ends when its ranks do not all end alike."""

from textwrap import dedent

import pytest

from support.puppets import PUPPET, Puppets, our_lines

JOIN = "import torchpass_hpc, torch, torch.distributed as dist; dist.init_process_group('gloo')\n"
LEAVE = "dist.barrier(); dist.destroy_process_group()"


@pytest.fixture
def start(launch, tmp_path):
    def start(ranks, *options, hang_timeout="null"):
        (tmp_path / "site.yaml").write_text(f"recovery: {{hang_timeout: {hang_timeout}}}")
        layout = ["--standalone", "--nnodes", 2, "--site-config", "site.yaml"]
        return launch("torchpass-run", *layout, *options, PUPPET, env=ranks.env)

    return start


def wait_for_exit_of(job, node):
    job.wait_for(lambda: "exited with status 0" in "".join(read_logs(job, node)), f"an exit on {node}")


def read_logs(job, node):
    return [path.read_text() for path in job.directory.glob(f".torchpass/*/{node}.log")]


@pytest.mark.long
def test_all_ranks_see_one_restart_count_a_job_wide_budget_and_a_store_without_old_keys(start, tmp_path):
    ranks = Puppets(tmp_path, 2)
    meet = """
        import torch.distributed as dist
        store = next(dist.rendezvous("env://"))[0]
        note("store", earlier=store.add(f"starts of {RANK}", 1) - 1)
        store.set(f"here {RANK}", "")
        store.wait(["here 0", "here 1"])
    """
    for restart, failing in enumerate([0, 1, 0]):
        ending = f"sys.exit({7 + restart}) if RANK == '{failing}' else time.sleep(600)"
        ranks.order(dedent(meet) + ending, restart=restart)

    job = start(ranks, "--max-restarts", 2, "--spares", 1)

    assert job.wait() == 1
    assert ranks.variable("TORCHELASTIC_RESTART_COUNT") == [["0", "1", "2"]] * 2
    assert [[note["earlier"] for note in notes] for notes in ranks.all_notes("store")] == [[0, 0, 0]] * 2
    # The first real cause, not the clean-up's SIGTERM; and the script's own failure uses no spare.
    assert our_lines(job.stderr)[-1].endswith("error: the script failed: rank 0 exited with status 9 on n1")
    assert not read_logs(job, "n3")


def test_a_rank_that_exits_0_is_named_when_its_peers_fail(start, tmp_path):
    ranks = Puppets(tmp_path, 2).order(JOIN + LEAVE, [1])
    wait = "while not (OUT / 'go').exists(): time.sleep(0.02)\n"
    ranks.order(JOIN + "dist.barrier()\n" + wait + "dist.all_reduce(torch.ones(1))", [0])
    job = start(ranks)

    wait_for_exit_of(job, "n2")
    (tmp_path / "go").touch()

    assert job.wait() == 1
    assert our_lines(job.stderr)[-1].endswith("n1 waits in vain, after rank 1 had exited with status 0")


def test_a_rank_that_exits_0_while_peers_wait_on_it_ends_the_job_at_the_hang_timeout(start, tmp_path):
    job = start(Puppets(tmp_path, 2).order(JOIN, [0]).order("", [1]), hang_timeout="500ms")

    assert job.wait() == 1  # The script's own timeout is 30 minutes.
    assert our_lines(job.stderr)[-1].endswith("n1 waits in vain, after rank 1 had exited with status 0")


@pytest.mark.long
def test_the_coordinator_and_the_store_outlive_the_slowest_rank_which_is_never_taken_for_hung(
    start, tmp_path
):
    ranks = Puppets(tmp_path, 2).order(JOIN + LEAVE, [0])
    slow = """
        dist.barrier()
        while not (OUT / "go").exists():
            time.sleep(0.02)
        end = time.monotonic() + 2
        while time.monotonic() < end:
            dist.get_rank()  # Passing through torch.distributed is not waiting in it.
        note("saved", count=next(dist.rendezvous("env://"))[0].add("saved", 1))
        dist.destroy_process_group()
    """
    ranks.order(JOIN + dedent(slow), [1])
    job = start(ranks, hang_timeout="100ms")

    wait_for_exit_of(job, "n1")
    (tmp_path / "go").touch()

    assert job.wait() == 0
    assert [note["count"] for note in ranks.notes(1, "saved")] == [1]


def test_an_exception_from_a_signal_handler_reaches_the_script_from_inside_a_snapshot(launch, tmp_path):
    script = """
        import signal
        def stop(*_):
            raise TimeoutError
        def save():
            if done == 3:
                signal.raise_signal(signal.SIGUSR1)
            return {}
        done = 0
        signal.signal(signal.SIGUSR1, stop)
        torchpass_hpc.register(save=save, load=print)
        try:
            for done in torchpass_hpc.steps(range(10)):
                pass
        except TimeoutError:
            print("stopped after", done)
    """
    (tmp_path / "train.py").write_text(JOIN + dedent(script))
    job = launch("torchpass-run", "--standalone", "train.py")
    assert job.wait() == 0, job.stderr
    assert "stopped after 3" in job.stdout
