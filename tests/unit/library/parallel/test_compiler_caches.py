"""The compiler's choices reach another process, and a restore brings back which shapes are dynamic."""

import pytest
import torch
import torch._dynamo
from torch._inductor.runtime.autotune_cache import AutotuneCache
from torch.compiler._cache import CacheArtifactManager

from torchpass_hpc.parallel import compiler_caches


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with CacheArtifactManager.with_fresh_cache():
        yield
    torch.compiler.reset()


def test_every_tuned_kernel_is_found_in_an_empty_cache_folder(tmp_path, monkeypatch):
    class Config:
        num_warps = num_stages = 1

        def __init__(self, block):
            self.kwargs = {"R0_BLOCK": block}

    def cache_of(node, kernel):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / node))
        return AutotuneCache.create({}, str(tmp_path / node / "ab" / kernel), "hash")

    for kernel, block in (("forward.py", 64), ("backward.py", 512)):
        before = compiler_caches.progress()
        cache_of("old", kernel).save(Config(block), 0)
        assert compiler_caches.progress() != before
        carried = compiler_caches.artifacts()

    assert cache_of("new", "forward.py")._read() is None
    compiler_caches.load(carried)
    assert [cache_of("new", each)._read()["R0_BLOCK"] for each in ("forward.py", "backward.py")] == [64, 512]


class Compiled:
    def __init__(self):
        self.compilations = 0
        self._function = torch.compile(lambda x: x + 1, backend=self._backend)

    def _backend(self, graph, inputs):
        self.compilations += 1
        is_dynamic = any(isinstance(each, torch.SymInt) for each in inputs)
        return lambda *arguments: [each * is_dynamic for each in graph(*arguments)]

    def run(self, sizes):
        """For each: whether it was given code for dynamic shapes."""
        return [bool(self._function(torch.zeros(size)).any()) for size in sizes]


SIZES, DYNAMIC = [4, 4, 6, 4], [False, False, True, True]


@pytest.mark.parametrize("cut", range(4))
@pytest.mark.parametrize("is_survivor", [False, True])
def test_each_step_gets_the_same_kind_of_code_again(cut, is_survivor):
    compiled, shapes = Compiled(), compiler_caches.SeenShapes()
    first = compiled.run(SIZES[:cut])
    saved = shapes.capture()
    assert first + compiled.run(SIZES[cut:]) == DYNAMIC
    if not is_survivor:
        torch.compiler.reset()
    shapes.restore(saved)
    assert compiled.run(SIZES[cut:]) == DYNAMIC[cut:]


@pytest.mark.parametrize("cut", [0, 1])
def test_a_survivor_whose_shapes_have_not_changed_compiles_nothing_again(cut):
    compiled, shapes = Compiled(), compiler_caches.SeenShapes()
    compiled.run([4] * cut)
    saved = shapes.capture()
    compiled.run([4])
    shapes.restore(saved)
    assert compiled.run([4]) == [False] and compiled.compilations == 1
    assert compiled.run([6]) == [True]
