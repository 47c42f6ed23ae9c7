"""When a worker must not be forked from a server that has imported torch."""

import os
import re

import pytest

from support.fork_server import BASE_ENV, Node, write
from torchpass_launcher.forkserver.fork_safety import Inspection
from torchpass_launcher.forkserver.sources import Source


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


def test_tqdm_going_through_all_variables_keeps_workers_warm(node):
    node.write("import sys, torch; print('tqdm' in sys.modules)")
    assert node.run() == {0: 0}
    assert node.log() == "True\n" and node.server.started_cold is None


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
