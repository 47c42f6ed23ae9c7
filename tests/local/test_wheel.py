"""The wheel, built from the source archive and installed away from the checkout, runs the demo."""

import re
import subprocess
import sys
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from support.local_job import clean_environment
from support.packages import dependencies, link_into
from torchpass_hpc.wire import guard_library

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = (ROOT / "torchpass_hpc", ROOT / "launcher" / "torchpass_launcher")

# Each of these would derail a launcher that saw it.
STRAY_VARIABLES = {
    "SLURM_JOB_ID": "811",
    "SLURM_JOB_NODELIST": "gpu[1-5]",
    "SLURM_STEP_ID": "0",
    "PET_NPROC_PER_NODE": "gpu",
    "PET_NO_PYTHON": "1",
    "TORCHPASS_CONFIG": "/missing/config.yaml",
    "GLOO_SOCKET_IFNAME": "missing0",
    "PYTHON_EXEC": "/missing/python",
}


TRAINS = """
import os, signal, sys, time, torch
if sys.argv[1:]:
    open("log", "w").close()
weight = torch.zeros(1, requires_grad=True)
optimizer = torch.optim.SGD([weight], 1.0)
for step in range(20):
    weight.sum().backward()
    optimizer.step()
    while step == 10 and not os.path.exists("go"):
        time.sleep(0.01)
    if step == 15 and not os.path.exists("struck"):
        os.mkdir("struck")
        os.kill(os.getpid(), signal.SIGKILL)
print("result", weight.item())
"""


def run(*command, cwd, **variables):
    env = clean_environment(cwd, PYTHONPATH="", **variables)
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", directory, ROOT, cwd=directory)
    (built,) = directory.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def prefix(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("installed"))


def install(wheel, directory):
    """An environment with the wheel and only what it declares, borrowed from this one to save a download."""
    venv.create(directory, symlinks=True, with_pip=True)
    (site_packages,) = directory.glob("lib/python*/site-packages")
    (described,) = (path for path in zipfile.Path(wheel).iterdir() if path.name.endswith(".dist-info"))
    for distribution in dependencies(metadata.PathDistribution(described)):
        link_into(site_packages, distribution)
    run(directory / "bin" / "pip", "install", "--no-index", wheel, cwd=directory)
    return directory


def test_it_holds_both_packages_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {str(path.relative_to(top.parent)) for top in PACKAGES for path in top.rglob("*.py")}
    assert "torchpass_launcher/forkserver/startup/sitecustomize.py" in held
    libraries = map(guard_library.path, guard_library.LIBRARIES)
    native = {str(path.relative_to(ROOT)) for path in (*libraries, *ROOT.glob("torchpass_hpc/**/*.[ch]"))}
    assert held == modules | native | {"torchpass_hpc/py.typed", "torchpass_launcher/py.typed"}


def test_the_environment_has_neither_the_checkout_nor_numpy(prefix, tmp_path):
    code = "import importlib.util, sys; print(getattr(importlib.util.find_spec(sys.argv[1]), 'origin', ''))"

    def origin(module):
        return run(prefix / "bin" / "python", "-c", code, module, cwd=tmp_path).strip()

    assert all(Path(origin(top.name)).resolve().is_relative_to(prefix) for top in PACKAGES)
    assert origin("numpy") == ""


def test_torchpass_run_is_installed(prefix, tmp_path):
    assert "--spares" in run(prefix / "bin" / "torchpass-run", "--help", cwd=tmp_path)


@pytest.mark.timeout(900)
def test_it_runs_the_demo(prefix, launch, tmp_path):
    demo = launch(prefix / "bin" / "torchpass", "demo", env=STRAY_VARIABLES | {"PYTHONPATH": ""})
    assert demo.wait(timeout=840) == 0
    assert re.search(r"^a move of rank 0 at step \d+ +exact +live swap +[\d.]+ s +0$", demo.stdout, re.M)
    assert re.search(r"^a killed worker at step \d+ +exact +live swap +[\d.]+ s +[01]$", demo.stdout, re.M)
    assert demo.stdout.endswith("plain torchrun, bit for bit.\nIdentical: the faults changed nothing.\n")
    first, last = map(float, re.search(r"loss fell from (\S+) to (\S+)\. ", demo.stdout).groups())
    assert last < first / 2
    assert demo.stderr == ""
    page = tmp_path / "torchpass-demo.html"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["launcher.err", "launcher.out", page.name]
    assert str(page) in demo.stdout
    assert "n1 was asked to migrate" in page.read_text() and "killed by SIGKILL" in page.read_text()


@pytest.mark.long
@pytest.mark.parametrize("writes", [False, True])
def test_without_a_compiler_a_job_is_recovered_only_if_its_set_up_writes_nothing(
    wheel, launch, tmp_path, writes
):
    build = ["wheel", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    run(sys.executable, "-m", "pip", *build, *wheel.parent.glob("*.tar.gz"), cwd=tmp_path, CC="false")
    installed = install(*tmp_path.glob("*.whl"), tmp_path / "installed")
    (tmp_path / "train.py").write_text(TRAINS)
    env = {"CC": "false", "PYTHONPATH": ""}
    job = launch(installed / "bin/torchpass-run", "--standalone", "train.py", *["writes"] * writes, env=env)
    job.wait_for(lambda: "protected" in job.stderr, "the line on protection")
    (tmp_path / "log").write_text("the job's")
    (tmp_path / "go").touch()

    assert job.wait() == writes and (tmp_path / "struck").exists()
    assert (
        not list(installed.glob("lib/*/*/torchpass_hpc/*/native/*.so"))
        and (tmp_path / "log").read_text() == "the job's"
    )
    assert ("where there is a C compiler" in job.stderr) == writes
    assert ("recovered by a warm restart" in job.stderr and "result -210.0" in job.stdout) != writes
