"""Runs torchrun and torchpass-run on the same cases, and compares what workers and users see."""

import json
import re
import shutil
import signal
from dataclasses import dataclass

import pytest

from support.hosts import Network
from support.puppets import PUPPET, Puppets

OUR_VARIABLES = {"TORCHPASS_AGENT", "TORCHPASS_REPLACEMENT", "TORCHPASS_SETUP_DIR", "TORCHPASS_SEED"}
OUR_VARIABLES |= {"TORCHPASS_START"}
SCRIPT_ARGUMENTS = ["--r=16", "--spares", "9", "--nnodes=7", "-m", "", "two words", "--", "${local_rank}"]
DRAWN = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|torchelastic_\w+|(?<=_)\w{8}(?=/attempt_)")


@dataclass
class Run:
    jobs: list
    ranks: Puppets

    def seen(self, *unlike):
        """How each rank was started, with every variable that the launcher changed but those in `unlike`."""
        starts = self.ranks.all_notes("start")
        assert all(starts)
        for start in (start for notes in starts for start in notes):
            del start["pid"]
            given, found = self.jobs[0].env, start["env"]
            names = (given.keys() | found.keys()) - {*OUR_VARIABLES, *unlike}
            start["env"] = {name: found.get(name) for name in names if found.get(name) != given.get(name)}
        return json.loads(self.neutral(json.dumps(starts)))

    def files(self, pattern):
        found = (path for path in self.ranks.directory.glob(pattern) if path.is_file())
        return {self.neutral(str(path)): path.read_text() for path in found}

    def statuses(self):
        return [job.wait() for job in self.jobs]

    def neutral(self, text):
        return DRAWN.sub("*", text.replace(str(self.ranks.directory), "."))


@pytest.fixture
def both(launch, tmp_path):
    """Starts each launcher on hosts of its own. Each of `lines` is the command line on one host."""
    networks = []

    def start(program, lines, world_size, env):
        ranks = Puppets(tmp_path / program, world_size)
        shutil.copy(PUPPET, ranks.directory)
        networks.append(Network(ranks.directory))
        jobs = []
        for name, line in zip("ab", lines, strict=False):
            command = networks[-1].add(name, knows=["10.0.0.1 head"]).command(ranks.directory, program)
            jobs.append(launch(*command, *line, directory=ranks.directory, env=ranks.env | env, name=name))
        return Run(jobs, ranks)

    yield lambda *lines, world_size, **env: [
        start(program, lines, world_size, env) for program in ("torchrun", "torchpass-run")
    ]
    for network in networks:
        network.close()


def finish(*runs, code=""):
    for run in runs:
        run.ranks.order(code)
    for run in runs:
        assert set(run.statuses()) == {0}


def test_standalone_gives_the_same_environment_and_logs_and_the_scripts_arguments_arrive_untouched(both):
    line = "--standalone --local_addr=127.0.0.1 --nproc_per 2 --role=coach"
    line += " -r 0:1 -t 1:3 --log_dir logs -m puppet"
    arguments = [argument for argument in SCRIPT_ARGUMENTS if argument != "--r=16"]  # torchrun chokes on it.
    theirs, ours = both([*line.split(), *arguments], world_size=2)

    finish(theirs, ours, code="print('out', RANK); sys.stderr.write(f'err {RANK}\\n')")

    assert ours.seen("MASTER_PORT") == theirs.seen("MASTER_PORT")
    assert ours.ranks.variable("OMP_NUM_THREADS") == [["1"], ["1"]]
    assert ours.files("logs/**/*") == theirs.files("logs/**/*") != {}
    assert ours.jobs[0].stdout == theirs.jobs[0].stdout == "[coach1]:out 1\n"
    for run in (theirs, ours):
        assert {"err 0", "[coach1]:err 1"} <= set(run.jobs[0].stderr.splitlines())


def test_everything_after_the_script_arrives_untouched(launch, tmp_path):
    ranks = Puppets(tmp_path, 1).order()

    assert launch("torchpass-run", PUPPET, *SCRIPT_ARGUMENTS[:-1], env=ranks.env).wait() == 0

    assert ranks.notes(0, "start")[0]["argv"] == [str(PUPPET), *SCRIPT_ARGUMENTS[:-1]]


def test_pet_variables_and_no_python_and_a_users_thread_count_is_never_replaced(both):
    variables = {"PET_NPROC_PER_NODE": "2", "PET_NO_PYTHON": "1", "PET_MAX_RESTARTS": "9", "PET_ROLE": "pet"}
    line = ["--max_restarts", 4, "python", "puppet.py"]
    theirs, ours = both(line, world_size=2, OMP_NUM_THREADS="3", **variables)

    finish(theirs, ours)

    # Nothing of ours runs first to hide the seed and the write guard.
    unlike = ("MASTER_ADDR", "MASTER_PORT", "PYTHONHASHSEED", "LD_PRELOAD", "TORCHPASS_GUARD")
    assert ours.seen(*unlike) == theirs.seen(*unlike)
    assert ours.ranks.variable("OMP_NUM_THREADS") == [["3"], ["3"]]


def test_run_path_and_one_worker_leave_the_thread_count_unset_and_a_lone_master_addr_is_ignored(both):
    theirs, ours = both(["--master-addr", "10.0.0.9", "--run-path", "puppet.py", "x"], world_size=1)

    finish(theirs, ours)

    assert ours.seen("MASTER_ADDR", "MASTER_PORT") == theirs.seen("MASTER_ADDR", "MASTER_PORT")
    assert ours.ranks.variable("OMP_NUM_THREADS") == [[None]]


def test_two_static_hosts_of_unequal_size(both):
    common = ["--nnodes=2", "--master_addr=head", "--master_port=29511"]
    theirs, ours = both(
        [*common, "--node_rank=0", "--nproc-per-node=1", "puppet.py"],
        [*common, "--node_rank=1", "--nproc-per-node=2", "puppet.py"],
        world_size=3,
    )

    finish(theirs, ours)

    assert ours.seen() == theirs.seen()


def test_two_c10d_hosts(both):
    common = ["--nnodes=2", "--rdzv_backend=c10d", "--rdzv_endpoint=head:29411", "--rdzv_id=run7"]
    theirs, ours = both(
        [*common, '--rdzv_conf=is_host=1,note="it\'s"', "--local_addr=10.0.0.1", "puppet.py"],
        [*common, "--local_addr=10.0.0.2", "puppet.py"],
        world_size=2,
    )

    finish(theirs, ours)

    # Either host may get rank 0.
    assert ours.seen("MASTER_ADDR", "MASTER_PORT") == theirs.seen("MASTER_ADDR", "MASTER_PORT")
    assert ours.ranks.variable("MASTER_ADDR") in ([["10.0.0.1"]] * 2, [["10.0.0.2"]] * 2)


def test_a_failing_script_is_restarted_and_reported_alike(both):
    line = [
        "--nproc-per-node",
        2,
        "--max-restarts",
        1,
        "--master-port",
        29511,
        "--log-dir",
        "logs",
        "puppet.py",
    ]
    runs = theirs, ours = both(line, world_size=2, TORCHELASTIC_ERROR_FILE="launcher.json")
    fail = "from torch.distributed.elastic.multiprocessing.errors import record; record(lambda: 1 / 0)()"

    for restart, code in enumerate(["sys.exit(5)", fail]):
        for run in runs:
            run.jobs[0].wait_for(lambda r=run, n=restart + 1: r.ranks.all_have("start", n), "the ranks")
            run.ranks.order(code, [1], restart)

    assert ours.statuses() == theirs.statuses() == [1]
    assert ours.seen() == theirs.seen()
    assert ours.files("logs/**/error.json").keys() == theirs.files("logs/**/error.json").keys() != set()
    for run in runs:
        (recorded,) = run.files("launcher.json").values()
        assert json.loads(recorded)["message"]["message"] == "ZeroDivisionError: division by zero"
        root_cause = run.jobs[0].stderr.partition("Root Cause")[2]
        assert re.search(
            r"rank +: 1 \(local_rank: 1\)\n +exitcode +: 1 .*ZeroDivisionError", root_cause, re.S
        )


@pytest.mark.parametrize(("name", "flags"), [("SIGHUP", []), ("SIGALRM", ["--signals-to-handle", "SIGALRM"])])
def test_a_stop_signal_is_passed_on_once_and_gives_status_1(both, name, flags):
    runs = theirs, ours = both([*flags, "puppet.py"], world_size=1, TEST_HANDLES=name)

    for run in runs:
        run.jobs[0].wait_for(lambda r=run: r.ranks.all_have("start"), "the rank")
        run.jobs[0].process.send_signal(signal.Signals[name])
        run.jobs[0].wait_for(lambda r=run: r.ranks.all_have("signal"), "the signal")
        run.ranks.order()

    assert ours.statuses() == theirs.statuses() == [1]
    assert ours.ranks.signals() == theirs.ranks.signals() == [[name]]


def test_help_has_all_of_torchruns(launch):
    theirs, ours = (launch(program, "--help", name=program) for program in ("torchrun", "torchpass-run"))

    assert ours.wait() == theirs.wait() == 0
    assert "--nproc-per-node" in theirs.stdout
    assert ours.stdout.endswith(theirs.stdout)
