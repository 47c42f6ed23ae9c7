"""The manual's links lead somewhere, its examples run, and its table of events names real ones."""

import re
import shlex
from pathlib import Path

import pytest
import torch

from support.records import torchpass
from torchpass_launcher.config import command_line, loader
from torchpass_launcher.config.settings import Settings

ROOT = Path(__file__).resolve().parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_documented_events_are_those_that_are_logged():
    source = "".join(path.read_text() for path in (ROOT / "launcher").rglob("*.py"))
    table = (ROOT / "docs" / "commands.md").read_text().partition("| Event |")[2]
    names = [
        name
        for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
        for name in re.findall(r"\w+", cell)
    ]
    assert names and [name for name in names if f'"{name}"' not in source] == []
    logged = re.findall(r'job\.(?:log|note|warn|warn_once)\(\s*"(\w+)"', source)
    assert logged and set(logged) - set(names) == set()


def blocks(page, language):
    return re.findall(rf"```(?:{language})\n(.*?)```", page.read_text(), re.DOTALL)


def test_every_launch_line_is_one_that_the_launcher_takes():
    text = "".join(block for page in PAGES for block in blocks(page, "bash|diff")).replace("\\\n", "")
    lines = re.findall(r"^\+?torchpass-run (.*)", text, re.MULTILINE)
    assert len(lines) > 3
    for line in lines:
        assert command_line.parse(shlex.split(line, comments=True), {}).script.endswith(".py"), line


def test_every_configuration_loads(tmp_path):
    examples = [block for page in PAGES for block in blocks(page, "yaml")]
    assert examples
    for example in examples:
        (tmp_path / "site.yaml").write_text(example)
        assert loader.load_alone(str(tmp_path / "site.yaml")).settings != Settings()


def test_the_readmes_loop_runs_without_a_launcher():
    (example,) = blocks(ROOT / "README.md", "python")
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    sampler = torch.utils.data.DistributedSampler(range(6), num_replicas=2, rank=0)
    names = {"model": model, "optimizer": optimizer, "scheduler": {}, "sampler": sampler, "seen": []}
    names["loader"] = torch.utils.data.DataLoader(range(6), sampler=sampler)
    exec(example.replace("...", "seen.append((epoch, i))"), names)
    assert names["seen"] == [(epoch, i) for epoch in range(10) for i in range(3)]


@pytest.mark.parametrize("example", (ROOT / "docs/planning.md").read_text().split("```")[1::2], ids=len)
def test_the_plans_in_the_manual_are_what_the_command_prints(example, capsys):
    command, *lines = example.strip().splitlines()
    printed = [line.split() for line in torchpass(capsys, *command.split()[2:]).splitlines()]
    assert lines and [line for line in lines if line.split() not in [*printed, ["..."]]] == []


def test_the_readmes_figures_are_those_of_the_benchmarks_page():
    measured = " ".join((ROOT / "README.md").read_text().partition("## Measured")[2].split())
    page = (ROOT / "docs/benchmarks.md").read_text()

    def figure(row):
        return float(re.search(rf"^\| {row} \| [^|]* \| ([\d.]+)", page, re.MULTILINE)[1])

    rows = (
        "Time lost to a killed worker",
        "nvidia-resiliency-ext, in-process",
        "torchrun, checkpoint restart",
    )
    seconds = [figure(row) for row in (*rows, "Time lost to a drain")]
    assert [float(each) for each in re.findall(r"\| ([\d.]+) s", measured)] == seconds
    ratios = [figure(f"Step time with snapshots, {layout}") for layout in ("DDP", "HSDP", "FSDP2")]
    costs = [100 * ratio - 100 for ratio in ratios]
    assert f"a step {min(costs):.1f} to {max(costs):.1f}% longer" in measured
    interval = float(re.search(r"^\| DDP \| the library \|(?:[^|]*\|){2} ([\d.]+)", page, re.MULTILINE)[1])
    assert f"up to about {interval:.0f} steps old" in measured
