"""A job on a GPU is told once what makes it unrepeatable. Its kernels' doubles have their names."""

import collections
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import CheckpointFunction

from torchpass_hpc.worker import repeatability


def kernel(name, **saved):
    """Its autograd node is called `name` + "Backward"."""

    def forward(context, x):
        vars(context).update(saved)
        return x.clone()

    members = {"forward": staticmethod(forward), "backward": staticmethod(lambda _, gradient: gradient)}
    return type(name, (torch.autograd.Function,), members).apply


@pytest.fixture
def train(monkeypatch):
    monkeypatch.setattr(torch.autograd, "backward", torch.autograd.backward)
    monkeypatch.setattr(dist, "get_world_size", lambda: 4)
    counters = collections.defaultdict(collections.Counter)
    monkeypatch.setitem(sys.modules, "torch._dynamo.utils", SimpleNamespace(counters=counters))
    monkeypatch.setitem(sys.modules, "torch._inductor.config", SimpleNamespace(deterministic=False))

    def run(
        layer=torch.sin, gpu=True, benchmark=False, inductor=False, nvls=False, spares=False, strict=False
    ):
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: gpu)
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: strict)
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", benchmark)
        monkeypatch.setattr(repeatability.nccl, "may_use_nvls", lambda: nvls)
        counters["inductor"].update(["fxgraph_cache_miss"] * inductor)
        sent = []
        connection = SimpleNamespace(send=sent.append, welcome=SimpleNamespace(has_spare_gpus=spares))
        notice = repeatability.RepeatabilityNotice(connection, lambda: True)
        for _ in range(3):
            notice.at_boundary()
            layer(torch.ones(1, 1, 4, requires_grad=True) * 2).sum().backward()
        return [each.text for each in sent]

    return run


def convolution(x):
    return torch.conv1d(x, torch.ones(1, 1, 2))


ATTENTION = kernel("ScaledDotProductFlashAttention")


@pytest.mark.parametrize(
    ("job", "named"),
    [
        ({"layer": ATTENTION}, "attention"),
        ({"layer": kernel("FlashAttnVarlenFunc", deterministic=False), "strict": True}, "attention"),
        ({"layer": kernel("CompiledFunction")}, "compiled code"),
        ({"layer": kernel(CheckpointFunction.__name__)}, "reentrant checkpoint"),
        ({"layer": convolution}, "convolutions"),
        ({"layer": kernel("CudnnRnn", _saved_train=True, _saved_dropout=0.1), "strict": True}, "cuDNN RNN"),
        ({"benchmark": True}, "cudnn.benchmark"),
        ({"inductor": True}, "torch.compile"),
        ({"nvls": True}, "NVLink SHARP"),
        ({"spares": True}, "--spare-gpus"),
    ],
)
def test_each_cause_is_named_once_with_what_is_still_promised(train, job, named):
    (text,) = train(**job)
    causes = text.partition("twice: ")[2].partition(". A move")[0].split("; ")
    assert [named in each for each in causes] == [True]
    assert "exact state and loses no step" in text


@pytest.mark.parametrize(
    "job",
    [
        {},
        {"layer": convolution, "benchmark": True, "inductor": True, "gpu": False},
        {"layer": lambda x: ATTENTION(convolution(x)), "inductor": True, "strict": True},
        {"layer": kernel("CompiledFunction"), "strict": True},
        {"layer": kernel("FlashAttnFunc", deterministic=True)},
        {"layer": kernel("FusedAttnFunc", backward_objects=SimpleNamespace(deterministic=True))},
        {"layer": kernel("CudnnRnn", _saved_train=True, _saved_dropout=0.0)},
    ],
)
def test_a_repeatable_job_is_told_nothing(train, job):
    assert train(**job) == []


def test_torch_has_nodes_of_those_names():
    for name in (*repeatability._TORCHS_ATTENTION, "CudnnRnnBackward"):
        assert hasattr(torch._C._functions, f"{name}0")
