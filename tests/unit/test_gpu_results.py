"""`make test-gpu` writes down what has happened and nothing more, and the manual shows just that."""

import json
import os
import re
import subprocess
import sys

import pytest

from gpu import page, result_file
from gpu.cases import CASES
from gpu.junit import read_report
from gpu.result_file import FAILED, NOT_RUN, PASSED, UNFINISHED, ResultFile
from support.paths import ROOT

ON_A_GPU = {
    "torchpass": {"version": "0.1.0", "source": "0123456789ab"},
    "hardware": {"gpus": ["Made-up GPU"], "processor": "x86_64", "cores": 16},
    "software": {"torch": "2.11.0", "nccl": "2.28.9", "driver": "580.1"},
}


def test_the_manuals_tables_are_those_of_the_result_files():
    assert page.rewritten(page.PAGE.read_text()) == page.PAGE.read_text(), "run `make gpu-table`"
    for path in page.RESULTS.glob("*.json"):
        assert result_file.read(path)["cases"].keys() <= CASES.keys()


def test_each_case_names_a_test():
    for case in CASES.values():
        file, function, parameter = re.fullmatch(r"([^:]*)(?:::(\w+))?(?:\[(\w+)\])?", case.test).groups()
        source = (ROOT / "tests" / file).read_text()
        assert not function or f"def {function}(" in source
        assert not parameter or f'id="{parameter}"' in source or '"name", LAYOUTS' in source


def test_only_what_has_passed_is_shown_with_its_rung_and_figures(tmp_path):
    result = ResultFile(tmp_path / "result.json", ON_A_GPU, None)
    result.enter("ddp", PASSED, rungs=["live_swap"] * 3, shares_gpus=True)
    result.enter("fsdp2", FAILED, rungs=["live_swap"])
    result.enter("hsdp", UNFINISHED)
    result.enter("nvml", UNFINISHED)
    result.enter("nvml", NOT_RUN, reason="needs a GPU")
    result.enter("step_time", PASSED, rungs=[], step_seconds=0.0512, step_seconds_under_torchrun=0.05)
    result.enter("restore_time", PASSED, rungs=["live_swap"], state_bytes=3e9, restore_seconds=2)
    text = page.tables({"run": result_file.read(tmp_path / "result.json")})
    cells = dict(re.findall(r"^\| `(\w+)` \|.*\| (.*) \|$", text, re.MULTILINE))
    assert cells == dict.fromkeys(CASES, "not run") | {
        "ddp": "live swap; GPUs shared",
        "fsdp2": "**failed**",
        "hsdp": "unfinished",
        "step_time": "passed; 51.2 ms against 50.0 ms",
        "restore_time": "live swap; 3.0 GB in 2.0 s",
    }
    assert "1 x Made-up GPU" in text and "No case has run" not in text


def test_a_second_run_adds_to_the_file_and_hides_no_failure(tmp_path):
    path = tmp_path / "result.json"
    first = ResultFile(path, ON_A_GPU, None)
    first.enter("ddp", FAILED)
    first.enter("hsdp", PASSED)
    second = ResultFile(path, ON_A_GPU, None)
    second.enter("ddp", UNFINISHED)
    second.enter("ddp", PASSED)
    second.enter("hsdp", NOT_RUN)
    assert result_file.read(path)["cases"] == {
        "ddp": {"outcome": PASSED, "earlier_failures": 1},
        "hsdp": {"outcome": PASSED},
    }
    assert "**failed once before**" in page.tables({"run": result_file.read(path)})
    assert ResultFile(path, ON_A_GPU | {"torchpass": {"source": "another"}}, None).cases == {}


def test_a_file_of_a_later_version_is_refused(tmp_path):
    (tmp_path / "result.json").write_text(json.dumps({"version": result_file.VERSION + 1}))
    with pytest.raises(ValueError, match="format version 2"):
        result_file.read(tmp_path / "result.json")


@pytest.mark.parametrize(
    ("inside", "expected"),
    [
        ('<properties><property name="ranks" value="3"/></properties>', (PASSED, {"ranks": 3})),
        ('<failure message="no /home/ann/x.py&#10;more"/>', (FAILED, {"reason": "no x.py"})),
        ('<error message="in teardown"/>', (FAILED, {"reason": "in teardown"})),
        ('<skipped message="needs a GPU"/>', (NOT_RUN, {"reason": "needs a GPU"})),
    ],
)
def test_pytests_report_is_read(tmp_path, inside, expected):
    assert read_report(tmp_path / "report.xml")[0] == FAILED
    (tmp_path / "report.xml").write_text(f"<testsuites><testcase>{inside}</testcase></testsuites>")
    assert read_report(tmp_path / "report.xml") == expected


@pytest.mark.long
def test_the_runner_on_the_cpu(tmp_path):
    command = [sys.executable, "-m", "gpu", "snapshot", "nvml", "--device=cpu", f"--results={tmp_path}"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT / "tests")}, check=True)
    result = result_file.read(tmp_path / "result.json")
    assert result["hardware"]["gpus"] == [] and result["cases"]["nvml"]["reason"] == "needs a GPU"
    outcomes = {name: case["outcome"] for name, case in result["cases"].items()}
    assert outcomes == dict.fromkeys(CASES, NOT_RUN) | {"snapshot": PASSED}
    assert "1 passed" in (tmp_path / "log.txt").read_text()


@pytest.mark.long
def test_the_runner_begins_no_case_that_its_time_has_no_room_for(tmp_path):
    command = [sys.executable, "-m", "gpu", "--minutes=0.1", "--device=cpu", f"--results={tmp_path}"]
    assert subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT / "tests")}).returncode == 1
    cases = result_file.read(tmp_path / "result.json")["cases"]
    assert {case["outcome"] for case in cases.values()} == {NOT_RUN}
    assert cases["snapshot"]["reason"] == "no time was left"
