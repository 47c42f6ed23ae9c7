"""The scripts in tests/frameworks/scripts, how each is run, and what plain torchrun makes of it."""

import hashlib
import re
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from support import training
from support.local_job import Launch
from support.tracked import OFFLINE
from support.training import Results

HERE = Path(__file__).resolve().parent
SCRIPTS = HERE / "scripts"
ENVIRONMENT = {
    "PYTHONPATH": f"{SCRIPTS}:{training.SCRIPTS}",
    "PYTHONDONTWRITEBYTECODE": "",  # The frameworks are installed without bytecode.
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
    "HF_HUB_OFFLINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    **OFFLINE,
}


@dataclass(frozen=True)
class Case:
    script_name: str
    features: str = ""
    nodes: int = 2
    nproc: int = 1

    @property
    def script(self):
        return SCRIPTS / f"{self.script_name}.py"

    @property
    def world_size(self):
        return self.nodes * self.nproc


CASES = {
    "huggingface": Case("hf_trainer"),
    "huggingface-data-set": Case("hf_trainer", "data_set"),
    "accelerate": Case("accelerate_loop"),
    "lightning": Case("lightning_fit"),
    "deepspeed-zero1": Case("deepspeed_loop", "zero1"),
    "deepspeed-zero2": Case("deepspeed_loop", "zero2"),
    "deepspeed-zero3": Case("deepspeed_loop", "zero3"),
    "megatron-core": Case("megatron_loop"),
    "megatron-core-tensor": Case("megatron_loop", "tensor"),
    "megatron-core-pipeline": Case("megatron_loop", "pipeline"),
    "megatron-pretrain": Case("megatron_pretrain"),
    "megatron-pretrain-pipeline": Case("megatron_pretrain", "pipeline"),
    "torchtitan-fsdp": Case("titan_train", "fsdp"),
    "torchtitan-experts": Case("titan_train", "experts"),
    "torchtitan-hsdp-tensor": Case("titan_train", "hsdp_tensor", nproc=4),
    "torchtitan-hsdp-pipeline": Case("titan_train", "hsdp_pipeline", nproc=4),
}


def run_to_the_end(directory, program, *arguments, features=""):
    results = Results(directory)
    launch = Launch(directory, program, *arguments, env=ENVIRONMENT | results.environment(features))
    try:
        assert launch.wait(600) == 0, launch.stdout + launch.stderr
    finally:
        launch.kill()
    return results


def under_torchrun(case, directory):
    layout = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", case.world_size]
    return run_to_the_end(directory, "torchrun", *layout, case.script, features=case.features)


def kept_reference(case, store):
    """Runs torchrun unless `store` has its results for this very code."""
    directory = store / f"{case.script_name}-{case.features}-{_fingerprint(case)}"
    if not directory.exists():
        store.mkdir(parents=True, exist_ok=True)
        unfinished = under_torchrun(case, tempfile.mkdtemp(prefix="unfinished-", dir=store))
        try:
            unfinished.directory.rename(directory)
        except OSError:
            assert directory.exists()  # Another run of the tests was quicker.
    return Results(directory)


def checkpoints(results):
    found = results.directory / "checkpoints"
    return sorted(path.relative_to(found) for path in found.rglob("*"))


def assert_same_run(results, reference, most_repeats=0):
    """The same losses, weights and closing figures, and checkpoints of the same names."""
    __tracebackhide__ = True
    if most_repeats:
        results.assert_identical_but_for_repeats(reference, most_repeats)
    else:
        results.assert_identical_to(reference)
    assert checkpoints(results) == checkpoints(reference)


def _fingerprint(case):
    files = {HERE / "requirements.txt", training.SCRIPTS / "harness.py", *_sources(case.script)}
    texts = sorted(path.read_text() for path in files)
    return hashlib.sha256(repr([case, version("torch"), texts]).encode()).hexdigest()[:12]


def _sources(script):
    """The script, and each module of its folder that it imports or hands to a framework by name."""
    yield script
    for name in set(re.findall(r'(?:from |import |"--module", ")([\w.]+)', script.read_text())):
        if (source := SCRIPTS / f"{name.replace('.', '/')}.py").is_file():
            yield from _sources(source)
