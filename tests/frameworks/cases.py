"""The scripts in tests/frameworks/scripts, how each is run, and what plain torchrun makes of it."""

from dataclasses import dataclass
from pathlib import Path

from support import training
from support.local_job import Launch
from support.references import kept_reference, sources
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


def reference_of(case, store):
    files = {HERE / "requirements.txt", *sources(case.script, SCRIPTS, training.SCRIPTS)}
    return kept_reference(store, case, files, lambda directory: under_torchrun(case, directory))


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
