"""The doctor's verdicts on a host, and on what the nodes answer."""

import errno
import os
import sys

import pytest

from torchpass_launcher.doctor import host
from torchpass_launcher.doctor.findings import ok
from torchpass_launcher.doctor.network import driver, task

CUDA_TORCH = """
import sys, types
from unittest.mock import MagicMock
sys.modules["torch.distributed"] = distributed = MagicMock()
sys.modules["pynvml"] = MagicMock(NVMLError=OSError, nvmlInit=MagicMock(side_effect=OSError))
__version__, version = {torch!r}, types.SimpleNamespace(cuda="12.8", hip=None)
distributed.distributed_c10d.ProcessGroupNCCL.get_runtime_nccl_version = lambda: {nccl}
device = object
print("a banner", end="")
"""


@pytest.mark.parametrize(
    ("torch", "nccl", "env", "expected"),
    [
        ("2.10.0+cu128", (2, 27, 5), {"NCCL_NVLS_ENABLE": "0"}, ["ok torch 2.10.0+cu128", "ok NCCL 2.27.5"]),
        ("2.10.0", (2, 27, 5), {}, ["ok torch", "ok NCCL", "note on Hopper or later"]),
        (
            "2.9.1",
            (2, 28, 3),
            {},
            ["error torch 2.9.1 is too old", "warning moves and failures will be warm"],
        ),
    ],
)
def test_the_librarys_own_rules_judge_a_stand_in_for_a_cuda_build(tmp_path, torch, nccl, env, expected):
    (tmp_path / "torch.py").write_text(CUDA_TORCH.format(torch=torch, nccl=nccl))
    found = host.check_torch({**os.environ, "PYTHONPATH": str(tmp_path), **env})
    for finding, start in zip(found, expected, strict=True):
        assert f"{finding.level} {finding.text}".startswith(start)


def test_a_torch_that_does_not_load(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('no libcudnn')")
    [finding] = host.check_torch({**os.environ, "PYTHONPATH": str(tmp_path)})
    assert (finding.level, finding.text) == (
        "error",
        f"{sys.executable} cannot import torch (ImportError: no libcudnn)",
    )


def test_directories_that_will_not_do(tmp_path, mocker):
    def verdict(directory):
        [finding] = host.check_directory(directory, "--state-dir", guess_sharing=True)
        return f"{finding.level} {finding.text}"

    mocker.patch.object(host, "filesystem_of", return_value="xfs")
    assert "only if this host exports it" in verdict(tmp_path / "a/b")
    (tmp_path / "file").touch()
    assert verdict(tmp_path / "file/state").startswith("error cannot write")
    mocker.patch("os.link", side_effect=OSError(errno.EPERM, "no"))
    assert verdict(tmp_path).endswith("has no hard links")
    assert os.listdir(tmp_path) == ["file"]


def test_long_answers_survive_labels_and_other_output():
    answers = {node: task.Reached({"peer": node * 2000}) for node in ("a", "b")}
    collector = task.Collector()
    mixed = zip(*(task.lines(*each).splitlines() for each in answers.items()), strict=True)
    lines = [text for pair in mixed for text in (f"0: {pair[0]}", "a prolog's banner", f"unended{pair[1]}")]

    whole = dict(filter(None, map(collector.take, lines)))

    assert max(map(len, lines)) < 1024
    assert whole == {node: b'{"failures":{"peer":"%s"}}' % (node.encode() * 2000) for node in answers}


def test_nodes_that_differ_are_named():
    old, new = ok("torch", "torch 2.10"), ok("torch", "torch 2.13")
    found = [(each.level, each.nodes) for each in driver.merge_findings({"a": [old], "b": [new], "c": [old]})]
    assert found == [("ok", ("a", "c")), ("ok", ("b",)), ("warning", ())]


def test_a_slow_link_is_named():
    rates = [
        task.Rate("b", "a", 10e9, "ib0"),
        task.Rate("c", "b", 1e8, "ib0"),
        task.Rate("a", "c", 9e9, "ib0"),
    ]
    usual, slow = driver.judge_rates({rate.node: task.Measured(rate) for rate in rates})
    assert usual.text.startswith("state moves at 9 GB/s over ib0 (100 MB/s to 10 GB/s")
    assert (slow.level, slow.nodes, slow.text) == ("warning", ("b",), "state from c comes at only 100 MB/s")


def test_shared_memory_that_is_short_or_forbidden(mocker):
    def verdicts_with(free):
        mocker.patch("shutil.disk_usage", return_value=mocker.Mock(free=free))
        return list(host.check_memory({}))

    assert [each.level for each in verdicts_with(2**31)] == ["ok"]
    mocker.patch.object(host.shared_memory, "create", side_effect=OSError(errno.EPERM, "not allowed"))
    forbidden, short = verdicts_with(64_000_000)
    assert forbidden.level == "error" and "memfd_create fails (not allowed)" in forbidden.text
    assert short.level == "warning" and "64 MB free" in short.text and "--shm-size" in short.fix
