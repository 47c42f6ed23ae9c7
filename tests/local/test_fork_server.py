"""Drives a real fork server, and compares its workers with those of plain Python and of torchrun."""

import asyncio
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import psutil
import pytest

from support.waiting import wait_until
from torchpass_launcher.cli.command_line import CommandLine, parse
from torchpass_launcher.errors import UsageError
from torchpass_launcher.forkserver.client import ForkServer, ForkServerLost, Placement, Torchrun
from torchpass_launcher.forkserver.inspection import Inspection
from torchpass_launcher.forkserver.launch import IGNORED_SIGNALS
from torchpass_launcher.forkserver.sources import Source

BASE_ENV = {"PATH": os.environ["PATH"], "LANG": "C.UTF-8", "GLOO_SOCKET_IFNAME": "lo"}
if "PYTHONPATH" in os.environ:
    BASE_ENV["PYTHONPATH"] = os.environ["PYTHONPATH"]


class Node:
    """A fork server behind blocking calls, with the working directory and the logs in `directory`."""

    def __init__(self, directory, command, env=()):
        self.directory = directory
        self.env = {**BASE_ENV, "TMPDIR": str(directory), **dict(env)}
        self.exits, self.notices, self.losses = [], [], []
        self.attempt = -1
        self.loop = asyncio.new_event_loop()
        if not isinstance(command, CommandLine):
            command = parse(command.split(), self.env)
        callbacks = (self.exits.append, lambda: self.losses.append(True), self.notices.append)
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(directory)
            try:
                self.server = self.call(ForkServer.start(command, "job", self.env, *callbacks))
            except BaseException:
                self.loop.close()
                raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.call(self.server.close())
        self.loop.close()

    def call(self, coroutine):
        return self.loop.run_until_complete(coroutine)

    def wait(self, predicate, what):
        return wait_until(lambda: self.call(asyncio.sleep(0.01)) or predicate(), what, interval=0)

    def start(self, ranks=(0,), port=1, again=False, first_rank=0, **env):
        self.attempt += not again
        nproc = self.server.torchrun.nproc
        placement = Placement(0, 1, first_rank, nproc, nproc, "127.0.0.1", port, self.attempt)
        return self.call(self.server.start_workers(placement, dict.fromkeys(ranks, env)))

    def stop(self, signum=0, grace=120, ranks=None):
        """The statuses of the workers that have ended since the last stop, by local rank."""
        self.call(self.server.stop_workers(signum, grace, ranks))
        self.last_exits = self.exits[:]
        self.exits.clear()
        return {exit.local_rank: exit.status for exit in self.last_exits}

    def run(self, ranks=(0,), **options):
        self.start(ranks, **options)
        return self.stop()

    def log(self, name="stdout.log", rank=0):
        (path,) = self.directory.glob(f"**/job_*/attempt_{self.attempt}/{rank}/{name}")
        return path.read_text()

    def write(self, source, name="train.py"):
        write(self.directory, source, name)


def write(directory, source, name="train.py"):
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(dedent(source))
    return path


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def torchrun(directory, line, env):
    command = [sys.executable, "-c", "from torch.distributed.run import main; main()", *line.split()]
    # torchrun's own store listens on every interface.
    return in_own_network(command, cwd=directory, env=env)


def in_own_network(command, **options):
    isolate = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("ip") or subprocess.run([*isolate, "true"], capture_output=True).returncode:
        pytest.skip("needs iproute2 and unprivileged network namespaces")
    shell = ["sh", "-ec", 'ip link set lo up; exec "$@"', "sh"]
    return subprocess.run([*isolate, *shell, *command], capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def shared_node(tmp_path_factory):
    directory = tmp_path_factory.mktemp("node")
    write(directory, "import torch")
    line = "--nproc-per-node 2 --redirects 3 --log-dir logs train.py --r=16 --"
    with Node(directory, line, {"TORCHELASTIC_ERROR_FILE": str(directory / "launcher.json")}) as node:
        yield node


@pytest.fixture
def node(shared_node):
    """One server with everything preloaded serves many tests, each of which rewrites the script."""
    yield shared_node
    shared_node.stop(signal.SIGKILL)
    assert (shared_node.notices, shared_node.losses) == ([], [])


# A forked worker against a fresh interpreter

# vars(sys) hides from the inspection what would rightly make it start the script cold.
INTERPRETER = """
    import sys
    before = [name for name in ("torch", "numpy") if name in vars(sys)["modules"]]
    import atexit, json, logging, multiprocessing, os, signal, tempfile, threading, traceback, warnings
    warnings.filterwarnings("error", "the script's own")
    import psutil, torch

    if __name__ == "__main__":
        print(json.dumps({
            "before": before,
            "argv": [sys.argv, sys.orig_argv, psutil.Process().cmdline()],
            "path": vars(sys)["path"],
            "hooks": [type(hook).__name__ for hook in vars(sys)["meta_path"]],
            "ours": [name for name in vars(sys)["modules"] if name.startswith("torchpass")],
            "site": str(vars(sys)["modules"].get("sitecustomize")),
            "flags": str(sys.flags),
            "main": [__file__, __spec__, type(__loader__).__name__, __package__, sorted(globals())],
            "stack": traceback.format_stack(),
            "descriptors": sorted(os.listdir("/proc/self/fd")),
            "signals": [line for line in open("/proc/self/status") if line.startswith(("SigBlk", "SigIgn"))],
            "handlers": [str(signal.getsignal(number)) for number in range(1, 32)],
            "logging": [logging.root.level, len(logging.root.handlers)],
            "filters": [str(entry) for entry in warnings.filters if "sympy" not in str(entry)],
            "start method": multiprocessing.get_start_method(allow_none=True),
            "threads": [threading.active_count(), torch.get_num_threads()],
            "temporary": tempfile.tempdir,
            "torch": [torch.__spec__.name, type(torch.__spec__.loader).__name__],
        }, indent=1))
        unflushed = open("unflushed.txt", "w")
        unflushed.write("kept")
        atexit.register(print, "at exit")
        threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
        raise ValueError("the end")
"""

ENDINGS = {
    "exception": INTERPRETER,
    "exit code": "raise SystemExit(7)",
    "exit message": "raise SystemExit('why')",
    "interrupt": "import signal; signal.raise_signal(signal.SIGINT)",
    "broken pipe": "import os; r, w = os.pipe(); os.close(r); os.write(w, b'x')",
}


@pytest.mark.parametrize("source", ENDINGS.values(), ids=ENDINGS)
def test_a_forked_worker_behaves_as_under_plain_python(node, source):
    node.write(source)
    unflushed = node.directory / "unflushed.txt"
    status = node.run()[0]
    assert node.server.started_cold is None
    if source is INTERPRETER:
        assert unflushed.read_text() == "kept"
        assert node.log().endswith("thread\nat exit\n")

    plain = subprocess.run(
        [sys.executable, "-u", "train.py", "--r=16", "--"],
        cwd=node.directory,
        env={**node.env, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert node.log() == plain.stdout
    assert node.log("stderr.log") == plain.stderr
    assert status == plain.returncode != 0


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_loader_workers_find_the_scripts_classes(node, method):
    node.write(f"""
        import torch

        class Squares(torch.utils.data.Dataset):
            def __len__(self): return 2
            def __getitem__(self, index): return (index + 2) ** 2

        if __name__ == "__main__":
            loader = torch.utils.data.DataLoader(Squares(), num_workers=1, multiprocessing_context="{method}")
            print([int(batch) for batch in loader])
    """)
    assert node.run() == {0: 0}
    assert node.server.started_cold is None
    assert node.log() == "[4, 9]\n"


def test_workers_share_nothing_that_is_drawn_at_random(node):
    node.write("""
        import multiprocessing, random, tempfile, numpy, torch
        print(torch.rand(4, dtype=torch.float64).sum().item(), numpy.random.rand(), random.random())
        print(multiprocessing.current_process().authkey.hex(), tempfile.mktemp())
    """)
    assert node.run((0, 1)) == {0: 0, 1: 0}
    assert node.server.started_cold is None
    first, second = node.log(rank=0).split(), node.log(rank=1).split()
    assert len(first) == 5
    assert set(first).isdisjoint(second)


def test_the_library_is_imported_afresh_and_the_compiler_is_ready(node):
    node.write("""
        import sys
        print("torchpass_hpc" in vars(sys)["modules"])
        import torchpass_hpc, torch
        print("torch._dynamo" in vars(sys)["modules"])
    """)
    assert node.run() == {0: 0}
    assert node.server.started_cold is None
    assert node.log() == "False\nTrue\n"


def test_a_variable_set_before_torch_starts_the_worker_cold(node):
    node.write("import os; print('once'); os.environ['TORCH_DISTRIBUTED_DEBUG'] = 'DETAIL'", "settings.py")
    node.write("import settings, torch; print(torch.distributed.get_debug_level().name)")
    assert node.run() == {0: 0}
    assert "settings.py:1 may set an environment variable" in node.server.started_cold
    assert node.log() == "once\nDETAIL\n"


def test_a_variable_that_inspection_misses_is_repaired_and_told(node):
    node.write("""
        import os
        getattr(os, "envi" + "ron")["OMP_NUM_THREADS"] = "2"
        import torch
        print(torch.get_num_threads())
    """)
    assert node.run() == {0: 0}
    assert node.server.started_cold is None
    assert node.log() == "2\n"
    assert re.search("OMP_NUM_THREADS.*TORCHPASS_COLD_START", node.log("stderr.log"))


@pytest.mark.parametrize("name", ["OMP_NUM_THREADS", "TORCHINDUCTOR_MAX_AUTOTUNE", "PYTHONHASHSEED"])
def test_a_workers_own_variable_that_is_read_at_import_starts_it_cold(node, name):
    node.write("print([line for line in open('/proc/self/status') if line.startswith(('SigBlk', 'SigIgn'))])")
    assert node.run(TORCH_NCCL_ASYNC_ERROR_HANDLING="0", CUDA_VISIBLE_DEVICES="3", SLURM_PROCID="1") == {0: 0}
    assert node.server.started_cold is None
    forked = node.log()

    assert node.run(**{name: "2"}) == {0: 0}
    assert name in node.server.started_cold
    assert node.log() == forked


@pytest.mark.parametrize(
    ("files", "verdict"),
    [
        ({"train.py": "import os, numpy, torchpass_hpc\nr = os.environ['RANK']\nimport torch"}, "warm"),
        ({"train.py": "import os\nprint(dict(os.environ), 'A' in os.environ)\nimport torch"}, "warm"),
        ({"train.py": "import os\nos.environ.setdefault('NCCL_DEBUG', 'WARN')\nimport torch"}, "warm"),
        ({"train.py": "import a, torch", "a.py": "import b", "b.py": "import a"}, "warm"),
        ({"train.py": "import torch\nmodel.eval()"}, "warm"),
        ({"train.py": "import os\nos.environ['TORCH_LOGS'] = 'dynamo'\nimport torch"}, "cold"),
        ({"train.py": "import os\nos.environ.update(settings)\nimport torch"}, "cold"),
        ({"train.py": "from os import environ as e\ne['A'] = '1'\nimport torch"}, "cold"),
        ({"train.py": "from os import environ\ndel environ['A']\nimport torch"}, "cold"),
        ({"train.py": "import os\ndef main():\n os.putenv('A', '1')\n import torch"}, "cold"),
        ({"train.py": "import os\nif x:\n import torch\nos.environ['A'] = '1'"}, "cold"),
        ({"train.py": "import sys\nsys.path.insert(0, 'vendored')\nimport torch"}, "cold"),
        ({"train.py": "exec(open('settings').read())\nimport torch"}, "cold"),
        ({"train.py": "import pytest, torch"}, "cold"),
        ({"train.py": "not python ("}, "cold"),
        ({"train.py": "from p import a", "p/a.py": "from . import b", "p/b.py": "os.environ[k] = v"}, "cold"),
        ({"train.py": "import torch, os\nos.environ['TORCHDYNAMO_DISABLE'] = '1'"}, "torch alone"),
        ({"train.py": "import a, os\nos.environ[k] = v", "a.py": "from torch import nn"}, "torch alone"),
        ({"train.py": "import torch, pytest"}, "torch alone"),
    ],
)
def test_inspection_finds_how_much_may_be_preloaded(tmp_path, files, verdict):
    for name, source in files.items():
        write(tmp_path, source, name)
    found = Inspection([Source("__main__", str(tmp_path / "train.py"), False)], str(tmp_path), False)
    after = "torch alone" if found.hazard_after_torch else "warm"
    assert ("cold" if found.hazard_before_torch else after) == verdict


def test_a_module_is_forked_until_a_file_shadows_a_preloaded_one(tmp_path):
    write(tmp_path, "", "package/__init__.py")
    source = """
        import os, sys, torch
        os.environ["TORCHINDUCTOR_MAX_AUTOTUNE"] = "1"
        import torch._inductor.config
        print(torch._inductor.config.max_autotune, __spec__.name, sys.argv, sys.path[0])
    """
    main = write(tmp_path, source, "package/__main__.py")
    write(tmp_path, "print('the site')", "site/sitecustomize.py")
    python_path = os.pathsep.join(filter(None, [str(tmp_path / "site"), BASE_ENV.get("PYTHONPATH")]))
    with Node(tmp_path, "-r3 -m package x${local_rank}", {"PYTHONPATH": python_path}) as node:
        assert node.run() == {0: 0}
        assert node.server.started_cold is None
        assert node.log() == f"True package.__main__ {[str(main), 'x0']} {tmp_path}\n"

        node.write("import numpy", "package/__main__.py")
        node.write("print('my own')", "numpy.py")
        assert node.run() == node.run() == {0: 0}
        assert node.log() == "the site\nmy own\n"
        assert "numpy.py" in node.server.started_cold
        assert len(node.notices) == 1


# Against torchrun


def test_environment_and_logs_are_torchruns(tmp_path, capfd):
    source = """
        import json, os, sys
        print(json.dumps([dict(os.environ), sys.argv, os.getsid(0) == os.getpid()]))
        print("apple", os.environ["RANK"], file=sys.stderr)
        print("pear", os.environ["RANK"], file=sys.stderr)
    """
    write(tmp_path, source)
    line = (
        "--nproc_per_node 2 --rdzv-id job --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --role r "
        "--virtual-local-rank --log-dir {} -r 1 -t 2 --local-ranks-filter 1 "
        "--duplicate-stderr-filters apple --signals-to-handle SIGTERM,SIGUSR1 train.py ${{local_rank}}"
    )
    env = {
        "CUDA_VISIBLE_DEVICES": "5,7",
        "PET_MAX_RESTARTS": "2",
        "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "<${role_name} ${rank}>",
    }
    with Node(tmp_path, line.format("ours"), env) as node:
        assert node.server.torchrun == Torchrun(2, 2, 30, [signal.SIGTERM, signal.SIGUSR1])
        assert node.run((0, 1)) == {0: 0, 1: 0}
        assert (node.server.started_cold, node.notices) == (None, [])
        console = capfd.readouterr().err
    reference = torchrun(tmp_path, line.format("theirs"), node.env)
    assert reference.returncode == 0, reference.stderr

    def contents(log_dir):
        (run,) = (tmp_path / log_dir).iterdir()
        files = {str(path.relative_to(run)): path.read_text() for path in run.rglob("*.log")}
        for name in [name for name in files if name.endswith("stdout.log")]:
            files[name] = json.loads(files[name].replace(str(run.relative_to(tmp_path)), "RUN"))
            for varying in ("MASTER_ADDR", "MASTER_PORT"):
                del files[name][0][varying]
            for from_the_shell in ("PWD", "SHLVL", "_"):
                files[name][0].pop(from_the_shell, None)
        return files

    assert contents("ours") == contents("theirs")
    assert contents("ours")["attempt_0/filtered_stderr.log"] == "<r 1>apple 1\n"
    for text in (console, reference.stderr):
        assert re.findall("^<.*", text, re.MULTILINE) == ["<r 1>apple 1", "<r 1>pear 1"]
        assert text.count("Setting OMP_NUM_THREADS") == 1


def test_no_python_keeps_earlier_logs_and_tees_each_line_once(tmp_path, capfd):
    write(tmp_path, '#!/bin/sh\necho "$WORD $1"; grep -E "SigBlk|SigIgn" /proc/self/status >&2', "run.sh")
    (tmp_path / "run.sh").chmod(0o755)
    line = (
        "--nnodes 3:5 --node-rank 2 --rdzv-backend none --rdzv-conf ? --event-log-handler console "
        "--nproc-per-node cpu -t1 -r2 --no-python ./run.sh ${local_rank}"
    )
    with Node(tmp_path, line, {"OMP_NUM_THREADS": "1"}) as node:
        assert "run.sh" in node.server.started_cold
        assert node.run(WORD="first") == node.run(again=True, WORD="second") == {0: 0}
        assert capfd.readouterr() == ("[default0]:first 0\n[default0]:second 0\n", "")
        assert (node.log("stdout.log.1"), node.log()) == ("first 0\n", "second 0\n")
        # The C library's own two signals are ignored in whatever `make` starts.
        assert [int(mask, 16) & ~(3 << 31) for mask in node.log("stderr.log").split()[1::2]] == [0, 0]
        assert [notice.split()[0] for notice in node.notices] == ["--event-log-handler"]


def test_run_path_records_errors_and_the_file_timer_kills(tmp_path):
    source = """
        import multiprocessing, os, signal, sys
        from torch.distributed.elastic import timer
        print(__name__, sys.argv, multiprocessing.get_start_method())
        if os.environ["RANK"] == "0":
            raise KeyError("recorded unasked")
        timer.configure(timer.FileTimerClient(os.environ["TORCHELASTIC_TIMER_FILE"]))
        with timer.expires(after=0):
            signal.pause()
    """
    script = write(tmp_path, source)
    line = f"--nproc-per-node 2 -r3 --run-path {script} x"
    with Node(tmp_path, line, {"TORCHELASTIC_ENABLE_FILE_TIMER": "1"}) as node:
        assert node.run((0, 1)) == {0: 1, 1: -signal.SIGKILL}
        assert node.server.started_cold is None
        assert node.log() == f"__main__ {[str(script), 'x']} spawn\n"
        assert "recorded unasked" in node.log("error.json")
    assert not list(tmp_path.glob("watchdog_timer_*"))


def test_numa_binding_is_torchs_own(monkeypatch):
    from torch.numa import binding

    from torchpass_launcher.forkserver.worker import with_numa_binding

    monkeypatch.setattr(binding, "_get_validated_logical_cpus_to_bind_to", lambda gpu_index, **_: {gpu_index})
    options = binding.NumaOptions(binding.AffinityMode.NODE)
    assert with_numa_binding(["python"], 3, options) == ["numactl", "--physcpubind=3", "python"]


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("--bogus=1 train.py", "--bogus"),
        ("--nproc-per-node many train.py", "many"),
        ("missing.py", "missing.py"),
        ("-m json.missing", "json.missing"),
        ("--no-python missing-program", "missing-program"),
        (CommandLine(options=["--standalone", "first.py"], script="train.py"), "takes first.py"),
    ],
    ids=["flag", "value", "script", "module", "executable", "unknown switch"],
)
def test_bad_usage_gets_one_line(tmp_path, capfd, command, named):
    write(tmp_path, "")
    with pytest.raises(UsageError, match=f"^[^\n]*{named}[^\n]*$"):
        Node(tmp_path, command)
    assert capfd.readouterr() == ("", "")


def test_no_torch_is_bad_usage(tmp_path):
    write(tmp_path, "raise ImportError('not here')", "path/torch.py")
    python_path = os.pathsep.join(filter(None, [str(tmp_path / "path"), BASE_ENV.get("PYTHONPATH")]))
    with pytest.raises(UsageError, match=r"cannot import torch \(not here\)"):
        Node(tmp_path, "train.py", {"PYTHONPATH": python_path})


# Failures


def test_the_report_names_global_ranks_and_outlives_a_damaged_error_file(node):
    node.write("""
        import os, pathlib
        from torch.distributed.elastic.multiprocessing.errors import record
        if os.environ["LOCAL_RANK"] == "1":
            pathlib.Path(os.environ["TORCHELASTIC_ERROR_FILE"]).write_text('{"mess')
            os._exit(3)
        record(lambda: {}["x" * 200_000])()
    """)
    assert node.run(first_rank=8) == {0: 1}
    exits = node.last_exits
    assert node.run((1,), again=True, first_rank=8) == {1: 3}
    report = node.call(node.server.failure_report(node.last_exits + exits))

    others, root_cause = report.split("Root Cause")
    assert "train.py FAILED" in others
    assert "rank      : 9 (local_rank: 1)" in others
    assert "is damaged" in others
    assert "rank      : 8 (local_rank: 0)" in root_cause
    assert "KeyError: '" + "x" * 200_000 in root_cause
    recorded = json.loads((node.directory / "launcher.json").read_text())["message"]
    assert (recorded["message"][:8], recorded["errorCode"]) == ("KeyError", 1)


# Stores


def test_workers_meet_at_a_store_and_closing_it_frees_a_waiting_client(node):
    node.write("""
        import torch, torch.distributed as dist
        store, rank, size = next(dist.rendezvous("env://"))
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        total = torch.ones(1)
        dist.all_reduce(total)
        print(int(total))
        store.get("never set")
    """)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        preferred = taken.getsockname()[1]
        port = node.call(node.server.open_store(True, preferred))
    other = node.call(node.server.open_store(True, preferred))
    assert port != preferred == other
    sockets = [c for child in psutil.Process(node.server.pid).children() for c in child.net_connections()]
    assert {c.laddr for c in sockets if c.status == "LISTEN"} == {("127.0.0.1", port), ("127.0.0.1", other)}

    node.start((0, 1), port=port)
    node.wait(lambda: all(node.log(rank=rank).endswith("2\n") for rank in (0, 1)), "the all-reduce")
    for each in (other, port, port):
        node.call(node.server.close_store(each))
    assert all(node.stop().values())
    assert "DistNetworkError" in node.log("stderr.log")


def test_a_store_keeps_to_the_sites_ports_unless_all_are_taken(node):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        allowed, preferred = first.getsockname()[1], second.getsockname()[1]
    ports = [node.call(node.server.open_store(True, preferred, (allowed, allowed))) for _ in range(2)]
    for port in ports:
        node.call(node.server.close_store(port))

    assert ports == [allowed, preferred]
    assert node.notices.pop().endswith(f"so torch's store listens on {preferred}")


STORE_ON_ANY_ADDRESS = """
    import datetime, os, subprocess
    from torch.distributed import TCPStore
    from torchpass_launcher.forkserver.store import start_store

    for address, change in [
        ("::1", "ip address del 127.0.0.1/8 dev lo"),
        ("127.0.0.1", "ip address add 127.0.0.1/8 dev lo; echo 1 > /proc/sys/net/ipv6/conf/lo/disable_ipv6"),
    ]:
        subprocess.run(["sh", "-ec", change], check=True)
        _, port = start_store(loopback=False, preferred_port=0)
        print(TCPStore(address, port, timeout=datetime.timedelta(seconds=60)).add("count", 1))
"""


@pytest.mark.skipif(not Path("/proc/net/if_inet6").exists(), reason="needs IPv6")
def test_a_store_serves_on_a_host_with_one_address_family():
    done = in_own_network([sys.executable, "-c", dedent(STORE_ON_ANY_ADDRESS)])
    assert done.stdout == "1\n1\n", done.stderr


# Signals and clean-up

FAMILY = """
    import os, signal, subprocess

    def daemon(**options):
        line = "setsid sleep 600 >/dev/null & echo $!"
        return int(subprocess.check_output(["sh", "-c", line], **options))

    def forked_daemon():
        reading, writing = os.pipe()
        if not os.fork():
            os.setsid()
            if pid := os.fork():
                os.write(writing, b"%d" % pid)
                os._exit(0)
            signal.pause()
        os.wait()
        return int(os.read(reading, 20))

    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "600"]).pid
    print(os.getpid(), child, daemon(), forked_daemon(), daemon(env={}), end=".")
    signal.pause()
"""


def family(node, rank):
    """The worker, its descendants, and last an orphan that bears no mark of its worker."""
    node.wait(lambda: node.log(rank=rank).endswith("."), "the worker's family")
    return [int(pid) for pid in node.log(rank=rank).rstrip(".").split()]


def test_stopping_one_worker_ends_its_descendants_alone(node):
    node.write(FAMILY)
    pids = node.start((0, 1))
    first, second = family(node, 0), family(node, 1)
    assert pids == {0: first[0], 1: second[0]}
    assert psutil.Process(pids[1]).environ()["RANK"] == "1"
    with pytest.raises(OSError, match="local rank 1 is still running"):
        node.start((1,), again=True)

    assert node.stop(signal.SIGTERM, grace=0.1, ranks=[0]) == {0: -signal.SIGKILL}
    assert node.notices.pop().startswith("killing rank 0 after the grace period of 0.1 s")
    assert not any(map(psutil.pid_exists, first[:-1]))
    assert not any(map(gone, second))

    node.start((0,), again=True)
    replacement = family(node, 0)
    assert node.stop(signal.SIGKILL) == {0: -signal.SIGKILL, 1: -signal.SIGKILL}
    assert not any(map(psutil.pid_exists, first + second + replacement))


def test_a_program_under_a_dead_wrapper_gets_the_grace_period(node):
    node.write("""
        import os, signal
        wrapper = os.getpid()
        if not os.fork():
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            print("ready")
            signal.sigwait([signal.SIGTERM])
            while os.getppid() == wrapper:
                os.sched_yield()
            print(sum(range(5_000_000)) and "saved")
            os._exit(0)
        os.wait()
    """)
    node.start()
    node.wait(lambda: node.log() == "ready\n", "the program")
    assert node.stop(signal.SIGTERM) == {0: -signal.SIGTERM}
    assert node.log() == "ready\nsaved\n"


def test_a_signal_reaches_the_chosen_worker_even_as_it_starts(node):
    node.write("import signal; signal.pause()")
    pids = node.start((0, 1))
    node.server.signal_workers(signal.SIGUSR1, [1], group=False)
    node.wait(lambda: node.exits, "the worker's exit")
    assert [(exit.pid, exit.status) for exit in node.exits] == [(pids[1], -signal.SIGUSR1)]
    assert node.stop(signal.SIGHUP) == {0: -signal.SIGHUP, 1: -signal.SIGUSR1}


def test_the_server_and_its_store_ignore_slurms_signals_and_sleep_when_idle(node):
    port = node.call(node.server.open_store(True))
    server = psutil.Process(node.server.pid)
    (store,) = server.children()
    for signum in IGNORED_SIGNALS:
        server.send_signal(signum)
        store.send_signal(signum)
    node.write("import torch; print(next(torch.distributed.rendezvous('env://'))[0].add('count', 1))")
    assert node.run(port=port) == {0: 0}
    assert node.log() == "1\n"
    node.call(node.server.close_store(port))

    node.wait(lambda: server.status() == psutil.STATUS_SLEEPING, "the server to sleep")
    wakeups = server.num_ctx_switches().voluntary
    subprocess.run([sys.executable, "-c", "import asyncio"], check=True)
    assert (server.num_ctx_switches().voluntary, server.num_threads()) == (wakeups, 1)


def test_workers_and_stores_die_with_a_killed_server(tmp_path):
    write(tmp_path, "import signal; print('ready'); signal.pause()")
    with Node(tmp_path, "-t3 train.py", {"TORCHPASS_COLD_START": "1"}) as node:
        node.call(node.server.open_store(True))
        node.start()
        assert node.server.started_cold == "TORCHPASS_COLD_START is set"
        node.wait(lambda: node.log() == "ready\n", "the worker")
        children = [child.pid for child in psutil.Process(node.server.pid).children()]
        assert len(children) == 3
        pending = node.loop.create_task(node.server.stop_workers(0, 600))
        node.call(asyncio.sleep(0))

        os.kill(node.server.pid, signal.SIGKILL)

        for call in (pending, node.server.open_store(True)):
            with pytest.raises(ForkServerLost):
                node.call(call)
        node.wait(lambda: all(map(gone, children)), "the server's children to die")
        assert node.losses == [True]


AGENT = """
    import asyncio, os
    from torchpass_launcher.cli.command_line import parse
    from torchpass_launcher.forkserver.client import ForkServer, Placement

    async def main():
        server = await ForkServer.start(parse(["train.py"], {}), "job", os.environ, print, print, print)
        await server.open_store(True)
        await server.start_workers(Placement(0, 1, 0, 1, 1, "127.0.0.1", 1, 0), {0: {}})
        await asyncio.Event().wait()

    asyncio.run(main())
"""


def test_nothing_outlives_a_killed_agent(tmp_path):
    write(tmp_path, FAMILY)
    output = tmp_path / "output"
    env = {**BASE_ENV, "TMPDIR": str(tmp_path)}
    with output.open("w") as file:
        agent = psutil.Popen([sys.executable, "-c", dedent(AGENT)], cwd=tmp_path, env=env, stdout=file)
    try:
        wait_until(lambda: output.read_text().endswith("."), "the worker's family")
        descendants = [process.pid for process in agent.children(recursive=True)]
    finally:
        agent.kill()
        agent.wait()
    assert len(descendants) == 7
    wait_until(lambda: all(map(gone, descendants)), "every descendant to end")
