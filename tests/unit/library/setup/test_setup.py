"""The journal, sources, configuration files and clocks of a rank, in interpreters without torch."""

import json
import os
import subprocess
import sys
from textwrap import dedent
from types import SimpleNamespace

import pytest

from torchpass_hpc.refusal import Refusal
from torchpass_hpc.setup import clock_uses, libraries
from torchpass_hpc.setup.journal import Journal
from torchpass_hpc.setup.sources import Sources
from torchpass_launcher.config.command_line import CommandLine
from torchpass_launcher.forkserver import launch

PRELUDE = """
import json, sys
from torchpass_hpc.setup import process
process.begin(is_early=True)
def show(*values): print(json.dumps(values))
"""
HOUR, SECOND = 3600, 10**9


@pytest.fixture
def run(tmp_path):
    def run(source, origin="fresh", **variables):
        (tmp_path / "main.py").write_text(PRELUDE + dedent(source))
        env = {"TORCHPASS_SETUP_DIR": str(tmp_path / "setup"), "TORCHPASS_SEED": "7", "RANK": "0"}
        env = os.environ | env | {"TORCHPASS_START": f"{origin} this-run"} | variables
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        done = subprocess.run(
            [sys.executable, "main.py"], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def test_modules_come_from_the_journal_until_a_start_from_the_top(run, tmp_path):
    (tmp_path / "space").mkdir()
    for name in ("kept", "space/gone", "by_path"):
        (tmp_path / f"{name}.py").write_text("def word():\n    return 'old'\n")
    source = """
        import inspect, kept, runpy
        try:
            from space import gone
        except ImportError:
            gone = kept
        show(kept.word(), gone.word(), runpy.run_path("by_path.py")["word"](), inspect.getsource(gone.word))
    """
    first = run(source)
    before = (tmp_path / "kept.py").stat()
    for name in ("kept", "by_path"):
        (tmp_path / f"{name}.py").write_text("def word():\n    return 'new'\n")
    # The same size and time, so Python would take the bytecode for current.
    os.utime(tmp_path / "kept.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    (tmp_path / "space").rename(tmp_path / "elsewhere")

    assert first[:3] == ["old"] * 3
    assert run(source, "live") == first
    assert run(source)[:3] == run(source, "warm")[:3] == ["new"] * 3


def test_a_spawned_child_imports_the_stored_text(run, tmp_path):
    (tmp_path / "work.py").write_text("def word():\n    return 'old'\n")
    (tmp_path / "start.py").write_text(
        "import multiprocessing, work\n"
        "def ask():\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        return pool.apply(work.word)\n"
    )
    source = """
        import start
        del sys.modules["__main__"].__file__
        process.share_with_spawned_children()
        show(start.ask())
    """
    assert run(source) == ["old"]
    (tmp_path / "work.py").write_text("def word():\n    return 'edited'\n")
    assert run(source, "live") == ["old"]


def test_configuration_is_the_originals_in_the_setup_and_a_checkpoints_pointer_is_not(run, tmp_path):
    names = ["run.yaml", "model_config.json", "latest.json"]
    source = f"""
        import pathlib
        early = [pathlib.Path(name).read_text() for name in {names}]
        process.end_setup()
        show(*early, open("run.yaml").read(), type(open).__name__)
    """
    for word, origin in (("old", "fresh"), ("new", "live")):
        for name in names:
            (tmp_path / name).write_text(word)
        assert run(source, origin) == ["old", "old", word, word, "builtin_function_or_method"]


def test_seeds_follow_the_launch_and_the_rank_even_with_no_folder(run):
    source = "import random; show(random.random(), random.Random().random(), random.Random().random())"
    broken = {"TORCHPASS_SETUP_DIR": "/dev/null/setup"}
    first = run(source, **broken)
    assert run(source, "live", **broken) == first
    assert len({*first, *run(source, RANK="1"), *run(source, TORCHPASS_SEED="8")}) == 9


@pytest.mark.parametrize("exported", [None, "12"])
def test_the_script_sees_only_its_users_hash_seed_and_children_get_either(run, mocker, exported):
    env = {"TORCHPASS_SEED": str(2**63 + 5)} | ({"PYTHONHASHSEED": exported} if exported else {})
    started = mocker.patch.object(launch, "subprocess").Popen
    launch.launch(CommandLine(script="main.py"), env, mocker.Mock())
    env["PYTHONHASHSEED"] = started.call_args.kwargs["env"]["PYTHONHASHSEED"]
    source = """
        import os, subprocess
        child = subprocess.check_output([sys.executable, "-c", "print(hash('word'))"])
        show(os.environ.get("PYTHONHASHSEED"), int(child) == hash("word"))
    """
    assert run(source, **env) == [exported, True]


def test_a_text_that_could_not_be_stored_is_refused_by_name(tmp_path):
    (path := tmp_path / "loss.py").write_text("POWER = 2\n")
    original, replacement = (Sources(Journal("", "0")) for _ in range(2))
    original.load(str(path))
    path.write_text("POWER = 1\n")
    with pytest.raises(Refusal, match=r"loss\.py has been edited since the job began"):
        replacement.check(original.capture())

    original.in_setup = False
    original.load(str(path))
    with pytest.raises(Refusal, match=r"loss\.py was edited and then imported again"):
        original.capture()


def test_a_package_that_the_user_has_installed_from_a_folder_is_the_users(tmp_path):
    site = tmp_path / "site-packages"
    for name in ("mine", "theirs"):
        (record := site / f"{name}-1.dist-info").mkdir(parents=True)
        (record / "RECORD").write_text(f"{name}/__init__.py,,\n")
        (record / "INSTALLER").write_text("pip\n")
    (site / "mine-1.dist-info/direct_url.json").write_text("{}")
    assert libraries.is_users_file(f"{site}/mine/model.py")
    assert not libraries.is_users_file(f"{site}/theirs/model.py")
    assert not libraries.is_users_file(json.__file__)


def test_a_replacements_setup_makes_up_the_same_names_but_times_its_waits_truly(run, tmp_path):
    source = """
        import logging, time, uuid
        from datetime import date, datetime
        class Formatter(logging.Formatter):
            converter = time.gmtime
        Formatter().formatTime(logging.makeLogRecord({}))
        began, beat = datetime.now(), time.time()
        names = [f"{began:%F_%T.%f}", f"run{time.time_ns()}", str(date.today()), time.strftime("%F_%T")]
        names += [time.strftime("%F", time.localtime()), time.ctime(), uuid.uuid4().hex]
        waits = [(datetime.now() - began).total_seconds() for _ in range(20)]
        process.end_setup()
        late = uuid.uuid4().hex
        show(names, late, max(waits) < 3600, time.clock_gettime(time.CLOCK_REALTIME) - beat < 3600)
    """
    first = run(source)
    assert run(source, "live")[0] == first[0]
    # As if the original had begun a year ago.
    journal = min(tmp_path.glob("setup/v1/ranks/0/*"))
    entries = [json.loads(line) for line in journal.read_text().splitlines()]
    aged = [
        [key, value - 8760 * HOUR * SECOND if key.startswith("date") else value] for key, value in entries
    ]
    journal.write_text("".join(f"{json.dumps(each)}\n" for each in aged))
    names, late, *are_short = run(source, "live")
    assert are_short == [True, True] and late != first[1]
    assert [name == earlier for name, earlier in zip(names, first[0], strict=True)] == [False] * 6 + [True]
    assert run(source)[0][-1] != first[0][-1]


def after_snapshot(run_name, end=0):
    """Of an hour ago, on a node that had been up for ten years longer."""
    return f"""
        import logging, os, pickle, threading, time, timeit
        from datetime import datetime, timezone
        from time import monotonic
        clocks = process._process.clocks
        saved = clocks.capture() | {{"run": "{run_name}", "end": {end}}}
        saved["at"] -= {HOUR * SECOND}
        readings = saved["readings"]
        readings["time"] -= {HOUR * SECOND}
        for name in ("monotonic", "perf_counter"):
            readings[name] += {87600 * HOUR * SECOND}
        wall, began, counter = (readings[name] / 1e9 for name in ("time", "monotonic", "perf_counter"))
        process.end_setup()
        clocks.go_on_from(saved)
        def hours(*spans): show(*(round(span / {HOUR}) for span in spans))
    """


@pytest.mark.parametrize(("run_name", "counted"), [("this-run", 1), ("earlier-run", 0)])
def test_clocks_go_on_and_count_a_pause_but_not_the_queue(run, run_name, counted):
    source = """
        class Timer:
            read = time.perf_counter
        assert pickle.loads(pickle.dumps(monotonic)) is monotonic
        hours(
            time.time() - wall,
            time.time_ns() / 1e9 - wall,
            (datetime.now(timezone.utc) - datetime.fromtimestamp(wall, timezone.utc)).total_seconds(),
            (datetime.today() - datetime.fromtimestamp(wall)).total_seconds(),
            monotonic() - began,
            Timer().read() - counter,
            timeit.default_timer() - counter,
        )
    """
    assert run(after_snapshot(run_name) + source, "warm") == [counted] * 7


def test_time_stamps_deadlines_and_the_standard_library_keep_the_true_time(run):
    source = """
        true = time.clock_gettime(time.CLOCK_REALTIME)
        row = {"at": time.time()}
        line = json.dumps(row)
        stamp = datetime.now().isoformat()
        kept_end = 1_000_000_000 - 60
        kept_end = kept_end or int(os.environ["SLURM_JOB_END_TIME"]) - 60
        for _ in range(1):
            left = int(os.environ["SLURM_JOB_END_TIME"]) - time.time()
            left_by_kept = kept_end - time.time()
        hours(
            json.loads(line)["at"] - true,
            datetime.fromisoformat(stamp).timestamp() - true,
            logging.makeLogRecord({}).created - true,
            left - (4_000_000_000 - true),
            left_by_kept - (4_000_000_000 - true),
        )
    """
    source = after_snapshot("earlier-run", end=1_000_000_000) + source
    assert run(source, "warm", SLURM_JOB_END_TIME="4000000000") == [0] * 5


@pytest.mark.parametrize(
    ("outside", "use", "expected"),
    [
        (
            "load(max(files, key=os.path.getmtime))['step']",
            "(time.time() - began) / (step - value)",
            "ELAPSED",
        ),
        ("datetime.strptime(limit, '%M').minute * 60", "time.time() - began > value", "ELAPSED"),
        ("os.path.getmtime('heartbeat')", "time.time() - value > 60", "TRUE_TIME"),
    ],
)
def test_an_interval_is_elapsed_time_whatever_it_is_compared_with(tmp_path, outside, use, expected):
    (path := tmp_path / "timed.py").write_text(f"value = {outside}\nbegan = time.time()\nresult = {use}\n")
    caller = SimpleNamespace(f_code=SimpleNamespace(co_filename=str(path)), f_lineno=3)
    assert clock_uses.use_of(caller).name == expected
