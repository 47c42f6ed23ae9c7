"""Only a few modules use torch's private names, and the installed torch has every one that they use."""

import ast
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import torchpass_hpc
from torchpass_hpc.parallel import fsdp2

OURS = Path(torchpass_hpc.__file__).parent

C10D = "torch/distributed/distributed_c10d.py torch/_C/_distributed_c10d.pyi"
FSDP2 = "torch/distributed/fsdp/_fully_shard/*.py"
MODULES = "torch/nn/modules/module.py torch/nn/parallel/distributed.py"
PIPELINES = "torch/distributed/pipelining/*.py"
TENSORS = "torch/_tensor.py torch/_C/__init__.pyi"
FENCED = {
    "comms/backends.py": C10D,
    "comms/errors.py": "torch/distributed/checkpoint/api.py",
    "comms/gloo.py": C10D,
    "comms/groups.py": C10D,
    "comms/intercept.py": f"{C10D} torch/_ops.py torch/library.py torch/distributed/_tools/*.py",
    "comms/nccl.py": C10D,
    "data/torch_internals.py": "torch/utils/data/dataloader.py torch/utils/data/_utils/*.py "
    "torchdata/stateful_dataloader/stateful_dataloader.py",
    "imports.py": "torch/__init__.py torch/_C/_dynamo/eval_frame.pyi",
    "parallel/communicators.py": f"{C10D} torch/__init__.py",
    "parallel/compiler.py": MODULES,
    "parallel/compiler_caches.py": "torch/compiler/_cache.py torch/_dynamo/pgo.py",
    "parallel/ddp.py": f"{MODULES} {C10D}",
    "parallel/fsdp1.py": "torch/distributed/fsdp/*.py",
    "parallel/fsdp2.py": FSDP2,
    "parallel/fsdp2_gathered.py": FSDP2,
    "parallel/modules.py": MODULES,
    "parallel/pipelines.py": PIPELINES,
    "parallel/zero.py": "torch/distributed/optim/zero_redundancy_optimizer.py",
    "search/codecs/arrays.py": f"{TENSORS} torch/nn/parameter.py torch/distributed/fsdp/_flat_param.py",
    "search/codecs/models.py": MODULES,
    "search/graph/hooks.py": f"{MODULES} {TENSORS}",
    "search/process_settings.py": "torch/utils/_config_module.py",
    "values/dtensor.py": "torch/distributed/device_mesh.py torch/distributed/tensor/*.py",
    "values/torch_internals.py": f"{TENSORS} {MODULES} {PIPELINES} torch/amp/grad_scaler.py "
    "torch/__init__.py",
    "weights.py": f"{MODULES} torch/_utils.py torch/_dynamo/eval_frame.py "
    "torch/distributed/tensor/placement_types.py torch/distributed/algorithms/_checkpoint/*.py",
    "writes/dcp.py": "torch/distributed/checkpoint/*.py",
}
"""Each with the files that hold its names."""
NATIVE = (
    *(torch._C, torch.UntypedStorage, torch.distributed.ProcessGroup, torch._C._distributed_c10d),
    torch.distributed.ProcessGroupGloo._Options,
    torch._C._functions.CudnnRnnBackward0,
)
"""Their stubs lack some names."""

PRESENT_FROM = {
    (2, 13): "_fsdp_param_groups _initialize_pp_stages _last_post_reduce_events _pg_registry",
    (2, 15): "_partial_reduce_output_layout _reconfigure",
}
"""By the first tested release that has them. The library does without them on earlier ones."""
OF_OTHER_RELEASES = {
    name for first, names in PRESENT_FROM.items() if torch.__version__ < first for name in names.split()
}
PARTS_OF_NAMES = {
    *("_always_called", "_with_kwargs", "_global_", "_cached_", "_sdp", "_sdp_enabled", "_initialized"),
    *("_forward_initialized", "_backward_initialized", "_dynamo", "_fsdp", "_has_dynamo", "_specialized"),
}
"""Prefixes and suffixes. Tests of behaviour cover them."""
NOT_TORCHS = set(
    """
    _DummyThread _run_module_as_main
    _SimpleCData _abc_impl _args _attributes _closed _csv _current_frames _data _event _exit _flag _get_value
    _getframe _initializer _initializing _inst _io _kwargs _make _max_workers _mp_context _name_
    _normal_accessor _popen _queue _register_atexit _replace _shutdown _shutdown_thread _success _target
    _value _value_ _name _objects _handlerList
    _content _generator _indexes _indices _key _mmap _parent _rand _reconstruct
    _Cache _Fetcher _gathered_memory _is_read_only _iterator_ _ns _track _torchpass
    _ZN4c10d12ProcessGroup17release_resourcesEv
    """.split()  # noqa: SIM905
)
"""Python's, then other libraries', then this package's own. The last is in C++, and has a test of its own."""


def private_names(path):
    """Attributes of anything but `self`, and strings that look like one."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "other", "super()"):
            names.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.add(node.value)
        elif isinstance(node, ast.ImportFrom) and str(node.module).partition(".")[0] == "torch":
            names.update(node.module.split("."), (each.name for each in node.names))
    return {name for name in names if re.fullmatch(r"_[A-Za-z]\w*", name)} - NOT_TORCHS


def installed(pattern):
    package, _, rest = pattern.partition("/")
    return Path(find_spec(package).origin).parent.glob(rest)


def test_no_other_module_uses_a_private_name_of_torchs():
    """The adapters of frameworks and trackers have those packages' names."""
    paths = {str(path.relative_to(OURS)): path for path in OURS.rglob("*.py")}
    outside = [
        name for name in paths if name not in FENCED and not name.startswith(("frameworks", "trackers"))
    ]
    assert {name: found for name in outside if (found := private_names(paths[name]))} == {}


@pytest.mark.parametrize("module", FENCED)
def test_torch_has_each_private_name_that_is_used(module):
    paths = [path for pattern in FENCED[module].split() for path in installed(pattern)]
    known = {word for path in paths for word in re.findall(r"\w+", f"{path} {path.read_text()}")}
    known.update(*map(dir, NATIVE))
    used = private_names(OURS / module)
    assert used, "it needs no place on the list"
    assert used - known - PARTS_OF_NAMES - OF_OTHER_RELEASES == set()


def test_a_renamed_part_of_fsdps_state_is_named(monkeypatch):
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPParamGroup

    assert fsdp2._missing_name.__wrapped__(FSDPParamGroup) == ""
    monkeypatch.setattr(fsdp2, "_NEEDED", (*fsdp2._NEEDED, "_renamed"))
    assert fsdp2._missing_name.__wrapped__(FSDPParamGroup) == "_renamed"
