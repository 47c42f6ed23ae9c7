"""Workers' environment, logs, options and failure reports, against torchrun's."""

import json
import os
import re
import signal

import pytest

from support.fork_server import BASE_ENV, Node, torchrun, write
from torchpass_launcher.config.command_line import CommandLine
from torchpass_launcher.errors import UsageError
from torchpass_launcher.forkserver.messages import Torchrun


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
