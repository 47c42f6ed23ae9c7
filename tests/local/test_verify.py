"""`torchpass verify` on this machine: what it passes, what it fails, and what it leaves behind."""

import itertools
import json
import re
import signal
import threading
from pathlib import Path
from socketserver import TCPServer

import pytest

from support.agents import has_ended
from support.guarded import tree
from support.training import SCRIPTS
from support.waiting import wait_until

pytestmark = pytest.mark.timeout(900)

SCRIPT = SCRIPTS / "verified.py"
RUNGS = {"move": "live_swap", "kill": "live_swap", "lose_node": "live_swap", "stop": "requeue"}


@pytest.fixture
def out(tmp_path):
    """Outside the working directory, with what an earlier training has left."""
    (folder := tmp_path / "elsewhere").mkdir()
    for name in ("old.pt", "step-1.pt", "log.txt"):
        (folder / name).write_text(f"the user's {name}\n")
    return folder


@pytest.fixture
def verify(launch, tmp_path, out):
    def start(*flags, script=SCRIPT, features=()):
        env = {"TORCHPASS_SNAPSHOT_EVERY": "auto"}
        return launch(
            "torchpass", "verify", *flags, script, out, *features, directory=tmp_path / "job", env=env
        )

    return start


def rungs(verdict):
    return {row["fault"]: row["rung"] for row in verdict["faults"]}


def test_it_fails_a_script_with_state_in_another_process_and_names_the_variable(verify, out):
    before, run = tree(out), verify("--json", "--steps", 5, features=["outside"])
    assert run.wait(840) == 1
    verdict = json.loads(run.stdout)
    assert (verdict["passed"], verdict["is_repeatable"]) == (False, True)
    assert [row["is_exact"] for row in verdict["faults"]] == [False] * 4
    move = verdict["faults"][0]["difference"]
    assert (move["step"], move["rank"], move["variable"], move["expected"], move["found"]) == (
        3,
        0,
        "weight",
        "0.25",
        "1.0",
    )
    assert "another process" in move["fix"]
    assert tree(out) == before
    assert not (run.directory / ".torchpass").exists()


@pytest.mark.long
def test_it_fails_a_script_whose_server_counts_on_from_run_to_run(verify):
    numbers = itertools.count(1)
    with TCPServer(("127.0.0.1", 0), lambda client, *_: client.sendall(b"%d" % next(numbers))) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            run = verify("--steps", 4, features=["server", server.server_address[1]])
            assert run.wait(840) == 1
        finally:
            server.shutdown()
    assert "The script is not repeatable in itself" in run.stdout
    assert re.search(r"^a killed worker at step 2 +DIFFERS", run.stdout, re.M)
    assert "Fix: the step reads from a connection at verified.py line" in run.stdout


@pytest.mark.long
def test_it_fails_an_unseeded_script_with_state_in_another_process(verify):
    run = verify("--steps", 5, features=["outside", "unseeded"])
    assert run.wait(840) == 1
    assert "The script is not repeatable in itself" in run.stdout
    assert "After a killed worker: `weight` first differs" in run.stdout


@pytest.mark.long
def test_a_second_verify_of_the_same_files_is_refused_and_anothers_write_is_kept(verify, out, tmp_path):
    before, run = tree(out), verify("--steps", 10**6, features=["endless"])
    run.wait_for(lambda: not (out / "step-1.pt").exists(), "the script to delete a checkpoint")
    (other := tmp_path / "other.py").write_text(f"import torch\nopen({str(out / 'log.txt')!r}, 'w')\n")
    refused = run.torchpass("verify", "--state-dir", tmp_path / "second", other)
    assert refused.returncode == 2 and "another verify, in " in refused.stderr
    (out / "draft").write_text("theirs")
    (out / "draft").replace(out / "old.pt")
    run.process.terminate()
    assert run.wait() == 143
    assert tree(out) == before
    folder = re.search(rf"may have written to .*{out / 'old.pt'}.* kept in (\S+)", run.stderr)[1]
    assert [each.read_text() for each in Path(folder).glob("*-old.pt")] == ["theirs"]


@pytest.mark.long
def test_a_plain_script_passes_and_no_run_finds_anothers_checkpoint(verify, out):
    before, run = tree(out), verify("--nnodes", 2)
    assert run.wait(840) == 0
    assert re.search(r"^no fault, twice +repeatable$", run.stdout, re.M)
    rows = re.findall(r"^(a .*) at step 3 +exact +(.*?) +[\d.]+ s +(\d+)$", run.stdout, re.M)
    assert [row[1] for row in rows] == ["live swap"] * 3 + ["requeue"]
    assert [int(row[2]) > 0 for row in rows] == [False, True, True, True]
    assert f"only their lines are counted: {out / 'times.txt'}\n" in run.stdout
    assert "Cost a step: " in run.stdout
    assert "Passed: no fault changed a bit in 7 steps on 2 ranks" in run.stdout
    assert "another process may have written" not in run.stderr
    assert tree(out) == before


@pytest.mark.long
def test_an_unseeded_library_script_is_told_so_and_judged_by_its_restored_state(verify, tmp_path):
    text = SCRIPT.read_text().replace("import torch\n", "import torch\nimport torchpass_hpc as tp\n")
    text = text.replace("in steps:", "in tp.steps(steps):")
    (script := tmp_path / "library.py").write_text(
        text.replace("    train(step)", "    with tp.step(): train(step)")
    )
    run = verify("--steps=4", "--nnodes=2", "--json", script=script, features=["unseeded", "endless"])
    assert run.wait(840) == 0
    verdict = json.loads(run.stdout)
    assert (verdict["steps"], verdict["is_repeatable"], rungs(verdict)) == (4, False, RUNGS)
    assert verdict["judged_by"] == "restored_state"
    assert verdict["unrepeatable"]["step"] is None and "manual_seed" in verdict["unrepeatable"]["fix"]


@pytest.mark.long
def test_an_unprotected_script_is_ended_and_failed(verify, out):
    before, run = tree(out), verify("--no-transparent", features=["endless"])
    assert run.wait() == 1
    assert "Failed: not protected: " in run.stdout
    assert tree(out) == before


@pytest.mark.parametrize("signum", [pytest.param(signal.SIGTERM, marks=pytest.mark.long), signal.SIGKILL])
def test_the_files_come_back_when_it_is_ended_in_mid_run(verify, out, signum):
    before, run = tree(out), verify("--steps", 10**6, features=["endless"])
    run.wait_for(lambda: (out / "step-1.pt").exists() is False, "the script to delete a checkpoint")
    processes = run.descendants()
    run.process.send_signal(signum)
    assert run.wait() == (143 if signum == signal.SIGTERM else -signum)
    wait_until(lambda: all(map(has_ended, processes)), "its processes to end")
    assert tree(out) == before
    assert not (run.directory / ".torchpass").exists()


@pytest.mark.long
def test_after_a_kill_of_all_its_processes_the_next_one_says_how_to_restore(verify, out):
    before, run = tree(out), verify("--steps", 10**6, features=["endless"])
    run.wait_for(lambda: not (out / "step-1.pt").exists(), "the script to delete a checkpoint")
    processes = run.descendants()
    for process in processes:
        process.suspend()
    run.kill()
    wait_until(lambda: all(map(has_ended, processes)), "its processes to end")
    assert tree(out) != before
    refused = run.torchpass("verify", SCRIPT, out)
    assert refused.returncode == 2
    assert run.torchpass(*re.search("`torchpass (.*?)`", refused.stderr)[1].split()).returncode == 0
    assert tree(out) == before


@pytest.mark.long
def test_it_refuses_to_run_beside_a_job_with_the_same_command(launch, out):
    job = launch("torchpass-run", "--standalone", SCRIPT, out, "endless")
    job.wait_for(lambda: not (out / "old.pt").exists(), "the job to train")
    refused = job.torchpass("verify", SCRIPT, out, "endless")
    assert refused.returncode == 2 and "is running this same command" in refused.stderr
    other = job.torchpass("verify", "--no-transparent", SCRIPT, out.with_name("other"), "endless")
    assert other.returncode == 1 and "Failed: not protected" in other.stdout
